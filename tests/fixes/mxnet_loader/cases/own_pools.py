"""DataLoader subclasses that make a multiprocessing pool of their own."""

import gc
import multiprocessing
import multiprocessing.pool
import os
import random
import signal
import threading
import time

from faults import die, failing, logged
from loaders import MODERN, Loader, Samples, flat, megabyte, modern_scenario, mx, np, workers
from randomness import noise, seed
from tests.in_script import eventually, main, raises, same, scenario

stock = mx.gluon.data.dataloader
DATASET = None


def keep(dataset, then=None):
    global DATASET
    DATASET = dataset
    if then:
        then()


def make_batch(indices):
    return np.array([DATASET[index] for index in indices])


def make_pickled_batch(indices):
    """As MXNet's and GluonCV's workers do."""
    batch = stock.default_mp_batchify_fn([DATASET[index] for index in indices])
    return bytes(stock.ForkingPickler.dumps(batch))


def open_pool(count, *initargs, **options):
    return multiprocessing.Pool(count, keep, initargs, **options)


class OwnPool(Loader):
    def __init__(self, dataset, way="apply_async", count=2, then=None, **options):
        super().__init__(dataset, 2)
        self.way = way
        self.pool = open_pool(count, dataset, then, **options)

    def __iter__(self):
        batches = list(self._batch_sampler)
        if self.way == "apply_async":
            return (each.get(60) for each in [self.pool.apply_async(make_batch, (b,)) for b in batches])
        return iter(getattr(self.pool, self.way)(make_batch, batches, 2))

    def __del__(self):
        assert isinstance(self.pool, multiprocessing.pool.Pool)
        self.pool.terminate()


class PoolPerEpoch(Loader):
    def __iter__(self):
        with multiprocessing.Pool(2, keep, [self._dataset]) as pool:
            yield from pool.imap(make_batch, self._batch_sampler)


def distinct(loader):
    rows = np.concatenate([batch for _ in range(2) for batch in loader])
    return [len(set(column)) for column in rows.T]


@scenario
def streams_are_distinct():
    seed()
    assert distinct(PoolPerEpoch(Samples(8, noise), 2)) == [16] * 3, "streams repeat"
    same(distinct(OwnPool(Samples(8, noise))), [16] * 3)


@scenario
def only_worker_is_replaced():
    for way in ("apply_async", "map", "imap", "imap_unordered"):
        with logged() as lines:
            same(sorted(np.concatenate(list(OwnPool(failing(die), way, 1)))), list(range(20)))
        assert len(lines) == 1 and "SIGKILL" in lines[0], lines
    with logged(), raises(RuntimeError, "SIGKILL", "3 attempts"):
        list(OwnPool(failing(die, 3)))


@scenario
def idle_workers_are_replaced():
    loader = OwnPool(Samples(20))
    with logged() as lines:
        for process in loader.pool._pool:
            os.kill(process.pid, signal.SIGKILL)
        eventually(lambda: len(lines) == 2)
        same(np.concatenate(list(loader)).tolist(), list(range(20)))


@modern_scenario
def finished_batch_of_a_dead_worker():
    """A small one survives. A large one is shared memory that the worker holds, so the death is named."""
    for make in (np.float32, megabyte):
        loader = OwnPool(Samples(2, make), count=1)
        pickled = loader.pool.apply(make_pickled_batch, ([0, 1],))
        with logged() as lines:
            os.kill(loader.pool._pool[0].pid, signal.SIGKILL)
            eventually(lambda: lines)
        if make is megabyte:
            with raises(RuntimeError, "SIGKILL", "finished"):
                stock.pickle.loads(pickled)
        else:
            same(flat([stock.pickle.loads(pickled)]), [0, 1])


def time_out(_):
    raise multiprocessing.TimeoutError("the call's own")


@scenario
def whole_interface_is_as_on_stock():
    loader = OwnPool(Samples(2))
    pool, heard = loader.pool, []
    assert not isinstance(pool, multiprocessing.pool.ThreadPool)
    same((pool._processes, len(pool._pool)), (2, 2))
    same(pool.apply(int, ("11",), {"base": 2}), 3)
    same(pool.map(abs, iter([-1, -2])) + pool.map(abs, []) + pool.starmap(pow, [(2, 3)]), [1, 2, 8])
    same(pool.map_async(abs, [-1], callback=heard.append).get(), [1])
    failed = pool.apply_async(int, ("x",), error_callback=lambda error: heard.append(type(error)))
    failed.wait()
    assert not failed.successful() and heard == [[1], ValueError], heard
    with raises(Exception, "pickle"):
        pool.apply(lambda: None)
    with raises(multiprocessing.TimeoutError, "the call's own"):
        next(pool.imap(time_out, [1]))

    # An iterable that waits for its consumer, as one that limits prefetching does.
    room = threading.Semaphore(1)
    results = pool.imap(abs, (room.acquire() and number for number in range(3)))
    same(next(results), 0)
    with raises(multiprocessing.TimeoutError):
        results.next(0.1)
    same([room.release() or next(results) for _ in range(2)] + list(results), [1, 2])

    with raises(multiprocessing.TimeoutError):
        pool.apply_async(time.sleep, (1,), callback=heard.append).get(0)
    with raises(ValueError, "running"):
        pool.join()
    pool.close()
    with raises(ValueError, "not running"):
        pool.apply_async(int)
    pool.join()
    assert heard[-1] is None and not workers()
    with raises(ValueError, "at least 1"):
        PoolOfNone(Samples(2), 1)


class PoolOfNone(Loader):
    def __init__(self, *args):
        super().__init__(*args)
        multiprocessing.Pool(0)


@scenario
def initializers_seed_wins():
    got = np.concatenate(list(OwnPool(Samples(4, noise), count=1, then=seed)))
    seed()
    same(got.tolist(), [noise(0).tolist() for _ in range(4)])
    same(distinct(OwnPool(Samples(4, noise), then=random.random)), [8] * 3)


@scenario
def nothing_is_left():
    before = threading.active_count()
    batches = iter(OwnPool(Samples(40, time.sleep), "imap"))
    del batches
    gc.collect()
    eventually(lambda: not workers() and threading.active_count() <= before)


class Preprocessed(Samples):
    def __init__(self):
        super().__init__(2)
        self.pool = multiprocessing.Pool(1)


class MakesItsDataset(Loader):
    def __init__(self):
        super().__init__(Preprocessed(), 1)
        self.threads = multiprocessing.pool.ThreadPool(1)


def pool_as_batch(_):
    return multiprocessing.Pool(1)


@scenario
def other_pools_stay_as_they_are():
    loader, recycling = MakesItsDataset(), OwnPool(Samples(2), maxtasksperchild=1)
    pools = [multiprocessing.Pool(1), loader._dataset.pool, recycling.pool]
    if MODERN:
        pools += Loader(Samples(1), 1, batchify_fn=pool_as_batch)
    same({type(pool) for pool in pools}, {multiprocessing.pool.Pool})
    same(type(loader.threads), multiprocessing.pool.ThreadPool)
    for pool in (*pools, loader.threads):
        pool.terminate()


@modern_scenario
def own_pool_behind_the_stock_iterator():
    class Replacing(Loader):
        def __init__(self, dataset):
            super().__init__(dataset, 2, num_workers=1)
            self._worker_pool.terminate()
            self._worker_pool = multiprocessing.Pool(1, stock._worker_initializer, [[5] * 4, False, False])

    same(flat(Replacing(Samples(4))), [5] * 4)


def hangs_on_a_killed_worker():
    loader = OwnPool(failing(die), count=1)
    loader.pool.apply_async(make_batch, ([7],)).get(3)


def in_a_new_interpreter():
    same(distinct(OwnPool(Samples(4, noise), count=1)), [8] * 3)


if __name__ == "__main__":
    main()
