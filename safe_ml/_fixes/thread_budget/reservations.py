"""The threads that live iterators run or will run, against the task limit."""

from __future__ import annotations

import time
import weakref
from typing import Any

from safe_ml._fixes.thread_budget import FIX
from safe_ml._fixes.thread_budget.sizes import Room, stock_threads
from safe_ml._limits import rlimits
from safe_ml._limits.budget import SIBLINGS, Limits, TaskLimit, read_limits

# Reading the limits walks /proc, so it may take this fraction of the time at most.
_READING_COST = 0.01
_AMPLE_JOBS = 16


class Reservations:
    """An iterator starts most of its threads late, so counting those that run is not enough.

    It takes no lock, because the collector releases reservations from any thread at any moment.
    """

    def __init__(self) -> None:
        self._limits: Limits | None = None
        self._fresh_until = 0.0
        self._reservations: dict[int, tuple[weakref.ref[Any], int, int | None]] = {}
        self._threads_without_iterators = 0

    def limits(self, *, fresh: bool = False) -> Limits:
        now = time.monotonic()
        if fresh or self._limits is None or now > self._fresh_until:
            self._limits = read_limits()
            self._fresh_until = now + min(5.0, (time.monotonic() - now) / _READING_COST)
        return self._limits

    def room(self, tasks: TaskLimit, function: object = None) -> Room:
        """Return the room for an iterator. One in a traced `function` runs only while that does."""
        held = [
            threads
            for _, threads, scope in self._reservations.copy().values()
            if scope is None or scope == id(function)
        ]
        running = rlimits.own_threads()
        if not held:
            self._threads_without_iterators = running
        used = max(running, self._threads_without_iterators + sum(held))
        return Room(tasks.ceiling - used, tasks.ceiling, tasks.share, len(held))

    def reserve(self, owner: object, threads: int, function: object = None) -> None:
        """Count `threads` as used for as long as `owner` lives."""
        key, reservations = id(owner), self._reservations
        watcher = weakref.ref(owner, lambda _: reservations.pop(key, None))
        reservations[key] = (watcher, threads, None if function is None else id(function))

    def release(self, owner: object) -> None:
        self._reservations.pop(id(owner), None)


RESERVATIONS = Reservations()


def is_ample(limits: Limits) -> bool:
    """Whether the task limit is so far off that a pipeline need not even be examined."""
    if limits.tasks is None:
        return True
    comfortable = min(limits.tasks.ceiling, SIBLINGS * limits.tasks.share)
    return comfortable - rlimits.own_threads() > _AMPLE_JOBS * stock_threads(limits.visible_cpus)


def no_room(what: str, needed: int, free: int, tasks: TaskLimit) -> RuntimeError:
    return RuntimeError(
        f"safe_ml: {what} needs at least {needed} more threads, but the {tasks.source} leaves room "
        f"for {max(0, free)}. To go on, {tasks.remedy}."
    )


def warn_if_too_large(setting: str, threads: int, free: int, tasks: TaskLimit) -> None:
    if threads > free:
        FIX.report.warn(
            f"{setting} asks for {threads} threads, but the {tasks.source} leaves room for "
            f"{max(0, free)}. Your setting stands, so the process may abort. Remove it, or {tasks.remedy}."
        )
