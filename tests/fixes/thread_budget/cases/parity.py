"""Builds the pipelines that FOLDER/pipelines.json describes, and prints what each yields. argv: FOLDER

The first run leaves a checkpoint of each in mid-pass, and every run resumes from that and from its own.
"""

import itertools
import json
import os
import sys
import tempfile
import threading
import warnings

import tensorflow as tf

Dataset = tf.data.Dataset
# Older releases free a callback with its Python dataset, even while another dataset holds that one.
kept = []


def meeting(size):
    arrivals, all_here = itertools.count(1), threading.Event()

    def wait(x):
        if next(arrivals) == size:
            all_here.set()
        if not all_here.wait(timeout=60):
            os._exit(70)  # An exception could be ignored further down.
        return x

    kept.append(wait)
    return lambda x: tf.ensure_shape(tf.numpy_function(wait, [x], tf.int64), [])


def fail_on_multiples(x):
    return tf.strings.to_number(tf.where(x % 7 == 3, "bad", tf.strings.as_string(x)), tf.int64)


def build(kind, *rest):
    if kind == "range":
        return Dataset.range(rest[0])
    if kind == "meeting":
        return Dataset.range(rest[0] + 2).map(meeting(rest[0]), num_parallel_calls=rest[0])
    if kind == "generator":
        return Dataset.from_generator(lambda: range(rest[0]), tf.int64, [])
    inner, *values = rest
    if kind in ("nested", "captured", "elements"):
        cycle, block, calls = values
        calls = (calls and cycle and min(calls, cycle)) or calls
        outer, made = Dataset.range(3), None if kind == "nested" else build(*inner)
        kept.append(made)

        def read(k):
            return (build(*inner) if made is None else made).map(lambda x: x + 100 * k)

        if kind == "elements":
            outer, read = Dataset.from_tensor_slices([made, made.skip(1), made]), lambda each: each
        return outer.interleave(read, cycle or -1, block, calls)
    data = build(*inner)
    kept.append(data)
    if kind == "map":
        return data.map(lambda x: 3 * x + 1, num_parallel_calls=values[0])
    if kind == "errors":
        data = data.map(fail_on_multiples, num_parallel_calls=values[0])
        return data.apply(tf.data.experimental.ignore_errors()) if values[1] else data
    if kind == "shuffle":
        return data.shuffle(4, seed=1, reshuffle_each_iteration=False)
    return data.batch(2).prefetch(values[0]).unbatch()


def outcome(action):
    """The elements, up to the error if there is one."""
    seen = []
    try:
        for x in action():
            seen.append(int(x))
    except tf.errors.OpError as error:
        seen.append(type(error).__name__)
    return seen


def resumed(data, path):
    if not os.path.exists(path + ".index"):
        iterator = iter(data)
        list(itertools.islice(iterator, 2))
        tf.train.Checkpoint(iterator=iterator).write(path)
        del iterator
    iterator = iter(data)
    tf.train.Checkpoint(iterator=iterator).restore(path)
    return iterator


def play(number, description, own_folder):
    data = build(*description)
    results = {"pass": outcome(lambda: data)}
    if not any(word in str(description) for word in ("meeting", "generator", "errors", "elements")):
        results["own checkpoint"] = outcome(lambda: resumed(data, f"{own_folder}/{number}"))
        results["stock's checkpoint"] = outcome(lambda: resumed(data, f"{sys.argv[1]}/{number}"))
    return results


with open(sys.argv[1] + "/pipelines.json") as file, tempfile.TemporaryDirectory() as folder:
    for number, description in enumerate(json.load(file)):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            results = play(number, description, folder)
        said = [str(each.message) for each in caught if "safe_ml:" in str(each.message)]
        print("PIPELINE", json.dumps([results, said]), flush=True)
        kept.clear()
print("DONE")
