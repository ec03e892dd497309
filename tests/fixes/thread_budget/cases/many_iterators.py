"""One live iterator per task, as in meta-learning."""

import tensorflow as tf

streams = [iter(tf.data.Dataset.range(k, k + 10).prefetch(2)) for k in range(60)]
for step in range(3):
    assert [int(next(s)) for s in streams] == list(range(step, step + 60))
print("DONE")
