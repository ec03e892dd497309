"""s3-filesystem against S3's limits and failures. Each scenario asserts for itself."""

import atexit
import contextlib
import gc
import os
import random
import resource
import signal
import sys
import tempfile
import threading
import time
import uuid
import warnings
from unittest import mock

import tensorflow as tf

import safe_ml
from safe_ml._fixes.s3_filesystem import uploads
from safe_ml._fixes.s3_filesystem.client import CLIENT
from tests.in_script import eventually, main, raises, same, scenario
from tools.s3_proxy import inject, requests

gfile, errors = tf.io.gfile, tf.errors
MIB = 1 << 20
DENIED = {"status": 403, "code": "AccessDenied"}
SMALL_PARTS = {"S3_MULTI_PART_UPLOAD_CHUNK_SIZE": str(5 * MIB)}
root = ""


@contextlib.contextmanager
def fresh_folder():
    global root
    root = f"s3://bucket/{uuid.uuid4().hex}/"
    inject()
    yield


@contextlib.contextmanager
def configured(**variables):
    """A new client under these variables. An empty one is unset."""
    with mock.patch.dict(os.environ, variables):
        for name in (name for name, value in variables.items() if not value):
            del os.environ[name]
        CLIENT._reset()
        try:
            yield
        finally:
            CLIENT._reset()


def noise(size, seed=0):
    return random.Random(seed).getrandbits(8 * size).to_bytes(size, "little")


def write(name, data=b"x"):
    with gfile.GFile(root + name, "wb") as file:
        file.write(data)


def read(name):
    return tf.io.read_file(root + name).numpy()


def assert_no_open_upload():
    inject()
    prefix = root[len("s3://bucket/") :]
    listed = CLIENT.connect().list_multipart_uploads(Bucket="bucket").get("Uploads", [])
    same([each for each in listed if each["Key"].startswith(prefix)], [])


def interrupt_once_requested(pattern, number=signal.SIGINT):
    def send():
        eventually(lambda: requests(pattern))
        signal.pthread_kill(threading.main_thread().ident, number)

    threading.Thread(target=send).start()


@scenario
def paged_listings():
    names = [f"{number}.txt" for number in range(5)]
    for name in (*names, "d/x"):
        write("from/" + name)
    inject({"match": "GET .*list-type", "page": 2})
    same(sorted(gfile.listdir(root + "from")), [*names, "d"])
    same(len(requests("GET .*continuation-token")), 2)
    same(gfile.glob(root + "from/*.txt"), [f"{root}from/{name}" for name in names])
    gfile.rename(root + "from", root + "to")
    same(sorted(gfile.listdir(root + "to")), [*names, "d"])
    gfile.rmtree(root + "to")
    assert not gfile.exists(root)
    inject({"match": "GET .*delimiter", "status": 200, "body": "<R><IsTruncated>true</IsTruncated></R>"})
    with raises(errors.UnknownError, "cut the listing short"):
        gfile.glob(root + "*")


@scenario
def keys_with_any_characters():
    names = [
        "a b",
        "a+b",
        "100%",
        "%20",
        "q?x=1&y#z",
        "<&>\"'",
        "é中😀",
        "tab\there",
        "bell\x07",
        "back\\",
        "~:,",
    ]
    for name in names:
        write(name, name.encode())
        gfile.rename(root + name, f"{root}d/{name}")
        same(read("d/" + name), name.encode())
    same(sorted(gfile.listdir(root + "d")), sorted(names))
    gfile.rmtree(root + "d")
    assert not gfile.exists(root)
    for name in ("p/../q", "p/./q", "p//q"):
        write(name)
        assert requests(f"PUT .*/{name}$"), name
    with raises(errors.InvalidArgumentError, "UTF-8"):
        gfile.exists(root.encode() + b"\xff")


@scenario
def ranges():
    data = noise(MIB + 5)
    write("a", data)
    for rules in ([], [{"drop_header": "Range"}]):
        inject(*rules)
        with gfile.GFile(root + "a", "rb") as file:
            same(file.read(2 * MIB), data)
            same(file.read(1), b"")
    inject()
    same(len(list(tf.data.FixedLengthRecordDataset(root + "a", 1000, footer_bytes=581))), 1048)


@scenario
def throttling_is_retried():
    for method in ("PUT", "GET"):
        inject({"match": method, "status": 503, "code": "SlowDown", "times": 1})
        write("a", b"kept")
        same(read("a"), b"kept")
        same(len(requests(method)), 2)


@scenario
def cut_body_is_resumed():
    data = noise(3 * MIB)
    write("a", data)
    inject({"match": "GET", "cut": MIB + 7, "times": 2})
    assert read("a") == data
    first, second, *_ = (each["headers"]["range"] for each in requests("GET"))
    assert first.startswith("bytes=0-") and not second.startswith("bytes=0-")
    inject({"match": "GET", "cut": 0})
    with raises(errors.UnknownError, "broke off"):
        read("a")


@scenario
def object_replaced_during_a_read():
    for replacement in (noise(MIB, 1), noise(2 * MIB, 1), b"short"):
        write("a", noise(MIB))
        with gfile.GFile(root + "a", "rb") as file:
            file.read(10)
            write("a", replacement)
            with raises(errors.FailedPreconditionError, "replaced"):
                file.read(MIB)
    # Between the request for the size and the first read, what comes back is the whole new object.
    with gfile.GFile(root + "a", "rb") as file, mock.patch.object(file, "size", lambda: 2):
        same(file.read(), b"short")


@scenario
def a_longer_object_with_the_same_padding_is_not_a_grown_one():
    for offsets in ([0], [2 * MIB, 0], [0, 2 * MIB]):
        write("a", b"old" + bytes(3 * MIB))
        with gfile.GFile(root + "a", "rb") as file:
            for offset in offsets:
                file.seek(offset)
                file.read(3)
            write("a", b"new" + bytes(3 * MIB) + b"end")
            with raises(errors.FailedPreconditionError, "replaced"):
                file.read()


@scenario
def a_growing_log_is_followed():
    with gfile.GFile(root + "text", "w") as log, gfile.GFile(root + "text") as tail:
        log.write("earlier\n")
        log.flush()
        tail.seek(0, os.SEEK_END)
        log.write("later\n")
        log.flush()
        same(tail.read(), "later\n")
    with tf.io.TFRecordWriter(root + "records") as log:
        log.flush()
        tail = tf.compat.v1.io.tf_record_iterator(root + "records")
        for record in (noise(MIB), b"two", b"three"):
            log.write(record)
            log.flush()
            assert list(tail) == [record]


@scenario
def a_path_object_is_denied_like_text():
    class Folder:
        def __fspath__(self):
            return root

    inject(DENIED)
    with raises(errors.PermissionDeniedError):
        gfile.listdir(Folder())


@scenario
def dropping_the_exit_handlers_is_not_the_exit():
    # In a child that skips the teardown, where TensorFlow 2.22 crashes without its own handlers.
    child = os.fork()
    if not child:
        try:
            with tf.io.TFRecordWriter(root + "a") as writer:
                writer.write(b"before")
                atexit._clear()
                writer.write(b"after")
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    same([each.numpy() for each in tf.data.TFRecordDataset(root + "a")], [b"before", b"after"])


@scenario
def error_between_lines_is_not_the_end():
    write("a", (b"x" * 1023 + b"\n") * 1024)
    inject({"match": "GET", "skip": 1, **DENIED})
    with raises(errors.PermissionDeniedError):
        list(gfile.GFile(root + "a"))


@scenario
def multipart_upload_and_copy():
    data = noise(11 * MIB)
    with mock.patch.dict(os.environ, SMALL_PARTS), mock.patch.object(uploads, "COPY_PART", 5 * MIB):
        inject({"match": "PUT .*partNumber=2", "status": 500, "times": 1})
        write("a", data)
        gfile.copy(root + "a", root + "b")
    same(len(requests(r"PUT .*/a\?.*partNumber")), 3)
    same(len(requests(r"PUT .*/b\?.*partNumber")), 2)
    assert read("b") == data


@scenario
def copy_above_five_gigabytes():
    size = 6 * 10**9
    gfile.copy(f"s3://huge/{size}", "s3://huge/copy")
    spans = [each["headers"]["x-amz-copy-source-range"][6:].split("-") for each in requests("PUT")]
    starts, ends = (sorted(map(int, side)) for side in zip(*spans))
    same([*starts, size], [0, *(end + 1 for end in ends)])
    assert max(end - start for start, end in zip(starts, ends)) < 5 * 10**9


@scenario
def flush_sends_only_what_is_new():
    data = noise(6 * MIB)
    with gfile.GFile(root + "log", "wb") as file:
        file.write(data)
        file.flush()
        inject()
        file.flush()
        same(requests(), [])
        file.write(b"more")
        file.flush()
        same(sum(int(each["headers"]["content-length"]) for each in requests("PUT")), 4)
        assert read("log") == data + b"more"
        write("log", noise(7 * MIB, 1))
        file.write(b"!")
    assert read("log") == data + b"more!"


@scenario
def failed_upload_leaves_nothing():
    write("a", b"old")
    for step, size in (("PUT", 10), ("PUT .*partNumber=2", 10 * MIB), ("POST .*uploadId", 10 * MIB)):
        inject({"match": step, **DENIED})
        file = gfile.GFile(root + "a", "wb")
        file.write(bytes(size))
        with mock.patch.dict(os.environ, SMALL_PARTS), raises(errors.PermissionDeniedError):
            file.close()
        assert_no_open_upload()
        del file
        gc.collect()
        same(read("a"), b"old")
    inject({"match": "PUT", **DENIED})
    with raises(errors.PermissionDeniedError), tf.io.TFRecordWriter(root + "b") as writer:
        writer.write(b"record")
    with raises(errors.PermissionDeniedError):
        tf.train.Checkpoint(step=tf.Variable(1)).write(root + "ckpt")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        gfile.GFile(root + "unclosed", "w").write("text")
    assert "never closed" in str(caught[0].message)


@scenario
def failed_source_or_disk_leaves_nothing():
    with tempfile.TemporaryDirectory() as folder, raises(errors.OpError):
        gfile.copy(folder, root + "a")
    file = gfile.GFile(root + "b", "wb")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, limits[1]))
    try:
        with raises(errors.ResourceExhaustedError, "TMPDIR"):
            file.write(bytes(2 * MIB))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with raises(errors.ResourceExhaustedError):
        file.close()
    del file
    assert not gfile.exists(root)


@scenario
def failed_rename_keeps_the_source():
    write("d/a")
    write("d/b")
    inject({"match": "PUT .*/e/b$", **DENIED})
    with raises(errors.PermissionDeniedError):
        gfile.rename(root + "d", root + "e")
    gfile.rename(root + "d/a", root + "d/a", overwrite=True)
    with raises(errors.InvalidArgumentError, "into itself"):
        gfile.rename(root + "d", root + "d/inner")
    same(gfile.listdir(root + "d"), ["a", "b"])


@scenario
def credentials_stay_out_of_messages():
    secrets = {
        "AWS_ACCESS_KEY_ID": "KEY0ID",
        "AWS_SECRET_ACCESS_KEY": "SE/CR+ET",
        "AWS_SESSION_TOKEN": "T0KEN",
    }
    inject({**DENIED, "message": "refused " + " ".join(secrets.values())})
    with configured(**secrets), raises(errors.PermissionDeniedError, "refused") as echoed:
        write("a")
    with configured(**{**secrets, "AWS_SESSION_TOKEN": "T0KEN\n"}), raises(errors.OpError) as bad_header:
        write("a")
    with raises(errors.InvalidArgumentError) as in_path:
        gfile.exists("s3://KEY0ID:SE/CR+ET@bucket/a")
    for (error,) in (echoed, bad_header, in_path):
        assert not any(secret in str(error) for secret in secrets.values()), error


@scenario
def a_short_credential_is_hidden_only_as_a_word():
    same(os.environ["AWS_ACCESS_KEY_ID"], "test")
    inject({**DENIED, "message": "test may not write the latest test_set"})
    with raises(errors.PermissionDeniedError, "/test/a:", "*** may not write the latest test_set"):
        write("test/a")


@scenario
def variables_and_profiles():
    address = os.environ["S3_PROXY"]
    with configured(S3_ENDPOINT=address, S3_USE_HTTPS="0", AWS_REGION="eu-west-3"):
        write("a")
    assert "/eu-west-3/" in requests("PUT")[0]["headers"]["authorization"]
    no_keys = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}
    with tempfile.NamedTemporaryFile("w") as config:
        config.write("[profile job]\naws_access_key_id=PROFILED\naws_secret_access_key=x\n")
        config.flush()
        profile = {
            "AWS_CONFIG_FILE": config.name,
            "AWS_PROFILE": "job",
            "AWS_ENDPOINT_URL": f"http://{address}",
        }
        with configured(S3_ENDPOINT="", **profile, **no_keys):
            write("b")
    assert "PROFILED" in requests("PUT")[1]["headers"]["authorization"]
    inject(DENIED)
    with configured(**no_keys), raises(errors.PermissionDeniedError, "found no credentials"):
        write("c")
    assert "authorization" not in requests()[0]["headers"]
    inject({"stall": True})
    with configured(S3_REQUEST_TIMEOUT_MSEC="100", AWS_MAX_ATTEMPTS="1"), raises(
        errors.OpError, "ReadTimeout"
    ):
        read("a")
    with configured(S3_CONNECT_TIMEOUT_MSEC="soon"), raises(errors.OpError, "S3_CONNECT_TIMEOUT_MSEC"):
        read("a")


@scenario
def ctrl_c_ends_a_stalled_request():
    write("a")
    for action in (lambda: read("a"), lambda: gfile.isdir(root), lambda: list(gfile.GFile(root + "a"))):
        inject({"stall": True})
        interrupt_once_requested("GET|HEAD")
        with raises(KeyboardInterrupt):
            action()
    inject({"match": "PUT", "stall": True})
    interrupt_once_requested("PUT .*partNumber=2")
    with mock.patch.dict(os.environ, SMALL_PARTS), raises(KeyboardInterrupt):
        write("b", bytes(10 * MIB))
    assert_no_open_upload()
    same(gfile.listdir(root), ["a"])


@scenario
def a_handlers_own_exception_reaches_the_program():
    signal.signal(signal.SIGUSR1, lambda *_: sys.exit(143))
    inject({"stall": True})
    interrupt_once_requested("HEAD", signal.SIGUSR1)
    with raises(SystemExit, "143"):
        gfile.exists(root + "a")

    def time_out(*_):
        raise TimeoutError("the program's own")

    signal.signal(signal.SIGUSR1, time_out)
    inject({"stall": True, "times": 1})
    interrupt_once_requested("HEAD", signal.SIGUSR1)
    try:
        gfile.exists(root + "a")
    except TimeoutError:
        assert not gfile.exists(root + "a")  # And only once.
    else:
        raise AssertionError("the handler's exception was taken for a fault of the network")


@scenario
def signals_between_writes_lose_nothing():
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    chance, record = random.Random(0), bytes(1000)
    with tf.io.TFRecordWriter(root + "a") as writer:
        for _ in range(300):
            with raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 3e-4))
                for _ in range(10_000):
                    writer.write(record)
    # Each record is three appends with checksums, so one that was lost or repeated shows.
    same({each.numpy() for each in tf.data.TFRecordDataset(root + "a").unique()}, {record})


def records():
    with tf.io.TFRecordWriter(root + "a") as writer:
        writer.write(b"one")
        writer.write(b"two")
    return tf.data.TFRecordDataset([root + "a"]).repeat()


@scenario
def an_exception_survives_the_closing_of_files():
    for dataset in (records(), records().prefetch(1), records().cache(root + "cache")):
        with raises(ZeroDivisionError):
            for _ in dataset:
                raise ZeroDivisionError


@scenario
def the_collector_may_run_on_a_reading_thread():
    def collect(**_):
        if abandoned.is_set():
            gc.collect()
            collected.set()

    abandoned, collected = threading.Event(), threading.Event()
    events = CLIENT.connect().meta.events
    events.register("before-send.s3", collect)
    gc.disable()
    try:
        cycle = [iter(records().prefetch(10**6))]
        cycle.append(cycle)
        next(cycle[0])
        del cycle
        abandoned.set()
        assert collected.wait(60), "the iterator's destructor is waiting for its own thread"
    finally:
        gc.enable()
        events.unregister("before-send.s3", collect)

    def has_stopped():
        inject()
        time.sleep(0.3)
        return not requests()

    eventually(has_stopped)


@scenario
def threads_share_a_file():
    def append(letter):
        for _ in range(200):
            file.write(letter * 10)

    with gfile.GFile(root + "a", "wb") as file:
        file.write(b"")
        threads = [threading.Thread(target=append, args=[bytes([letter])]) for letter in b"abc"]
        for step in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                step(thread)
    same(sorted(read("a")), sorted(b"abc" * 2000))


@scenario
def a_child_leaves_its_parents_things_alone():
    write("a", b"shared")
    file = gfile.GFile(root + "b", "w")
    file.write("parent")
    (parents,) = {each["port"] for each in requests()}
    inject()
    child = os.fork()
    if not child:
        code = 1
        try:
            same(gfile.GFile(root + "a").read(), "shared")
            with raises(errors.FailedPreconditionError, "parent"):
                file.write("child")
            file.close()
            code = 0
        finally:
            os._exit(code)
    same(os.waitpid(child, 0)[1], 0)
    assert parents not in {each["port"] for each in requests()} and not requests("PUT")
    file.close()
    same(read("b"), b"parent")


@scenario
def unpatch_turns_it_off_but_lets_open_files_finish():
    file = gfile.GFile(root + "a", "w")
    file.write("kept")
    safe_ml.unpatch()
    with raises(errors.UnimplementedError, "File system scheme 's3' not implemented"):
        read("a")
    file.close()
    safe_ml.patch()
    same(read("a"), b"kept")
    same(safe_ml.status()["s3-filesystem"].state, "applied")


def memory_at_one_gigabyte():
    """Returns the growth of the peak in MiB. It needs a process of its own."""
    write("warm")
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with gfile.GFile(f"s3://huge/{1 << 30}", "rb") as source, gfile.GFile("s3://huge/copy", "wb") as target:
        for piece in iter(lambda: source.read(8 * MIB), b""):
            target.write(piece)
        inject()
    same(sum(int(each["headers"]["content-length"]) for each in requests("PUT")), 1 << 30)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) >> 10


def certificates():
    """Needs a proxy with a certificate of its own, which CERTIFICATE names."""
    with configured(S3_ENDPOINT=os.environ["SECURE"], AWS_MAX_ATTEMPTS="1"):
        with raises(errors.UnknownError, "SSL"):
            write("a")
        with configured(S3_VERIFY_SSL="0"):
            write("a", b"unverified")
            same(read("a"), b"unverified")
        with configured(S3_CA_FILE=os.environ["CERTIFICATE"], **SMALL_PARTS):
            data = noise(10 * MIB)
            write("a", data)
            assert read("a") == data


if __name__ == "__main__":
    main(fresh_folder)
