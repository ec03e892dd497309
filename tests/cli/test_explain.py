import gzip
import io
import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safe_ml._cli import explain, log_reader
from tests.helpers import run_command

EXPLAIN = [sys.executable, "-m", "safe_ml", "explain"]
ERRNO_9 = "OSError: [Errno 9] Bad file descriptor\n"
CRASHES = {
    "strategy-pools": "Exception ignored in: <function Pool.__del__ at 0x7f>\nTraceback:\n" + ERRNO_9,
    "s3-exit": "pure virtual method called\nterminate called without an active exception\n",
    "thread-budget": "F env.cc:74] Check failed: ret == 0 (11 vs. 0)Thread tf_Compute creation via "
    "pthread_create() failed.\n",
    "iterator-handles": "NotFoundError: Resource localhost/_0_IteratorV2/"
    "N10tensorflow4data16IteratorResourceE does not exist.\n",
    "mxnet-loader": '  File "dataloader.py", line 56, in reduce_ndarray\n' + ERRNO_9,
    "mxnet-import": '  File "mxnet/numpy/utils.py"\n'
    "AttributeError: module 'numpy' has no attribute 'bool'.\n",
}


def found(data):
    return [(each["fix"], each["line"]) for each in explain._search(log_reader.blocks(io.BytesIO(data)))]


@given(
    st.sampled_from(sorted(CRASHES)),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["", "3: ", "\x1b[31m[rank 0]\x1b[0m "]),
    st.sampled_from([" ", "\x1b[0m \x1b[1;38;5;9m"]),
    st.integers(0, 300),
    st.binary(max_size=20).map(lambda noise: noise.replace(b"\r", b"").replace(b"\n", b"")),
)
def test_a_crash_is_found_among_noise_and_across_chunks(fix, end, prefix, space, short_by, noise):
    lines = [prefix + line.replace(" ", space) for line in CRASHES[fix].splitlines()]
    padding = noise + b"." * (log_reader._CHUNK - short_by)
    log = padding + (end + end.join(lines)).encode()
    line = 2 if fix == "s3-exit" else 1 + len(lines)
    assert found(log) == [(fix, line)]


@pytest.mark.parametrize(
    "log", ["", ERRNO_9, "AttributeError: module 'numpy' has no attribute 'bool'", "NotFoundError: no file"]
)
def test_lookalikes_are_not_claimed(log):
    assert found(log.encode()) == []


@pytest.mark.parametrize("offset", range(-30, 1, 10))
def test_blocks_stay_small_when_a_line_never_ends(offset):
    log = b"x" * (8 * log_reader._CHUNK + offset) + b"pure virtual method called" + b"y" * log_reader._CHUNK
    assert max(map(len, log_reader.blocks(io.BytesIO(log)))) < 2 * log_reader._CHUNK
    assert found(log) == [("s3-exit", 1)]


@pytest.mark.parametrize(
    "name, encode",
    [
        ("log", str.encode),
        ("log", lambda text: text.encode("utf-16")),
        ("log.gz", lambda text: gzip.compress(text.encode())),
    ],
)
def test_each_crash_is_named_once_in_the_logs_order(tmp_path, name, encode):
    (tmp_path / name).write_bytes(encode("".join(CRASHES.values()) * 2))
    outcome = run_command([*EXPLAIN, "--json", tmp_path / name])
    assert outcome.status == 0
    assert [each["fix"] for each in json.loads(outcome.stdout)["findings"]] == list(CRASHES)


def test_statuses_and_standard_input(tmp_path):
    recognised = run_command(EXPLAIN, stdin="\u2588 " + CRASHES["s3-exit"], env={"PYTHONIOENCODING": "ascii"})
    assert (
        recognised.status == 0 and "s3-exit (line 1)" in recognised.stdout and "AWS SDK" in recognised.stdout
    )
    assert run_command([*EXPLAIN, "-"], stdin="all is well").status == 1
    missing = run_command([*EXPLAIN, tmp_path / "absent"])
    assert missing.status == 2 and "absent" in missing.stderr and "Traceback" not in missing.stderr
