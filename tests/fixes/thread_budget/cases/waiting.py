"""Calls that wait for each other, and so finish only if enough of them run at once."""

import itertools
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import tensorflow as tf

from tests.in_script import main, same, scenario

Dataset = tf.data.Dataset
CALLS = int(os.environ.get("CALLS", "8"))


def meeting(size):
    arrivals, all_here = itertools.count(1), threading.Event()

    def wait(x):
        if next(arrivals) == size:
            all_here.set()
        assert all_here.wait(timeout=60), "too few calls ran at once"
        return x

    return lambda x: tf.ensure_shape(tf.numpy_function(wait, [x], tf.int64), [])


def total(dataset):
    result = tf.constant(0, tf.int64)
    for x in dataset:
        result += x
    return result


def source(_=None):
    return Dataset.range(64).map(meeting(CALLS), num_parallel_calls=CALLS)


def check(dataset):
    same(int(total(dataset)), 2016)


@scenario
def parallel_map():
    check(source())


@scenario
def function_argument():
    same(int(tf.function(total)(source())), 2016)


@scenario
def inside_functions():
    deep = tf.function(meeting(CALLS))
    check(Dataset.range(64).map(tf.function(lambda x: deep(x)), num_parallel_calls=CALLS))


@scenario
def interleave():
    meet = meeting(CALLS)
    check(Dataset.range(64).interleave(lambda k: Dataset.from_tensors(k).map(meet), CALLS, 1, CALLS))


@scenario
def nested_dataset():
    check(Dataset.range(1).flat_map(source))


@scenario
def captured_dataset():
    inner = source()
    check(Dataset.range(1).flat_map(lambda _: inner))


@scenario
def dataset_as_element():
    inner = source()
    check(Dataset.from_tensor_slices([inner]).flat_map(lambda each: each))


@scenario
def callers_of_one_function():
    act = tf.function(meeting(CALLS)).get_concrete_function(tf.constant(1, tf.int64))
    with ThreadPoolExecutor(CALLS) as callers:
        same(sum(map(int, callers.map(act, tf.range(CALLS, dtype=tf.int64)))), sum(range(CALLS)))


@scenario
def function_inside_callback():
    @tf.function
    def absolute(x):
        if x < 0:
            x = -x
        return x

    step = tf.function(lambda x: tf.py_function(lambda y: time.sleep(0.1) or absolute(y), [x], tf.int64))
    same(int(step(tf.constant(-2, tf.int64))), 2)


if __name__ == "__main__":
    main()
