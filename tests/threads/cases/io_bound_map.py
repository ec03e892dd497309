"""A map that waits, with 32 calls asked for. Run with: SLURM_CPUS_PER_TASK=2 constrain 128 0.

Stock takes about 0.3 s. A private pool cut to the 2 usable CPUs takes 3.3 s, which is a fault.
"""

import time

import tensorflow as tf


def download(x):
    time.sleep(0.05)
    return x


data = tf.data.Dataset.range(128).map(
    lambda x: tf.numpy_function(download, [x], tf.int64), num_parallel_calls=32
)
start = time.time()
assert [int(x) for x in data] == list(range(128))
elapsed = time.time() - start
print("seconds %.2f" % elapsed)
assert elapsed < 1.2
print("DONE")
