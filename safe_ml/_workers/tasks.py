"""A piece of work, and what pools of processes and of threads have in common."""

from __future__ import annotations

import multiprocessing
import os
import queue
import time
from typing import Any, Callable

# How soon a waiting caller notices a dead worker or a closed pool.
_POLL_SECONDS = 0.05


class Task:
    """Pools refer to a task weakly, so dropping it cancels it and frees its result."""

    def __init__(self, request: Any, describe: Callable[[], str]) -> None:
        self.request = request
        self.describe = describe
        self.deaths = 0
        # Needs no lock that a signal handler or a finalizer could find held.
        self.outcome: queue.SimpleQueue[Any] = queue.SimpleQueue()


class Pool:
    """Runs tasks until it is closed or collected. An outcome that is an exception is raised."""

    def __init__(self) -> None:
        self._owner = os.getpid()
        self._closed = False

    def is_inherited(self) -> bool:
        return os.getpid() != self._owner

    def submit(self, task: Task) -> None:
        raise NotImplementedError

    def close(self) -> None:
        self._closed = True

    def check_open(self) -> None:
        if self.is_inherited():
            raise RuntimeError("these workers belong to the process from which this one was forked")
        if self._closed:
            raise RuntimeError("the workers have been closed")

    def wait(self, task: Task, timeout: float | None) -> Any:
        """Return the task's outcome, which is an exception if it failed or ran out of time."""
        started, deaths = time.monotonic(), task.deaths
        self.check_open()
        while True:
            try:
                return task.outcome.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                pass
            self.check_open()
            self._maintain()
            if task.deaths > deaths:  # Each attempt gets the whole time.
                started, deaths = time.monotonic(), task.deaths
            elif timeout is not None and time.monotonic() - started > timeout:
                self._abandon(task)
                return multiprocessing.TimeoutError(
                    f"no worker delivered {task.describe()} within {timeout} seconds; "
                    "raise `timeout` if that is too short"
                )

    def _maintain(self) -> None:
        """Do the upkeep that has to happen on the caller's thread."""

    def _abandon(self, task: Task) -> None:
        """Free whichever worker is stuck on the task, if that can be done."""
