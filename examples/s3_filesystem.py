"""Writes records and a checkpoint to S3, and reads them back.

On TensorFlow 2.18 and later, with or without tensorflow-io, it fails with
"File system scheme 's3' not implemented". It needs boto3, and S3_ENDPOINT and credentials for a
server that holds s3://bucket; the demo starts one.
"""

import tensorflow as tf

for shard in range(3):
    with tf.io.TFRecordWriter(f"s3://bucket/data/{shard}.tfrecord") as writer:
        for number in range(5):
            writer.write(b"record %d" % number)

seen = tf.Variable(0)
for _ in tf.data.TFRecordDataset(tf.io.gfile.glob("s3://bucket/data/*.tfrecord")):
    seen.assign_add(1)
path = tf.train.Checkpoint(seen=seen).save("s3://bucket/run/ckpt")

restored = tf.Variable(0)
tf.train.Checkpoint(seen=restored).restore(path)
print(f"read {int(restored)} records, according to {path}")
