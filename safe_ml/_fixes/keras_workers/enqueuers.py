"""Gives Keras's enqueuers a supervised pool, and stops those of a call that raises."""

from __future__ import annotations

import contextlib
import multiprocessing
import queue
import threading
import time
import weakref
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, Iterator

if TYPE_CHECKING:
    from safe_ml._core.patches import Patches
    from safe_ml._fixes.keras_workers.worker_pool import SupervisedPool

# A thread cannot be killed, and the user's error must not wait for ever for one that is stuck.
_THREAD_GRACE_S = 5.0
_local = threading.local()


def supervise(module: Any, patches: Patches) -> None:
    """Patch the module that defines the enqueuers."""
    for name, repeatable in (("OrderedEnqueuer", True), ("GeneratorEnqueuer", False)):
        enqueuer_class = getattr(module, name, None)
        if enqueuer_class:
            patches.wrap(enqueuer_class, "__init__", partial(_construct, module))
            patches.wrap(enqueuer_class, "_run", _run)
            patches.wrap(enqueuer_class, "_get_executor_init", partial(_choose_pool, module, repeatable))


def stop_workers_on_error(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = _Call()
    try:
        with _within((*_current_calls(), call)):
            return method(*args, **kwargs)
    except BaseException:
        call.stop_workers()
        raise


def follow_adapter(adapter_class: Any, patches: Patches) -> None:
    """In Keras 2 and early Keras 3 an adapter makes its enqueuers later, on one of tf.data's threads."""
    for name in ("_handle_multiprocessing", "_make_multiprocessed_generator_fn"):
        if hasattr(adapter_class, name):
            patches.wrap(adapter_class, "__init__", _construct_adapter)
            patches.wrap(adapter_class, name, _carry_calls_over)


def _construct_adapter(construct: Callable[..., None], adapter: Any, *args: Any, **kwargs: Any) -> None:
    adapter._safe_ml_calls = _current_calls()
    construct(adapter, *args, **kwargs)


def _carry_calls_over(make_starter: Callable[..., Any], adapter: Any, *args: Any, **kwargs: Any) -> Any:
    start, calls = make_starter(adapter, *args, **kwargs), getattr(adapter, "_safe_ml_calls", ())

    def generator_fn() -> Any:
        with _within(calls):
            return start()

    return generator_fn


class _Call:
    """What one ``fit``, ``evaluate`` or ``predict`` has started and is still there."""

    def __init__(self) -> None:
        # Each with its feeding thread, which Keras forgets even if that thread is still blocked.
        self.enqueuers: weakref.WeakKeyDictionary[Any, threading.Thread | None] = weakref.WeakKeyDictionary()
        self._process_pools: weakref.WeakKeyDictionary[SupervisedPool, None] = weakref.WeakKeyDictionary()
        self._threads: weakref.WeakKeyDictionary[threading.Thread, None] = weakref.WeakKeyDictionary()

    def record(self, pool: Any) -> None:
        if hasattr(pool, "unfinished"):
            self._process_pools[pool] = None
        else:
            self._threads.update(dict.fromkeys(pool._pool))

    def stop_workers(self) -> None:
        # Not with stop(), which waits for every queued batch, and gives up at the first that failed.
        enqueuers = _keys(self.enqueuers)
        deadline = time.monotonic() + _THREAD_GRACE_S
        for enqueuer in enqueuers:
            _signal_stop(enqueuer)
        for enqueuer in enqueuers:
            _unblock(enqueuer, enqueuer.run_thread or self.enqueuers[enqueuer], deadline)
        for pool in _keys(self._process_pools):
            pool.terminate()
            for task in pool.unfinished():
                _withdraw(task)
        # Their feeder has closed the thread pools. Terminating one would strand whoever reads from it.
        for thread in _keys(self._threads):
            thread.join(max(0, deadline - time.monotonic()))
        for enqueuer in enqueuers:
            # Keras's table of datasets in use, which stop() would have cleared.
            enqueuer._safe_ml_datasets[enqueuer.uid] = None


def _keys(mapping: weakref.WeakKeyDictionary[Any, Any]) -> list[Any]:
    # Unlike keys(), this is safe while other threads add to it.
    return [key for key in (reference() for reference in mapping.keyrefs()) if key is not None]


def _current_calls() -> tuple[_Call, ...]:
    return getattr(_local, "calls", ())


@contextlib.contextmanager
def _within(calls: tuple[_Call, ...]) -> Iterator[None]:
    enclosing, _local.calls = _current_calls(), calls
    try:
        yield
    finally:
        _local.calls = enclosing


def _construct(module: Any, construct: Callable[..., None], enqueuer: Any, *args: Any, **kwargs: Any) -> None:
    construct(enqueuer, *args, **kwargs)
    enqueuer._safe_ml_calls = _current_calls()
    enqueuer._safe_ml_datasets = module._SHARED_SEQUENCES
    for call in _current_calls():
        call.enqueuers[enqueuer] = None


def _run(run: Callable[[Any], None], enqueuer: Any) -> None:
    """The body of the thread that opens the enqueuer's pools and feeds them."""
    calls = getattr(enqueuer, "_safe_ml_calls", ())
    open_pool = enqueuer.executor_fn

    def open_and_record(datasets: Any) -> Any:
        pool = open_pool(datasets)
        for call in calls:
            call.record(pool)
        return pool

    for call in calls:
        call.enqueuers[enqueuer] = threading.current_thread()
    enqueuer.executor_fn = open_and_record
    try:
        run(enqueuer)
    finally:
        if enqueuer.executor_fn is open_and_record:
            enqueuer.executor_fn = open_pool


def _choose_pool(
    module: Any, repeatable: bool, stock: Callable[..., Any], enqueuer: Any, workers: int
) -> Callable[[Any], Any]:
    from safe_ml._fixes.keras_workers.worker_pool import SupervisedPool
    from safe_ml._fixes.keras_workers.worker_process import Worker

    open_stock_pool = stock(enqueuer, workers)
    seed = getattr(enqueuer, "random_seed", None)

    def open_pool(datasets: Any) -> Any:
        pool_class = (
            module.get_pool_class(True) if hasattr(module, "get_pool_class") else multiprocessing.Pool
        )
        context = getattr(pool_class, "__self__", None)
        if context is None:  # Keras has been told to use threads after all.
            return open_stock_pool(datasets)
        start_worker = partial(Worker, context, module.init_pool_generator, (datasets, seed))
        pool = SupervisedPool(workers, start_worker, repeatable=repeatable)
        module._DATA_POOLS.add(pool)
        return pool

    return open_pool


def _signal_stop(enqueuer: Any) -> None:
    if hasattr(enqueuer, "running"):
        enqueuer.running = False
    elif enqueuer.stop_signal is not None:
        enqueuer.stop_signal.set()


def _unblock(enqueuer: Any, feeder: threading.Thread | None, deadline: float) -> None:
    """Let go of the thread that waits to put a batch in the queue, and of any that waits to take one."""
    from safe_ml._fixes.keras_workers.worker_pool import Task

    batches = enqueuer.future_queue if hasattr(enqueuer, "future_queue") else enqueuer.queue
    if batches is None:
        return
    while feeder and feeder.is_alive() and time.monotonic() < deadline:
        with contextlib.suppress(queue.Empty):
            batches.get_nowait()
        feeder.join(0.01)
    with contextlib.suppress(queue.Full):
        batches.put_nowait(_withdraw(Task()))


def _withdraw(task: Any) -> Any:
    """A reader passes over None, and then finds that its enqueuer has stopped."""
    task.finish(True, None)
    return task
