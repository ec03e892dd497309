"""How workers start and end."""

import concurrent.futures
import gc
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time

from loaders import (
    MODERN,
    Loader,
    Samples,
    assert_like_no_workers,
    descriptors,
    flat,
    megabyte,
    modern_scenario,
    mx,
    np,
    workers,
)
from tests.in_script import main, raises, scenario

import safe_ml


@scenario
def close_and_with():
    before = descriptors(), threading.active_count()
    for options in [{}, {"thread_pool": True}, {"auto_reload": True}] if MODERN else [{}]:
        with safe_ml.SafeDataLoader(Samples(20, megabyte), 1, num_workers=2, **options) as loader:
            batches = iter(loader)
            kept = [next(batches), next(batches)]
        assert not workers() and (descriptors(), threading.active_count()) == before
        assert (kept[1].asnumpy() == 1).all()
        for closed in (batches, loader):
            with raises(RuntimeError, "closed"):
                list(closed)
        loader.close()


@scenario
def close_from_another_thread():
    loader = safe_ml.SafeDataLoader(Samples(4, lambda _: time.sleep(600)), 1, num_workers=2)
    batches = iter(loader)
    closer = threading.Timer(0.3, loader.close)
    closer.start()
    with raises(RuntimeError, "closed"):
        next(batches)
    closer.join()
    assert not workers()


class Owner:
    """Its loader's dataset refers back to it."""

    def __init__(self):
        self.loader = Loader(Samples(20, self.sample), 2, num_workers=2)
        self.batches = iter(self.loader)

    def sample(self, index):
        return index


@scenario
def collection():
    owner = Owner()
    next(owner.batches)
    assert len(workers()) == 2
    del owner
    gc.collect()
    assert not workers()


@scenario
def built_in_a_thread_that_ends():
    socket.setdefaulttimeout(0.001)
    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        batches = executor.submit(lambda: iter(Loader(Samples(40), 2, num_workers=2))).result()
    assert flat(batches) == list(range(40))
    socket.setdefaulttimeout(None)


@scenario
def used_in_a_forked_child():
    loader = Loader(Samples(20), 2, num_workers=2)
    batches = iter(loader)
    got = [next(batches)]

    def use():
        assert flat(loader) == list(range(20))
        with raises(RuntimeError, "forked"):
            next(batches)

    child = multiprocessing.Process(target=use)
    child.start()
    child.join()
    assert child.exitcode == 0 and flat(got + list(batches)) == list(range(20))


@scenario
def across_patch_and_unpatch():
    safe_ml.unpatch()
    owners = [mx.gluon.data.DataLoader, mx.nd.NDArray, mx.recordio.MXIndexedRecordIO]
    reducers = multiprocessing.reduction.ForkingPickler._extra_reducers
    originals = [dict(vars(owner)) for owner in owners], reducers[mx.nd.NDArray]
    older = Loader(Samples(20), 2, num_workers=2)
    assert safe_ml.patch(only="mxnet-loader")["mxnet-loader"].state == "applied"
    newer = Loader(Samples(20), 2, num_workers=2)
    batches = iter(newer)
    got = [next(batches)]
    assert flat(older) == list(range(20))
    safe_ml.unpatch()
    assert ([dict(vars(owner)) for owner in owners], reducers[mx.nd.NDArray]) == originals
    assert flat(got + list(batches)) == flat(newer) == flat(older) == list(range(20))
    safe_ml.patch()


@modern_scenario
def subclass_that_uses_the_stock_pool():
    class Custom(Loader):
        def __iter__(self):
            stock = mx.gluon.data.dataloader
            return stock._MultiWorkerIter(self._worker_pool, self._batchify_fn, self._batch_sampler)

    assert flat(Custom(Samples(20), 2, num_workers=2)) == list(range(20))


def start_method():
    rows = np.arange(80, dtype="float32").reshape(40, 2)
    columns = [rows, mx.nd.array(rows), mx.nd.array(np.ones((41, 1 << 16)))[1:]]
    assert_like_no_workers(mx.gluon.data.ArrayDataset(*columns), 4)


def slow(index):
    if index > 3:
        sum(range(10**12))  # Never lets go of the interpreter lock.
    return megabyte(index)


def interrupted():
    """Prints its workers once they are stuck, and then ends as the variable ENDING says."""
    batches = iter(Loader(Samples(100, slow), 1, num_workers=2))
    sys.kept = [batches, *(next(batches) for _ in range(4))]
    print("workers", *workers(), flush=True)
    if os.environ["ENDING"] == "exit":
        sys.exit(5)
    try:
        os.killpg(0, signal.SIGINT) if os.environ["ENDING"] == "INT" else os.kill(os.getpid(), signal.SIGKILL)
        next(batches)
    except KeyboardInterrupt:
        sys.exit(6)


if __name__ == "__main__":
    main()
