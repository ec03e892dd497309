"""Fits a small Keras model on tf.data, on a large host with a task limit.

Stock aborts in pthread_create. To simulate such a host, with no need for root:

    python -m tools.big_host 128 400 python examples/thread_budget.py
"""

import os

import numpy as np
import tensorflow as tf

x = np.random.RandomState(0).rand(256, 64).astype("float32")
data = tf.data.Dataset.from_tensor_slices((x, x)).batch(16).prefetch(tf.data.AUTOTUNE)
threads = []
count = tf.keras.callbacks.LambdaCallback(
    on_train_batch_end=lambda batch, logs: threads.append(len(os.listdir("/proc/self/task")))
)

model = tf.keras.Sequential([tf.keras.Input((64,)), tf.keras.layers.Dense(64)])
model.compile("adam", "mse")
model.fit(data, validation_data=data, epochs=2, verbose=0, callbacks=[count])
print(f"trained for {len(threads)} steps with at most {max(threads)} threads")
