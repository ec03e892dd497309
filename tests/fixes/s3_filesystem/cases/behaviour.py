"""What people do with s3://. It runs on tensorflow-io and on s3-filesystem alike.

Each scenario returns what it saw, with an error as the name of its class.
"""

import contextlib
import importlib.util
import os
import tempfile
import uuid

import numpy as np
import tensorflow as tf

from tests.in_script import main, scenario
from tools.s3_proxy import inject

if importlib.util.find_spec("tensorflow_io"):
    import tensorflow_io  # noqa: F401

gfile = tf.io.gfile
root = ""


@contextlib.contextmanager
def fresh_folder():
    global root
    root = f"s3://bucket/{uuid.uuid4().hex}/"
    inject()
    yield


def attempt(action, *arguments):
    try:
        return action(*arguments)
    except (tf.errors.OpError, IndexError) as error:
        return type(error).__name__


def write(name, text="x", mode="w"):
    with gfile.GFile(root + name, mode) as file:
        file.write(text)


def read(name):
    with gfile.GFile(root + name) as file:
        return file.read()


def listing(name=""):
    return sorted(gfile.listdir(root + name))


def glob(pattern):
    return sorted(path[len(root) :] for path in gfile.glob(root + pattern))


def files(name=""):
    found = (os.path.join(top, each) for top, _, names in gfile.walk(root + name) for each in names)
    return sorted(path[len(root) :] for path in found)


@scenario
def text_files():
    write("a", "one\ntwo\n")
    write("a", "three", "a")
    write("new", "appended", "a")
    with gfile.GFile(root + "a") as file:
        file.seek(4)
        middle = [file.read(3), file.tell(), file.size(), file.read(100), file.read(1)]
    with gfile.GFile(root + "growing", "w") as file:
        file.write("first")
        file.flush()
        flushed = [read("growing"), file.tell()]
        file.write(" second")
    return [list(gfile.GFile(root + "a")), middle, read("new"), flushed, read("growing")]


@scenario
def whole_file_ops():
    tf.io.write_file(root + "deep/er/a", "text")
    return [
        tf.io.read_file(root + "deep/er/a").numpy().decode(),
        len(tf.io.matching_files(root + "deep/*/a")),
    ]


@scenario
def empty_object():
    write("empty", "")
    lines = len(list(tf.data.TextLineDataset(root + "empty")))
    return [read("empty"), gfile.stat(root + "empty").length, gfile.isdir(root + "empty"), lines]


@scenario
def stat_and_exists():
    write("d/a", "12345")
    file, folder = gfile.stat(root + "d/a"), gfile.stat(root + "d")
    paths = [root + "d/a", root + "d", root + "d/", root + "d/b", "s3://bucket/", "s3://no-such-bucket/a"]
    return [
        [file.length, file.is_directory, file.mtime_nsec > 10**18, folder.length, folder.is_directory],
        [gfile.exists(path) for path in paths],
        [gfile.isdir(path) for path in paths],
    ]


@scenario
def missing_things():
    write("there")
    absent = root + "absent"
    return [
        attempt(read, "absent"),
        attempt(gfile.stat, absent),
        attempt(gfile.listdir, absent),
        attempt(gfile.listdir, root + "there"),
        attempt(gfile.copy, absent, root + "b"),
        attempt(gfile.rmtree, absent),
        attempt(tf.io.read_file, absent),
        attempt(list, tf.data.TFRecordDataset(absent)),
        attempt(tf.io.write_file, "s3://no-such-bucket/a", "x"),
        attempt(gfile.remove, absent),
        glob("absent/*"),
        attempt(gfile.remove, "s3://bucket/"),
    ]


@scenario
def listings_and_globs():
    for name in ("a.txt", "b.txt", "b.csv", ".hidden", "d/c.txt", "d/e/f.txt", "dd/c.txt", "star*"):
        write(name)
    patterns = ["*", "*.txt", "?.csv", "[!a].*", "d*/c.txt", "*/*/*", "d/*", "d", "a.txt", "star\\*", "d*/"]
    return [listing(), listing("d/"), files(), {pattern: glob(pattern) for pattern in patterns}]


@scenario
def copies_and_renames():
    write("a", "text")
    write("taken")
    gfile.copy(root + "a", root + "copy")
    refused = [attempt(move, root + "a", root + "taken") for move in (gfile.copy, gfile.rename)]
    gfile.rename(root + "a", root + "taken", overwrite=True)
    write("d/x")
    write("d/e/y")
    gfile.rename(root + "d", root + "moved")
    with tempfile.TemporaryDirectory() as folder:
        gfile.copy(root + "copy", folder + "/local")
        gfile.copy(folder + "/local", root + "back")
    return [refused, files(), read("taken"), read("back"), attempt(gfile.copy, root + "moved", root + "z")]


@scenario
def removals():
    for name in ("a", "b", "d/x", "d/e/y", "dd/z"):
        write(name)
    gfile.remove(root + "a")
    gfile.rmtree(root + "d")
    gfile.rmtree(root + "b")
    return [files(), gfile.exists(root + "d")]


@scenario
def datasets():
    for shard, compression in enumerate(["", "GZIP", "ZLIB"]):
        with tf.io.TFRecordWriter(f"{root}{shard}.tfrecord", compression) as writer:
            for row in range(3):
                writer.write(f"{shard}:{row}".encode())
    records = [
        tf.data.TFRecordDataset(f"{root}{n}.tfrecord", each) for n, each in enumerate(["", "GZIP", "ZLIB"])
    ]
    write("a.csv", "1,2\n3,4\n")
    write("b.csv", "5,6\n")
    names = tf.data.Dataset.list_files(root + "*.csv", shuffle=False)
    lines = names.interleave(tf.data.TextLineDataset, cycle_length=2, num_parallel_calls=2)
    tf.data.Dataset.range(3).save(root + "saved")
    cached = tf.data.Dataset.range(3).cache(root + "cache")
    return [
        [[record.numpy().decode() for record in dataset] for dataset in (*records, lines)],
        [
            [int(each) for each in dataset]
            for dataset in (tf.data.Dataset.load(root + "saved"), cached, cached)
        ],
    ]


@scenario
def checkpoints():
    weights = tf.Variable([0.0, 0.0])
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(weights=weights), root + "run", max_to_keep=2)
    for _ in range(3):
        weights.assign_add([1, 2])
        manager.save()
    restored = tf.Variable([0.0, 0.0])
    latest = tf.train.latest_checkpoint(root + "run")
    tf.train.Checkpoint(weights=restored).restore(latest).assert_existing_objects_matched()
    # This reader holds the GIL while it calls the file system.
    loaded = tf.train.load_variable(latest, "weights/.ATTRIBUTES/VARIABLE_VALUE")
    return [restored.numpy().tolist(), loaded.tolist(), listing("run")]


@scenario
def saved_model():
    module = tf.Module()
    module.scale = tf.Variable(3.0)
    write("words.txt", "asset")
    module.words = tf.saved_model.Asset(root + "words.txt")
    module.apply = tf.function(lambda x: x * module.scale, input_signature=[tf.TensorSpec([])])
    tf.saved_model.save(module, root + "model")
    loaded = tf.saved_model.load(root + "model")
    return [float(loaded.apply(2.0)), tf.io.read_file(loaded.words).numpy().decode(), files("model")]


@scenario
def summaries():
    writer = tf.summary.create_file_writer(root + "logs")
    (name,) = gfile.glob(root + "logs/events*")
    # One iterator follows the file as it grows, as TensorBoard does.
    events, seen = tf.compat.v1.train.summary_iterator(name), []
    for step in (1, 2):
        with writer.as_default():
            tf.summary.write("loss", 0.5, step=step)
        writer.flush()
        seen.append([event.step for event in events])
    writer.close()
    return seen


@scenario
def keras_files():
    keras = tf.keras

    def build():
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse", jit_compile=False)
        return model

    def fit(model, *callbacks):
        backup = keras.callbacks.BackupAndRestore(root + "backup")
        return model.fit(
            np.ones((2, 2)), np.ones(2), epochs=3, verbose=0, callbacks=[backup, *callbacks]
        ).epoch

    model = build()
    with contextlib.suppress(ZeroDivisionError):
        fit(model, keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: 1 / (epoch - 1)))
    resumed = fit(model)
    model.save(root + "model.keras")
    loaded = keras.models.load_model(root + "model.keras")
    return [resumed, bool((loaded.get_weights()[0] == model.get_weights()[0]).all()), files()]


@scenario
def denied_reads_and_writes():
    write("a")
    inject({"status": 403, "code": "AccessDenied"})
    return [
        attempt(list, tf.data.TFRecordDataset(root + "a")),
        attempt(write, "b"),
        attempt(gfile.remove, root + "a"),
    ]


@scenario
def denied_questions():
    write("a")
    inject({"status": 403, "code": "AccessDenied"})
    return [
        attempt(read, "a"),
        attempt(gfile.exists, root + "a"),
        attempt(listing),
        attempt(glob, "*"),
        attempt(list, gfile.GFile(root + "a")),
    ]


@scenario
def new_directory():
    gfile.makedirs(root + "a/b")
    gfile.makedirs(root + "a/b")
    return [gfile.isdir(root + "a/b"), attempt(listing, "a"), attempt(listing, "a/b")]


@scenario
def rename_beside_a_longer_name():
    write("ckpt-1")
    write("ckpt-10")
    gfile.rename(root + "ckpt-1", root + "best")
    return listing()


@scenario
def moves_of_nothing():
    write("empty", "")
    return [
        attempt(gfile.copy, root + "empty", root + "a"),
        attempt(gfile.rename, root + "absent", root + "b"),
    ]


@scenario
def file_left_unclosed():
    gfile.GFile(root + "a", "w").write("text")
    return attempt(read, "a")


@scenario
def listing_names_itself():
    key = root[len("s3://bucket/") :]
    body = (
        f"<ListBucketResult><IsTruncated>false</IsTruncated><Contents><Key>{key}a.txt</Key><Size>1</Size>"
        f"</Contents><CommonPrefixes><Prefix>{key}</Prefix></CommonPrefixes>"
        f"<CommonPrefixes><Prefix>{key}sub/</Prefix></CommonPrefixes></ListBucketResult>"
    )
    inject({"match": "GET .*list-type", "status": 200, "body": body})
    return attempt(listing)


if __name__ == "__main__":
    main(fresh_folder)
