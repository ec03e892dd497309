"""Calls that wait for each other finish only if enough of them run at once."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import tensorflow as tf


def meeting(size):
    arrivals, all_here = itertools.count(1), threading.Event()

    def wait(x):
        if next(arrivals) == size:
            all_here.set()
        assert all_here.wait(timeout=30), "too few calls ran at once"
        return x

    return lambda x: tf.numpy_function(wait, [x], tf.int64)


def total(dataset):
    result = tf.constant(0, tf.int64)
    for x in dataset:
        result += tf.reshape(x, [])
    return result


numbers = tf.data.Dataset.range(64)
assert total(numbers.map(meeting(32), num_parallel_calls=32)) == 2016
assert tf.function(total)(numbers.map(meeting(32), num_parallel_calls=32)) == 2016
deep = tf.function(meeting(32))
assert total(numbers.map(tf.function(lambda x: deep(x)), num_parallel_calls=32)) == 2016
meet = meeting(8)
shards = numbers.interleave(lambda k: tf.data.Dataset.from_tensors(k).map(meet), 8, num_parallel_calls=8)
assert total(shards) == 2016

meet_outside = meeting(16)
inner = tf.function(lambda x: tf.py_function(lambda y: y + 1, [x], tf.int64))
inner(tf.constant(0, tf.int64))
nested = numbers.map(
    lambda x: tf.py_function(lambda y: inner(meet_outside(y)), [x], tf.int64), num_parallel_calls=16
)
assert tf.function(total)(nested) == total(nested) == 2080

# More callers than there are inter-op threads, each holding one while it waits for another.
outer = tf.function(lambda x: tf.py_function(lambda y: time.sleep(0.1) or inner(y), [x], tf.int64))
outer(tf.constant(0, tf.int64))
with ThreadPoolExecutor(20) as callers:
    assert sum(callers.map(outer, tf.range(20, dtype=tf.int64))) == 210
print("DONE")
