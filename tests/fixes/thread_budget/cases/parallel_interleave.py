"""Two parallel interleaves, which start threads of their own outside the private pool."""

import zlib

import tensorflow as tf


def shards():
    return tf.data.Dataset.range(200).interleave(
        lambda k: tf.data.Dataset.range(10 * k, 10 * k + 5), num_parallel_calls=tf.data.experimental.AUTOTUNE
    )


train, valid = iter(shards()), iter(shards())
pairs = [(int(a), int(b)) for a, b in zip(train, valid)]
assert len(pairs) == 1000
print("digest", zlib.crc32(repr(pairs).encode()))
print("DONE")
