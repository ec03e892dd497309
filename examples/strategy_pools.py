"""Builds a model under a MirroredStrategy, and ends.

On TensorFlow 2.5 to 2.9 the exit is followed by "OSError: [Errno 9] Bad file descriptor".
"""

import tensorflow as tf


def build():
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        model = tf.keras.Sequential([tf.keras.Input((3,)), tf.keras.layers.Dense(2)])
    print(f"mirrored {len(model.weights)} weights on {strategy.num_replicas_in_sync} replicas")


build()
