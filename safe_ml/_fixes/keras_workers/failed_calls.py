"""Stops the workers that Keras started for a ``fit``, ``evaluate`` or ``predict`` that raises."""

from __future__ import annotations

import contextlib
import queue
import sys
import threading
import time
import traceback
import weakref
from typing import Any, Callable, Iterator

from safe_ml._fixes.keras_workers import FIX

# A thread cannot be killed, and the user's error must not wait for ever for one that is stuck.
_THREAD_GRACE_S = 5.0
_KERAS_PACKAGES = ("keras", "tf_keras", "tensorflow")
# Its `call` is the innermost one that this thread is working for.
_local = threading.local()


class _Call:
    """What one call has started and is still there."""

    def __init__(self) -> None:
        # Each with its feeding thread, which Keras forgets even if that thread is still blocked.
        self.enqueuers: weakref.WeakKeyDictionary[Any, threading.Thread | None] = weakref.WeakKeyDictionary()
        self._process_pools: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        self._threads: weakref.WeakKeyDictionary[threading.Thread, None] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> Any:
        return _Call, ()  # An adapter that is copied takes no workers with it.

    def record(self, pool: Any) -> None:
        supervised = getattr(pool, "supervised", None)
        if supervised:
            self._process_pools[supervised] = None
        else:
            self._threads.update(dict.fromkeys(getattr(pool, "_pool", ())))

    def stop_workers(self) -> None:
        # Not with stop(), which waits for every queued batch, and gives up at the first that failed.
        enqueuers = _keys(self.enqueuers)
        deadline = time.monotonic() + _THREAD_GRACE_S
        for enqueuer in enqueuers:
            _signal_stop(enqueuer)
        for enqueuer in enqueuers:
            _unblock(enqueuer, enqueuer.run_thread or self.enqueuers[enqueuer], deadline)
        for pool in _keys(self._process_pools):
            pool.close()
        # Their feeder has closed the thread pools. Terminating one would strand whoever reads from it.
        for thread in _keys(self._threads):
            thread.join(max(0, deadline - time.monotonic()))
        for enqueuer in enqueuers:
            # Keras's table of datasets in use, which stop() would have cleared.
            sys.modules[enqueuer._safe_ml_module]._SHARED_SEQUENCES[enqueuer.uid] = None


def _keys(mapping: weakref.WeakKeyDictionary[Any, Any]) -> list[Any]:
    # Unlike keys(), this is safe while other threads add to it.
    return [key for key in (reference() for reference in mapping.keyrefs()) if key is not None]


def _current_call() -> _Call | None:
    return getattr(_local, "call", None)


@contextlib.contextmanager
def _within(call: _Call | None) -> Iterator[None]:
    enclosing, _local.call = _current_call(), call
    try:
        yield
    finally:
        _local.call = enclosing


def stop_workers_on_error(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = _Call()
    try:
        with _within(call):
            return method(*args, **kwargs)
    except BaseException:
        with FIX.report.bookkeeping():
            call.stop_workers()
        raise


def construct_adapter(construct: Callable[..., None], adapter: Any, *args: Any, **kwargs: Any) -> None:
    adapter._safe_ml_call = _current_call()
    construct(adapter, *args, **kwargs)


def carry_call_over(make_starter: Callable[..., Any], adapter: Any, *args: Any, **kwargs: Any) -> Any:
    start, call = make_starter(adapter, *args, **kwargs), getattr(adapter, "_safe_ml_call", None)

    def generator_fn() -> Any:
        with _within(call):
            return start()

    return generator_fn


def construct_enqueuer(
    module: Any, construct: Callable[..., None], enqueuer: Any, *args: Any, **kwargs: Any
) -> None:
    construct(enqueuer, *args, **kwargs)
    with FIX.report.bookkeeping():
        call = _current_call()
        # One that the user's generator or callback makes is theirs, and may be used again.
        if call and _calling_package() in _KERAS_PACKAGES:
            enqueuer._safe_ml_call, enqueuer._safe_ml_module = call, module.__name__
            call.enqueuers[enqueuer] = None


def _calling_package() -> str:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    return str(next(name for name in modules if not name.startswith("safe_ml.")).partition(".")[0])


def run_feeder(run: Callable[[Any], None], enqueuer: Any) -> None:
    """The body of the thread that opens the enqueuer's pools and feeds them."""
    call, open_pool = getattr(enqueuer, "_safe_ml_call", None), getattr(enqueuer, "executor_fn", None)
    if call is None or open_pool is None:
        return run(enqueuer)

    def open_and_record(datasets: Any) -> Any:
        pool = open_pool(datasets)
        with FIX.report.bookkeeping():
            call.record(pool)
        return pool

    call.enqueuers[enqueuer] = threading.current_thread()
    enqueuer.executor_fn = open_and_record
    try:
        run(enqueuer)
    finally:
        if enqueuer.executor_fn is open_and_record:
            enqueuer.executor_fn = open_pool


def _signal_stop(enqueuer: Any) -> None:
    if hasattr(enqueuer, "running"):
        enqueuer.running = False
    elif enqueuer.stop_signal is not None:
        enqueuer.stop_signal.set()


def _unblock(enqueuer: Any, feeder: threading.Thread | None, deadline: float) -> None:
    """Let go of the thread that waits to put a batch in the queue, and of any that waits to take one."""
    from safe_ml._fixes.keras_workers.pool_adapter import AsyncResult

    batches = enqueuer.future_queue if hasattr(enqueuer, "future_queue") else enqueuer.queue
    if batches is None:
        return
    while feeder and feeder.is_alive() and time.monotonic() < deadline:
        with contextlib.suppress(queue.Empty):
            batches.get_nowait()
        feeder.join(0.01)
    with contextlib.suppress(queue.Full):
        # A reader passes over its None, and then finds that the enqueuer has stopped.
        batches.put_nowait(AsyncResult())
