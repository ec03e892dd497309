"""Keeps nested ``py_function`` calls from deadlocking an inter-op pool that we have shrunk.

A callback holds one of the pool's threads. If it calls a ``tf.function``, that waits for another.
Once every thread waits like this, none is left to do the work.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from typing import Any, Iterator

from safe_ml._fixes.thread_budget import FIX

# Python 3.7 cannot tell a thread's id.
IS_POSSIBLE = sys.platform == "linux" and hasattr(threading, "get_native_id")
# How long the last free thread gives the others to finish before it takes them to be stuck.
_PATIENCE_SECONDS = 2.0


class NestedCalls:
    def __init__(self, inter_op_threads: int) -> None:
        self._may_wait = threading.Semaphore(inter_op_threads - 1)
        self._runtime_threads: set[int] = set()
        self._was_stuck = False

    @contextlib.contextmanager
    def noting_new_threads(self) -> Iterator[None]:
        """Learn the runtime's threads as it starts them, since older releases give them no name."""
        before = _thread_ids()
        yield
        self._runtime_threads |= _thread_ids() - before

    def call(*positional: Any, **kwargs: Any) -> Any:
        """Stands in for ``tf.function``'s ``__call__``, whose keywords may have any name."""
        self, traced, function, *args = positional
        if threading.get_native_id() not in self._runtime_threads:
            return traced(function, *args, **kwargs)
        if self._may_wait.acquire(timeout=0 if self._was_stuck else _PATIENCE_SECONDS):
            try:
                return traced(function, *args, **kwargs)
            finally:
                self._may_wait.release()
        if not self._was_stuck:
            self._was_stuck = True
            FIX.report.recovered(
                "nested py_function calls hold every inter-op thread, so some inner tf.function calls "
                "now run eagerly. A larger TF_NUM_INTEROP_THREADS avoids this."
            )
        return function.python_function(*args, **kwargs)


def _thread_ids() -> set[int]:
    return set(map(int, os.listdir("/proc/self/task")))
