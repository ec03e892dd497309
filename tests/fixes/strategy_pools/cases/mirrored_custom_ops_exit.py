"""Same exit check, with a caller-chosen cross_device_ops (which owns no pool itself).

Optional argument: allreduce (default) or one_device.
"""

import sys

import tensorflow as tf


def build(kind):
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    if kind == "one_device":
        ops = tf.distribute.ReductionToOneDevice()
    else:
        # NcclAllReduce is the public face of AllReduceCrossDeviceOps("nccl"). It can be
        # built without a GPU as long as no all-reduce is run through it.
        ops = tf.distribute.NcclAllReduce(num_packs=2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], cross_device_ops=ops)
    with strategy.scope():
        net = tf.keras.Sequential([tf.keras.Input((3,)), tf.keras.layers.Dense(2)])
    assert len(net.weights) == 2


build(sys.argv[1] if len(sys.argv) > 1 else "allreduce")
print("DONE")
