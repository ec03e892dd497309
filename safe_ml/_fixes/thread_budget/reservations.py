"""The threads that this process runs or will run, against the task limit."""

from __future__ import annotations

import sys
import time
import weakref
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

from safe_ml._core import forks
from safe_ml._core.fix import NotNeeded
from safe_ml._fixes.thread_budget import FIX
from safe_ml._fixes.thread_budget.sizes import XLA_COMPILER_MOST, Room, stock_threads
from safe_ml._limits import rlimits, siblings
from safe_ml._limits.budget import Limits, TaskLimit, read_limits

if TYPE_CHECKING:
    from safe_ml._core.patches import Patches

IMPORT_FIRST = "Import safe_ml.autopatch on the program's first line, or start it with safe-ml run."
# Reading the limits walks /proc, so it may take this fraction of the time at most.
_READING_COST = 0.01
# With room for this many stock jobs, pipelines are not examined.
_AMPLE_JOBS = 8
# A limit that admits this many stock jobs, and this many threads, counts as none.
_DISTANT_JOBS, _DISTANT_THREADS = 64, 8192
# Forking a process that holds TensorFlow takes about 20 ms.
_SECONDS_BETWEEN_FORKS = 0.15


class Threads(NamedTuple):
    """What one iterator needs."""

    planned: int
    certain: int = 0
    """The part of the plan that is no estimate."""
    saved: int = 0
    """How many more stock would start."""


class Reservations:
    """An iterator starts most of its threads late, so counting those that run is not enough.

    It takes no lock, because the collector releases reservations from any thread at any moment.
    """

    def __init__(self) -> None:
        self._held: dict[int, tuple[weakref.ref[Any], Threads, int | None]] = {}
        # For each lasting pool that we have shrunk, how many more threads stock would have started.
        self.saved: dict[str, int] = {}
        self.inter_op = 0
        self._limits: Limits | None = None
        self._fresh_until = 0.0
        self._threads_without_iterators = 0
        self._is_job = self._is_active = self._was_forked = False

    def limits(self, *, fresh: bool = False) -> Limits:
        now, limits = time.monotonic(), self._limits
        if fresh or limits is None or now > self._fresh_until:
            limits = read_limits()
            if limits.tasks and limits.tasks.share > max(
                _DISTANT_THREADS, _DISTANT_JOBS * stock_threads(limits.visible_cpus)
            ):
                limits = limits._replace(tasks=None)
            self._limits = limits
            self._fresh_until = now + min(5.0, (time.monotonic() - now) / _READING_COST)
        return limits

    def near_limits(self) -> tuple[Limits, TaskLimit] | None:
        """Return the limits, unless the task limit is so far off that a pipeline need not be examined."""
        limits = self.limits()
        ample = _AMPLE_JOBS * stock_threads(limits.visible_cpus)
        if limits.tasks is None or limits.tasks.share - rlimits.own_threads() > ample:
            return None
        if limits.tasks.jobs > 1:  # What the others plan changes from moment to moment.
            limits = self.limits(fresh=True)
        return limits.tasks and (limits, limits.tasks)

    def room(self, tasks: TaskLimit, function: object = None) -> Room:
        """Return the room for a pool. An iterator in a traced `function` runs only while that does."""
        held = self._live(function)
        used = self._used([each.planned for each in held])
        free = tasks.unclaimed - used
        on_stock = tasks.share - used - sum(self.saved.values()) - sum(each.saved for each in held)
        if tasks.active_jobs > 1:
            # A job that started alone may be past its share, and must still run. More jobs may follow.
            within_share = max(tasks.share - used, free // (2 * tasks.jobs))
            free = min(within_share, max(on_stock, free // 3))
        return Room(free, min(tasks.comfortable, free // 4), on_stock, len(held))

    def certain_room(self, tasks: TaskLimit) -> int:
        return tasks.ceiling - self._used([each.certain for each in self._live(None)])

    def reserve(self, owner: object, threads: Threads, function: object = None) -> None:
        """Count `threads` as used for as long as `owner` lives."""
        key = id(owner)
        watcher = weakref.ref(owner, lambda _, release=self._release: release(key))  # type: ignore[misc]
        self._held[key] = (watcher, threads, None if function is None else id(function))
        self.announce()

    def release(self, owner: object) -> None:
        self._release(id(owner))

    def join(self, patches: Patches) -> None:
        """Count as a job from now on, because a framework is being imported."""
        if not self._is_job:
            self._is_job = True
            self._announce_idle()
            patches.on_undo(self._leave)

    def activate(self, starting: int = 0) -> None:
        """Tell the other jobs that the framework starts, and with how many threads.

        Call it before reading the limits too: then, of any two jobs, at least one sees the other.
        """
        self._is_active = True
        self.announce(starting)
        jobs = 0
        while self._was_forked:  # The parent may still be forking the others.
            tasks = self.limits(fresh=True).tasks if self.near_limits() else None
            self._was_forked = bool(tasks and tasks.jobs > jobs)
            if tasks and self._was_forked:
                jobs = tasks.jobs
                time.sleep(_SECONDS_BETWEEN_FORKS)

    def announce(self, starting: int = 0) -> None:
        if self._is_job and self._is_active:
            planned = self._used([each.planned for _, each, _ in self._held.copy().values()])
            siblings.announce(planned + starting)

    def announce_while(self, patches: Patches) -> None:
        """Count as a job until `patches` is undone."""
        if not self._is_job:
            self._announce_idle()
            patches.on_undo(lambda: None if self._is_job else siblings.withdraw())

    def forget_parent(self) -> None:
        # Once TensorFlow or JAX has started, it cannot run in a forked child, which is then only a helper.
        can_start = not self._is_active and ("tensorflow" in sys.modules or "jax" in sys.modules)
        self._held.clear()
        self._limits, self._is_active, self._was_forked = None, False, self._is_job and can_start
        if self._was_forked:
            self._announce_idle()

    def _announce_idle(self) -> None:
        siblings.announce(0)
        self._limits = None

    def _leave(self) -> None:
        self._is_job, self._limits = False, None
        siblings.withdraw()

    def _release(self, key: int, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit, an iterator can outlive the modules that announcing needs.
        if self._held.pop(key, None) and not is_finalizing():
            self.announce()

    def _live(self, function: object) -> list[Threads]:
        return [each for _, each, scope in self._held.copy().values() if scope in (None, id(function))]

    def _used(self, held: list[int]) -> int:
        running = rlimits.own_threads()
        if not held:
            self._threads_without_iterators = running
        return max(running, self._threads_without_iterators + sum(held))


RESERVATIONS = Reservations()
forks.in_forked_child(RESERVATIONS.forget_parent)


def limits_in_force() -> Limits:
    limits = RESERVATIONS.limits()
    if limits.tasks is None and limits.cpus >= limits.visible_cpus:
        raise NotNeeded("no CPU or task limit is within reach")
    return limits


def require_task_limit() -> TaskLimit:
    tasks = limits_in_force().tasks
    if tasks is None:
        raise NotNeeded("no task limit is within reach")
    return tasks


def join_jobs(_: object, patches: Patches) -> None:
    FIX.report.decided(f"counted as a job under the {require_task_limit().source}", subject="job")
    RESERVATIONS.join(patches)


def report_resize(pool: str, stock: int, size: int, limits: Limits, *, follows_cpus: bool = False) -> None:
    by_cpus = limits.tasks is None or (follows_cpus and size >= limits.cpus)
    limit = (
        limits.tasks.source if limits.tasks and not by_cpus else f"{limits.cpus} CPUs of {limits.cpus_source}"
    )
    FIX.report.decided(f"{pool}: {size} threads instead of {stock}, under the {limit}", subject=pool)


def xla_compiler_size() -> int | None:
    """XLA's first compilation starts a pool that follows only the affinity. Return the CPUs to show it."""
    near = RESERVATIONS.near_limits()
    if near is None:
        return None
    stock, spare = min(near[0].visible_cpus, XLA_COMPILER_MOST), RESERVATIONS.room(near[1]).spare
    if stock <= spare:
        return None
    report_resize("XLA's compiler", stock, max(1, spare // 2), near[0])
    return max(1, spare // 2)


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
