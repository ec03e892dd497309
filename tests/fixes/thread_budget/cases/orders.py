"""Prints a digest of each of several interleaves, all alive at once. argv: [explicit]"""

import sys
import tempfile
import zlib

import tensorflow as tf

import safe_ml


def limit(dataset):
    return safe_ml.limit_threads(dataset) if "explicit" in sys.argv else dataset


def shard(k):
    return tf.data.Dataset.range(10 * k, 10 * k + k % 7)


def report(name, elements):
    print(name, zlib.crc32(repr([int(x) for x in elements]).encode()), flush=True)


numbers = tf.data.Dataset.range(200)
default = numbers.interleave(shard, num_parallel_calls=-1)
shuffled = numbers.shuffle(200, seed=1).interleave(shard, num_parallel_calls=-1).shuffle(9, seed=2)
pipelines = {
    "default": default,
    "same again": default,
    "shuffled": shuffled,
    "calls": numbers.interleave(shard, num_parallel_calls=40),
    "cycle and block": numbers.interleave(shard, cycle_length=60, block_length=3, num_parallel_calls=-1),
}
live = {name: iter(limit(dataset)) for name, dataset in pipelines.items()}
firsts = {name: next(iterator) for name, iterator in live.items()}
for name in pipelines:
    report(name, [firsts[name], *live.pop(name)])
report("second epoch", limit(shuffled))

with tempfile.TemporaryDirectory() as folder:
    paths = [f"{folder}/{k}" for k in range(60)]
    for k, path in enumerate(paths):
        with open(path, "w") as file:
            file.writelines(f"{10 * k + line}\n" for line in range(1 + k % 4))
    for reads in (-1, 4):
        lines = tf.data.TextLineDataset(paths, num_parallel_reads=reads)
        report("files", limit(lines.map(lambda line: tf.strings.to_number(line, tf.int64))))

if "explicit" not in sys.argv:
    report(
        "traced",
        tf.function(lambda: next(iter(numbers.interleave(shard, num_parallel_calls=-1).batch(999))))(),
    )
    nested = tf.data.Dataset.range(3).interleave(
        lambda k: tf.data.Dataset.range(50 * k, 50 * k + 50).interleave(shard, num_parallel_calls=-1),
        cycle_length=3,
        num_parallel_calls=3,
    )
    report("nested", nested)
print("DONE")
