"""s3-filesystem beside tensorflow-io, on one TensorFlow and against one moto server.

Needs TensorFlow 2.16, tensorflow-io 0.37.1, boto3 and moto_server. The server's own time is in every figure.
"""

import http.client
import json
import os
import sys
import time
from functools import partial

from harness import compare, measure, report

from tools.s3_server import find_moto, s3_server

KEYS = 2000
SMALL_FILES = 100
RECORD = 100_000
LARGE_RECORDS = 1000
LABELS = {
    "large": "read one TFRecord file of 100 MB",
    "small": f"read {SMALL_FILES} TFRecord files of 100 kB, 4 at a time",
    "glob": f"glob over {KEYS} keys",
    "checkpoint": "save a checkpoint of 64 MiB",
}


def import_tensorflow(variant):
    if variant == "ours":
        sys.modules["tensorflow_io"] = None  # As if it were not installed.
    import safe_ml

    safe_ml.patch(only=["s3-filesystem", "s3-exit"])
    import tensorflow as tf

    if variant != "ours":
        import tensorflow_io  # noqa: F401
    assert (safe_ml.status()["s3-filesystem"].state == "applied") == (variant == "ours")
    return tf


def fill(tf):
    files = {"large": LARGE_RECORDS, **{f"small/{number}": 1 for number in range(SMALL_FILES)}}
    for name, count in files.items():
        with tf.io.TFRecordWriter(f"s3://bucket/{name}") as writer:
            for _ in range(count):
                writer.write(os.urandom(RECORD))
    server = http.client.HTTPConnection(os.environ["S3_ENDPOINT"].split("//")[1])
    for number in range(KEYS):
        server.request("PUT", f"/bucket/keys/{number}.txt", b"")
        server.getresponse().read()
    return {}


def work(tf, names):
    def count(names, **options):
        return sum(len(batch) for batch in tf.data.TFRecordDataset(names, **options).batch(20))

    small = [f"s3://bucket/small/{number}" for number in range(SMALL_FILES)]
    checkpoint = tf.train.Checkpoint(weights=tf.Variable(tf.random.uniform([16 << 20])))
    jobs = {
        "first use": lambda: count(small[0]),
        "large": lambda: count("s3://bucket/large") == LARGE_RECORDS,
        "small": lambda: count(small, num_parallel_reads=4) == SMALL_FILES,
        "glob": lambda: len(tf.io.gfile.glob("s3://bucket/keys/*.txt")) == KEYS,
        "checkpoint": lambda: checkpoint.write("s3://bucket/run/ckpt"),
    }
    figures = {}
    for name in ("first use", *names):
        with open("/proc/self/clear_refs", "w") as file:
            file.write("5")  # Starts the peak afresh.
        began = time.perf_counter()
        assert jobs[name]()
        figures[name] = time.perf_counter() - began
        with open("/proc/self/status") as file:
            figures[f"{name} peak"] = next(int(line.split()[1]) for line in file if "VmHWM" in line) / 1024
    return figures


def main():
    with s3_server(find_moto()) as variables:
        os.environ.update(variables)
        measure(__file__, "ours", "fill")
        ours, theirs = {}, {}
        # One round for the glob, which takes tensorflow-io most of a minute.
        for jobs, rounds in ((["large", "small", "checkpoint"], 3), (["glob"], 1)):
            runs = {each: partial(measure, __file__, each, *jobs) for each in ("ours", "tensorflow-io")}
            figures = compare(runs, rounds)
            ours.update(figures["ours"])
            theirs.update(figures["tensorflow-io"])
    for name, label in LABELS.items():
        report(label, ours[name], theirs[name], "s", "tensorflow-io", "1x or less")
        report(
            "  peak memory", ours[f"{name} peak"], theirs[f"{name} peak"], "MiB", "tensorflow-io", "under 1x"
        )
    report("first use, with its imports", ours["first use"], theirs["first use"], "s", "tensorflow-io")


if __name__ == "__main__":
    if sys.argv[1:]:
        tensorflow = import_tensorflow(sys.argv[1])
        print(json.dumps(fill(tensorflow) if sys.argv[2] == "fill" else work(tensorflow, sys.argv[2:])))
    else:
        main()
