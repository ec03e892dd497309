"""Fits a model on a shuffled dataset, and compares the peak of memory with the shuffle buffer."""

import resource

import tensorflow as tf

ROWS, WIDTH = 5000, 8000
BUFFER_MIB = ROWS * WIDTH * 4 / 2**20


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


rows = tf.data.Dataset.range(ROWS).map(lambda i: (tf.fill([WIDTH], tf.cast(i, tf.float32) / ROWS), 0.0))
model = tf.keras.Sequential([tf.keras.Input((WIDTH,)), tf.keras.layers.Dense(1)])
model.compile("adam", "mse")
model.fit(rows.take(200).batch(100), verbose=0)
before = peak_mib()
model.fit(rows.shuffle(ROWS).batch(100).prefetch(1), epochs=12, verbose=0)

grown = peak_mib() - before
summary = f"memory grew by {grown:.0f} MiB for a shuffle buffer of {BUFFER_MIB:.0f} MiB"
if grown > 1.5 * BUFFER_MIB:
    raise SystemExit(summary)
print(summary)
