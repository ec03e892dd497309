"""In TensorFlow 1 an op's default seed is the number of ops before it. Prints one after each resized part."""

import tensorflow as tf

v1, Dataset = tf.compat.v1, tf.compat.v1.data.Dataset

with tf.Graph().as_default():
    v1.set_random_seed(1)
    for cycle in (20, 500):
        Dataset.range(999).interleave(Dataset.range, cycle, num_parallel_calls=-1)
        print(v1.get_seed(None))
    for cycle in (40, 500):
        Dataset.range(999).apply(tf.data.experimental.parallel_interleave(Dataset.range, cycle))
        print(v1.get_seed(None))
    for make in (v1.data.make_initializable_iterator, v1.data.make_one_shot_iterator):
        make(Dataset.range(9))
        print(v1.get_seed(None))
print("DONE")
