"""The explicit classes, with nothing patched."""

import copy
import inspect
import pickle
import threading
import time

import numpy as np
import tensorflow as tf

import safe_ml
from safe_ml import SafeMirroredStrategy, SafeMultiWorkerMirroredStrategy

cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)


def wait_for_threads(count):
    deadline = time.time() + 20
    while threading.active_count() > count:
        assert time.time() < deadline, threading.enumerate()
        time.sleep(0.05)


def total(strategy):
    ones = strategy.experimental_distribute_values_from_function(lambda _: tf.constant(1.0))
    return float(strategy.reduce("SUM", ones, axis=None))


for safe, stock in [
    (SafeMirroredStrategy, tf.distribute.MirroredStrategy),
    (SafeMultiWorkerMirroredStrategy, tf.distribute.MultiWorkerMirroredStrategy),
]:
    assert issubclass(safe, stock)
    assert inspect.signature(safe) == inspect.signature(stock)
    assert pickle.loads(pickle.dumps(safe)) is safe
assert SafeMultiWorkerMirroredStrategy.__name__ == "CollectiveAllReduceStrategy"

at_start = threading.active_count()
with SafeMultiWorkerMirroredStrategy() as strategy, copy.deepcopy(strategy) as twin:
    assert type(twin) is SafeMultiWorkerMirroredStrategy
    before = total(strategy)
    text = twin.experimental_distribute_values_from_function(lambda _: tf.constant("not a number"))
    try:
        twin.extended.batch_reduce_to("SUM", [(text, "/device:CPU:1")])
    except (tf.errors.OpError, TypeError) as error:
        kept = error
assert kept
strategy.close()
assert total(strategy) == before
wait_for_threads(at_start)

with SafeMirroredStrategy(["CPU:0", "CPU:1"]) as strategy:
    assert total(strategy) == 2.0
    with strategy.scope():
        model = tf.keras.Sequential([tf.keras.Input((3,)), tf.keras.layers.Dense(1)])
        model.compile("sgd", "mse")
    x = np.ones((16, 3), "float32")
    losses = model.fit(x, x[:, :1] * 9, batch_size=8, epochs=2, verbose=0).history["loss"]
    assert losses[1] < losses[0]
assert {state for state, _ in safe_ml.status().values()} == {"disabled"}
print("DONE")
