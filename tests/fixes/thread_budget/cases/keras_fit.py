"""An ordinary Keras fit on tf.data. It prints its peak thread count."""

import os
import threading
import time

peak = 0


def watch():
    global peak
    while True:
        peak = max(peak, len(os.listdir("/proc/self/task")))
        time.sleep(0.02)


threading.Thread(target=watch, daemon=True).start()

import numpy as np
import tensorflow as tf

x = np.random.RandomState(0).rand(256, 512).astype("float32")


def batches():
    data = tf.data.Dataset.from_tensor_slices((x, x))
    noisy = data.map(lambda a, b: (a + 0.1, b), num_parallel_calls=tf.data.experimental.AUTOTUNE)
    return noisy.batch(16).prefetch(tf.data.experimental.AUTOTUNE)


model = tf.keras.Sequential(
    [tf.keras.Input((512,)), tf.keras.layers.Dense(64, "relu"), tf.keras.layers.Dense(512)]
)
model.compile("adam", "mse")
losses = model.fit(batches(), validation_data=batches(), epochs=4, verbose=0).history["loss"]
assert losses[-1] < losses[0]
print("peak threads", peak)
print("DONE")
