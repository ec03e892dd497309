"""What the scenario scripts share."""

import multiprocessing
import os

import mxnet as mx
import numpy as np

import safe_ml
from tests.in_script import scenario

Loader = safe_ml.SafeDataLoader if os.environ.get("LOADER") == "explicit" else mx.gluon.data.DataLoader
MODERN = hasattr(mx, "np")
SHARED = mx.Context("cpu_shared", 0)
# For what MXNet 1.2 lacks.
modern_scenario = scenario


class Samples:
    """A dataset that is a function of the index."""

    def __init__(self, count, make=np.float32):
        self.count, self.make = count, make

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.make(index)


def megabyte(index):
    return np.full(1 << 18, index, "float32")


def flat(batches):
    return [value for batch in batches for value in batch.asnumpy().ravel().tolist()]


def assert_same(got, want):
    assert type(got) is type(want), (type(got), type(want))
    if isinstance(want, mx.nd.NDArray):
        assert (got.shape, got.dtype, got.stype) == (want.shape, want.dtype, want.stype), (got, want)
        assert got.context == mx.cpu(), got.context
        if 0 not in want.shape:
            assert got.asnumpy().tobytes() == want.asnumpy().tobytes(), f"wrong data: {got} for {want}"
    elif isinstance(want, np.ndarray):
        assert (got.shape, got.dtype, got.tobytes()) == (want.shape, want.dtype, want.tobytes())
    elif isinstance(want, dict):
        assert_same(list(got.items()), list(want.items()))
    elif isinstance(want, (list, tuple)):
        assert len(got) == len(want), (got, want)
        for pair in zip(got, want):
            assert_same(*pair)
    else:
        assert got == want, (got, want)


def assert_like_no_workers(dataset, batch_size, **options):
    want = list(Loader(dataset, batch_size, **options))
    assert_same(list(Loader(dataset, batch_size, num_workers=2, **options)), want)


def workers():
    return [child.pid for child in multiprocessing.active_children()]


def descriptors():
    return sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in ["self", *workers()])


def shared_mib():
    """The size of the distinct blocks that this process and its workers have mapped."""
    blocks = {}
    for pid in ["self", *workers()]:
        with open(f"/proc/{pid}/maps") as lines:
            for line in lines:
                if "memfd:safe_ml" in line or "/dev/shm/mx_" in line:
                    start, end = (int(number, 16) for number in line.split()[0].split("-"))
                    blocks[line.split()[4]] = end - start
    return sum(blocks.values()) / 2**20
