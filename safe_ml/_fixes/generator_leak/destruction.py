"""Keeps an iterator from being destroyed where its destructor would wait for ever.

The destructor waits for the iterator's threads. The garbage collector, though, runs on whichever
thread allocates next: on one of those very threads, inside a callback, or on a thread that holds a
lock which a callback needs. In those cases a short-lived thread does the destroying.
"""

from __future__ import annotations

import _thread
import gc
import os
import sys
import threading
import time
import traceback
import weakref
from types import FrameType
from typing import Any, Callable

from safe_ml._core import forks
from safe_ml._fixes.generator_leak import FIX

_POLL_S = 0.05
# As long as the exit waits for a busy generator.
_WAIT_AT_EXIT_S = 2.0

_handed_over: dict[int, object] = {}
_never_destroyed: list[object] = []


class Guard:
    """Is stored on an iterator's handle. The iterator lasts until the guard drops `copy`, a second handle."""

    def __init__(self, copy: Any, calls: Callable[[object], bool]) -> None:
        self._copies = [copy]
        self._calls = calls
        self._process = os.getpid()
        self._creator = threading.get_ident()
        # The collector clears this before it calls __del__. A count that falls to zero does not.
        self._unless_collected = weakref.ref(self)

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if exiting():
            return
        if os.getpid() != self._process:
            # A forked child has none of the threads that the destructor waits for.
            _never_destroyed.append(self._copies)
        elif self._unless_collected() is None:
            if _a_callback_is_running():
                _hand_over(self._copies.clear)
        elif threading.get_ident() != self._creator:
            # Any other callback that drops it may rely on its generator being closed at once, as on stock.
            callback = _callback_of_this_thread()
            with FIX.report.bookkeeping():
                if callback is not None and self._calls(callback):
                    _hand_over(self._copies.clear)


def delete_safely(delete: Callable[[Any], None], deleter: Any) -> None:
    """Wraps ``__del__`` of the deleter objects that older TensorFlow has instead of counted handles."""
    if not sys.is_finalizing() and _collector_is_running() and _a_callback_is_running():
        _hand_over(lambda: delete(deleter))
    else:
        delete(deleter)


def in_progress() -> bool:
    """Whether an iterator may still be running although its callbacks have been collected."""
    return bool(_handed_over) or _collector_is_running()


def wait_at_exit() -> None:
    """A destructor calls back into Python, which is refused once the interpreter shuts down."""
    deadline = time.monotonic() + _WAIT_AT_EXIT_S
    while _handed_over and time.monotonic() < deadline:
        time.sleep(_POLL_S)


def _forget_parents_threads() -> None:
    _never_destroyed.extend(_handed_over.values())
    _handed_over.clear()


forks.in_forked_child(_forget_parents_threads)


def _hand_over(destroy: Callable[[], None]) -> None:
    def destroy_later() -> None:
        try:
            # The first handle must go first, or dropping that would be what destroys the iterator.
            time.sleep(_POLL_S)
            while _collector_is_running():
                time.sleep(_POLL_S)
            destroy()
        finally:
            del _handed_over[id(destroy)]

    _handed_over[id(destroy)] = destroy
    try:
        # Not threading.Thread, whose start takes locks that the interrupted code may hold.
        _thread.start_new_thread(destroy_later, ())
    except RuntimeError:  # There is no room for a thread, so the iterator leaks, as it does on stock.
        _never_destroyed.append(_handed_over.pop(id(destroy)))


def _callback_of_this_thread() -> object:
    """On TensorFlow's threads the first Python frame is the registry's, which has looked the callback up."""
    *_, (outermost, _) = traceback.walk_stack(sys._getframe())
    is_registry = outermost.f_globals.get("__name__", "").endswith(".script_ops")
    return outermost.f_locals.get("func") if is_registry else None


def _a_callback_is_running() -> bool:
    return any(_is_native(thread, top) for thread, top in sys._current_frames().items())


def _is_native(thread: int, top: FrameType) -> bool:
    """Whether Python did not start this thread. Such a thread has frames only during a callback."""
    *_, (outermost, _) = traceback.walk_stack(top)
    return thread != threading.main_thread().ident and outermost.f_globals.get("__name__") != "threading"


def _collector_is_running() -> bool:
    """A collection that is asked for during another does nothing, and is not counted."""
    before = gc.get_stats()[0]["collections"]
    gc.collect(0)
    return bool(gc.get_stats()[0]["collections"] == before)
