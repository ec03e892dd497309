"""Parallel interleave starts threads of its own, outside the private pool. Run with: constrain 128 200.

Its default cycle_length follows the CPU count, and so does the order of its elements. The digest
printed here must equal the one that stock TensorFlow prints under: constrain 128 0.
"""

import zlib

import tensorflow as tf


def shards():
    return tf.data.Dataset.range(200).interleave(
        lambda k: tf.data.Dataset.range(10 * k, 10 * k + 5), num_parallel_calls=tf.data.AUTOTUNE
    )


train, valid = iter(shards()), iter(shards())
pairs = [(int(a), int(b)) for a, b in zip(train, valid)]
assert len(pairs) == 1000
print("digest", zlib.crc32(repr(pairs).encode()))
print("DONE")
