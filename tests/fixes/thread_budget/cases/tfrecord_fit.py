"""An ordinary Keras fit on interleaved TFRecord files, with validation. It prints its peak thread count."""

import os
import tempfile

import tensorflow as tf

AUTOTUNE = tf.data.experimental.AUTOTUNE
threads = []


def count(batch, logs):
    threads.append(os.stat("/proc/self/task").st_nlink - 2)


with tempfile.TemporaryDirectory() as folder:
    for number in range(256):
        with tf.io.TFRecordWriter(f"{folder}/{number}") as writer:
            writer.write(b"x")
    data = tf.data.Dataset.list_files(folder + "/*").interleave(
        tf.data.TFRecordDataset, num_parallel_calls=AUTOTUNE
    )
    data = (
        data.map(lambda _: (tf.ones(4), tf.ones(1)), num_parallel_calls=AUTOTUNE).batch(32).prefetch(AUTOTUNE)
    )
    model = tf.keras.Sequential([tf.keras.Input((4,)), tf.keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    counter = tf.keras.callbacks.LambdaCallback(on_train_batch_end=count, on_test_batch_end=count)
    model.fit(data, validation_data=data, epochs=2, verbose=0, callbacks=[counter])
print("peak threads", max(threads))
print("DONE")
