"""One task of a cluster, which ends when its stdin closes. Arguments: the cluster as JSON, job, index."""

import json
import os
import sys

import tensorflow as tf

server = tf.compat.v1.train.Server(json.loads(sys.argv[1]), job_name=sys.argv[2], task_index=int(sys.argv[3]))
print("up", flush=True)
sys.stdin.read()
os._exit(0)
