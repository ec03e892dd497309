"""Writes records to S3, reads them back, and ends.

With tensorflow-io 0.35 to 0.37.1 the work succeeds, and then the process aborts with status 134.
It needs S3_ENDPOINT and credentials for a server that holds s3://bucket; the demo starts one.
"""

import tensorflow as tf
import tensorflow_io  # noqa: F401  registers s3://

path = "s3://bucket/train.tfrecord"
with tf.io.TFRecordWriter(path) as writer:
    for number in range(3):
        writer.write(b"record %d" % number)
print(f"read {len(list(tf.data.TFRecordDataset(path)))} records back from {path}")
