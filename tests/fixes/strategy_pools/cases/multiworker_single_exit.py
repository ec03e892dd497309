"""A one-machine MultiWorkerMirroredStrategy must not raise while Python exits."""

import os

os.environ.pop("TF_CONFIG", None)
import tensorflow as tf


def build():
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        net = tf.keras.Sequential([tf.keras.Input((3,)), tf.keras.layers.Dense(2)])
    assert len(net.weights) == 2
    total = strategy.reduce("SUM", strategy.run(lambda: tf.identity(1.0)), axis=None)
    assert float(total) == 1.0


build()
print("DONE")
