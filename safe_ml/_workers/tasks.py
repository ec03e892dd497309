"""A piece of work, and what pools of processes and of threads have in common."""

from __future__ import annotations

import multiprocessing
import os
import queue
import time
from typing import Callable, Generic, TypeVar

from safe_ml._workers.errors import Relayed

Work = TypeVar("Work")
Result = TypeVar("Result")

# How soon a waiting caller notices a dead worker or a closed pool.
POLL_SECONDS = 0.05
# Enough to tell a worker that was unlucky from a task that kills whichever worker takes it.
_ATTEMPTS = 3


class Task(Generic[Work, Result]):
    """Pools refer to a task weakly, so dropping it cancels it and frees its result.

    Args:
        describe: Names it in a message, as the object of "making".
        repeatable: Whether it may be given to another worker if its own dies.
    """

    def __init__(self, request: Work, describe: Callable[[], str], repeatable: bool = True) -> None:
        self.request = request
        self.describe = describe
        self.attempts = _ATTEMPTS if repeatable else 1
        self.deaths = 0
        self.abandoned = False
        # Needs no lock that a signal handler or a finalizer could find held.
        self.outcome: queue.SimpleQueue[Result | BaseException | Relayed] = queue.SimpleQueue()


class Pool(Generic[Work, Result]):
    """Runs tasks until it is closed or collected. A task's outcome is its result or its exception."""

    def __init__(self) -> None:
        self._owner = os.getpid()
        self.closed = False

    def is_inherited(self) -> bool:
        return os.getpid() != self._owner

    def submit(self, task: Task[Work, Result]) -> None:
        raise NotImplementedError

    def close(self) -> None:
        self.closed = True

    def check_open(self) -> None:
        if self.is_inherited():
            raise RuntimeError("these workers belong to the process from which this one was forked")
        if self.closed:
            raise RuntimeError("the workers have been closed")

    def poll(self, task: Task[Work, Result], seconds: float = POLL_SECONDS) -> Result | BaseException:
        """Take the task's outcome, or raise ``queue.Empty`` if it does not come in time."""
        try:
            outcome = task.outcome.get(timeout=min(seconds, POLL_SECONDS))
        except queue.Empty:
            self.check_open()
            raise
        return outcome.rebuild() if isinstance(outcome, Relayed) else outcome

    def wait(self, task: Task[Work, Result], timeout: float | None) -> Result | BaseException:
        """Take the task's outcome. If it runs out of time it is abandoned, and the outcome says so."""
        started, deaths = time.monotonic(), task.deaths
        self.check_open()
        while True:
            try:
                return self.poll(task)
            except queue.Empty:
                pass
            if task.deaths > deaths:  # Each attempt gets the whole time.
                started, deaths = time.monotonic(), task.deaths
            elif timeout is not None and time.monotonic() - started > timeout:
                self._abandon(task)
                return multiprocessing.TimeoutError(
                    f"no worker delivered {task.describe()} within {timeout} seconds; "
                    "raise `timeout` if that is too short"
                )

    def _abandon(self, task: Task[Work, Result]) -> None:
        """Free whichever worker is stuck on the task, if that can be done."""
