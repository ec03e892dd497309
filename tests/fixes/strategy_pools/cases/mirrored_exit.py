"""A MirroredStrategy made inside a function must not raise while Python exits."""

import tensorflow as tf


def build():
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        net = tf.keras.Sequential([tf.keras.Input((3,)), tf.keras.layers.Dense(2)])
    assert len(net.weights) == 2
    total = strategy.reduce("SUM", strategy.run(lambda: tf.identity(1.0)), axis=None)
    assert float(total) == 2.0


build()
print("DONE")
