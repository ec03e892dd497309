"""Puts supervised workers behind a DataLoader, for the patch and the subclass alike."""

from __future__ import annotations

import functools
import inspect
import itertools
import multiprocessing
import weakref
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

from safe_ml._fixes.mxnet_loader import FIX, arrays, records
from safe_ml._fixes.mxnet_loader.arrays import mx
from safe_ml._fixes.mxnet_loader.epochs import Epoch
from safe_ml._fixes.mxnet_loader.job import BatchJob, is_default
from safe_ml._fixes.mxnet_loader.seeds import SeedSource
from safe_ml._fixes.mxnet_loader.zero_copy import BatchReader
from safe_ml._workers.processes import ProcessPool
from safe_ml._workers.threads import ThreadPool

if TYPE_CHECKING:
    from safe_ml._workers.tasks import Pool

stock = mx.gluon.data.dataloader
_WORKERS = "_safe_ml_workers"


def construct(original: Callable[..., None], loader: Any, *args: Any, **kwargs: Any) -> None:
    """Let stock check and store the arguments, but not start its pool."""
    signature = inspect.signature(original)
    if "prefetch" not in signature.parameters:  # This version starts its workers with each epoch.
        _adopt_newer_arguments(loader, kwargs)
        return original(loader, *args, **kwargs)
    loader._worker_pool = None  # Stock's __del__ reads it even after a bad argument.
    try:
        call = signature.bind(loader, *args, **kwargs)
    except TypeError:
        return original(loader, *args, **kwargs)  # Raises in its own words.
    given = dict(call.arguments)
    count = given.get("num_workers", 0)
    if count <= 0:
        return original(loader, *args, **kwargs)
    call.arguments.update({name: False for name in ("num_workers", "auto_reload") if name in given})
    original(*call.args, **call.kwargs)
    loader._num_workers = count
    if given.get("prefetch") is None:
        loader._prefetch = 2 * count
    if given.get("batchify_fn") is None:
        loader._batchify_fn = stock.default_mp_batchify_fn
    loader._worker_pool = _StockPoolOnDemand(loader._dataset, count, loader._thread_pool)
    workers = vars(loader)[_WORKERS] = LoaderWorkers(persistent=True)
    # Now, as stock does, so that forked workers see the dataset as it is at this moment.
    workers.start(loader)
    if given.get("auto_reload"):
        loader.auto_reload = given["auto_reload"]
        loader.refresh()


def _adopt_newer_arguments(loader: Any, kwargs: dict[str, Any]) -> None:
    """Take out the settings of workers that an old version lacks, so that one script serves all versions."""
    prefetch, timeout = kwargs.pop("prefetch", None), kwargs.pop("timeout", None)
    if prefetch is not None:
        loader._prefetch = max(0, int(prefetch))
    if timeout is not None:
        if timeout <= 0:
            raise ValueError(f"timeout is {timeout!r}; it accepts a positive number of seconds")
        loader._timeout = timeout
    if "thread_pool" in kwargs:
        loader._thread_pool = kwargs.pop("thread_pool")


def begin_epoch(original: Callable[[Any], Any], loader: Any) -> Any:
    # Built before the patch, or by a subclass that has put in a pool of its own.
    has_other_pool = hasattr(loader, "_worker_pool") and not isinstance(
        loader._worker_pool, _StockPoolOnDemand
    )
    if loader._num_workers == 0 or has_other_pool:
        return original(loader)
    return vars(loader).setdefault(_WORKERS, LoaderWorkers(persistent=False)).begin_epoch(loader)


def close_workers(loader: Any) -> None:
    if _WORKERS in vars(loader):
        for pool in list(vars(loader)[_WORKERS].pools):
            pool.close()
    if isinstance(getattr(loader, "_worker_pool", None), _StockPoolOnDemand):
        loader._worker_pool.terminate()


class _Threads(NamedTuple):
    pool: ThreadPool
    guard: records.ThreadGuard


class _Processes(NamedTuple):
    pool: ProcessPool
    job: BatchJob
    seeds: SeedSource


class LoaderWorkers:
    """A loader's workers. As on stock, they last as long as it does, or on old versions for one epoch."""

    def __init__(self, persistent: bool) -> None:
        self.pools: weakref.WeakSet[Pool[Any, Any]] = weakref.WeakSet()
        self._persistent = persistent
        self._semantics = arrays.numpy_semantics()
        self._running: _Threads | _Processes | None = None
        self._reader = BatchReader()
        self._epochs = itertools.count()

    def __reduce__(self) -> Any:
        return LoaderWorkers, (self._persistent,)

    def start(self, loader: Any) -> _Threads | _Processes:
        """Start the workers, unless this process has them already."""
        if self._running and not self._running.pool.is_inherited():
            return self._running
        semantics = self._semantics if self._persistent else arrays.numpy_semantics()
        count = loader._num_workers
        workers: _Threads | _Processes
        if getattr(loader, "_thread_pool", False):
            set_up = functools.partial(arrays.set_numpy_semantics, semantics)
            workers = _Threads(ThreadPool(count, set_up), records.ThreadGuard(loader._dataset))
        else:
            job = BatchJob(loader._dataset, loader._batchify_fn, semantics)
            seeds = SeedSource(forked=multiprocessing.get_start_method() == "fork")
            workers = _Processes(ProcessPool(count, job, _prefetch(loader), FIX.report.recovered), job, seeds)
        self.pools.add(workers.pool)
        if self._persistent:
            self._running = workers
        return workers

    def begin_epoch(self, loader: Any) -> Epoch[Any, Any]:
        workers = self.start(loader)
        pool: Pool[Any, Any] = workers.pool
        pool.check_open()
        # An epoch must not refer to its loader, which with auto_reload refers to the epoch.
        dataset, batchify = loader._dataset, loader._batchify_fn
        reader, persistent = self._reader, self._persistent
        pinned = getattr(loader, "_pin_memory", False) and mx.cpu_pinned(getattr(loader, "_pin_device_id", 0))
        if isinstance(workers, _Processes):
            seeds = workers.seeds.for_epoch(next(self._epochs))

        def request(indices: list[Any], number: int) -> Any:
            if isinstance(workers, _Threads):
                return functools.partial(_make_batch_in_thread, workers.guard, dataset, batchify, indices)
            return workers.job.request(indices, batchify, persistent, seeds, number)

        def finish(outcome: Any) -> Any:
            batch = outcome[0] if isinstance(workers, _Threads) else reader.open(outcome)
            return stock._as_in_context(batch, pinned) if pinned else batch

        timeout = getattr(loader, "_timeout", None)
        return Epoch(pool, loader._batch_sampler, request, finish, _prefetch(loader), timeout, not persistent)


def _prefetch(loader: Any) -> int:
    return int(getattr(loader, "_prefetch", 2 * loader._num_workers))


def _make_batch_in_thread(
    guard: records.ThreadGuard, dataset: Any, batchify: Callable[..., Any], indices: list[Any]
) -> tuple[Any]:
    """The batch comes in a tuple, so that one which is an exception is not taken for a failure."""
    # Threads need no shared memory, which costs a descriptor for each array.
    batchify = stock.default_batchify_fn if is_default(batchify) else batchify
    with guard:
        return (batchify([dataset[index] for index in indices]),)


class _StockPoolOnDemand:
    """Starts stock's pool if anything asks for it: a subclass's own iterator, or stock's after unpatch()."""

    def __init__(self, dataset: Any, count: int, threaded: bool) -> None:
        self._arguments = {"dataset": dataset, "num_workers": count, "thread_pool": threaded}
        self._stock_loader: Any = None

    def __bool__(self) -> bool:
        return False  # So the loader's __del__ skips it. That of `_stock_loader` ends the real pool.

    def terminate(self) -> None:
        self._stock_loader = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if self._stock_loader is None:
            stock_loader = object.__new__(stock.DataLoader)
            inspect.unwrap(stock.DataLoader.__init__)(stock_loader, batch_sampler=[], **self._arguments)
            self._stock_loader = stock_loader
        return getattr(self._stock_loader._worker_pool, name)
