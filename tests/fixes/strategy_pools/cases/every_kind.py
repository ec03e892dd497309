"""Makes and drops every kind of strategy, and prints how many pools each leaves open."""

import copy
import gc
import multiprocessing.pool

import tensorflow as tf

cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
DEVICES = ["CPU:0", "CPU:1"]
v1 = tf.compat.v1.distribute
KINDS = {
    "multi-worker": tf.distribute.MultiWorkerMirroredStrategy,
    "experimental": tf.distribute.experimental.MultiWorkerMirroredStrategy,
    "v1 multi-worker": v1.experimental.MultiWorkerMirroredStrategy,
    "mirrored": lambda: tf.distribute.MirroredStrategy(DEVICES),
    "v1 mirrored": lambda: v1.MirroredStrategy(DEVICES),
    "custom ops": lambda: tf.distribute.MirroredStrategy(DEVICES, tf.distribute.ReductionToOneDevice()),
    "copy": lambda: copy.deepcopy(tf.distribute.MultiWorkerMirroredStrategy()),
}

for kind, make in KINDS.items():
    strategy = make()
    pools = [each for each in gc.get_objects() if type(each) is multiprocessing.pool.ThreadPool]
    assert any(pool._state == "RUN" for pool in pools), kind
    del strategy
    gc.collect()
    print("open after", kind, sum(pool._state == "RUN" for pool in pools))
print("DONE")
