"""Reads shards through Python callbacks, one at a time, and checks that each is freed after use."""

import gc
import weakref

import numpy as np
import tensorflow as tf


class Shard:
    def __init__(self):
        self.rows = np.ones((4, 1_000_000), "float32")

    def read(self):
        yield from self.rows

    def normalize(self, total):
        return np.float32(total / self.rows.size)


def mean_of(shard):
    rows = tf.data.Dataset.from_generator(shard.read, output_signature=tf.TensorSpec([None], tf.float32))
    total = sum(tf.reduce_sum(row) for row in rows)
    return float(tf.numpy_function(shard.normalize, [total], tf.float32))


in_memory = weakref.WeakSet()
means = []
for _ in range(5):
    shard = Shard()
    in_memory.add(shard)
    means.append(mean_of(shard))
    del shard
gc.collect()

if in_memory:
    raise SystemExit(f"{len(in_memory)} of {len(means)} shards are still in memory")
print(f"read {len(means)} shards with means {means}; none is still in memory")
