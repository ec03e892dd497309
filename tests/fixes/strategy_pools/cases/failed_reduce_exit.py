"""An eager all-reduce that fails, and whose error is kept, must not leave a pool running."""

import os
import threading
import time

os.environ.pop("TF_CONFIG", None)
import tensorflow as tf


def main():
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    text = strategy.experimental_distribute_values_from_function(lambda _: tf.constant("not a number"))
    before = threading.active_count()
    failures = []
    for _ in range(5):
        try:
            strategy.extended.batch_reduce_to("SUM", [(text, "/device:CPU:1")])
        except (tf.errors.OpError, TypeError) as error:
            failures.append(error)
    assert len(failures) == 5
    time.sleep(1)
    print("extra threads:", threading.active_count() - before)
    return failures, threading.active_count() - before


kept, extra = main()
assert extra == 0
print("DONE")
