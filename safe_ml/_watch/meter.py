"""Measures a job's usage, with the limits that hold at that moment."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Collection

import psutil

from safe_ml._core import settings
from safe_ml._limits import cgroups, rlimits, shared_memory
from safe_ml._limits.files import Reading
from safe_ml._watch.usage import DESCRIPTORS, MEMORY, SHARED_MEMORY, THREADS, Usage

if TYPE_CHECKING:
    from safe_ml._watch.process import Process


class Meter:
    """`root` is a folder that stands for ``/`` when cgroups are read."""

    def __init__(self, root: str = "") -> None:
        self._root = root
        self._first_oom_counts: dict[str, int] = {}
        self._shared_memory_free = shared_memory.free_bytes() or 0
        self._is_exempt = rlimits.task_limit() is None
        self.read_cgroups()

    def read_cgroups(self) -> None:
        """The watcher's own, which it has from the job."""
        machine = Reading(psutil.virtual_memory().total, "this machine's memory")
        self._memory_limit = min([machine, *cgroups.memory_limits(self._root)])
        self._task_limits = [
            (most, f"cgroup pids.max in {folder}")
            for most, _, folder in cgroups.task_limits(self._root)
            if most
        ]

    def count_oom_kills_of(self, pid: int) -> None:
        file = cgroups.oom_file(self._root, pid)
        if file:
            self._first_oom_counts.setdefault(file, cgroups.oom_kills(file) or 0)

    def oom_kills(self) -> int | None:
        """How many processes the kernel has killed for memory in the job's cgroups since it began."""
        counts = [max(0, (cgroups.oom_kills(file) or 0) - n) for file, n in self._first_oom_counts.items()]
        return sum(counts) if counts else None

    def measure(self, processes: Collection[Process]) -> dict[str, Usage]:
        size, source = self._memory_limit
        descriptors = (
            Usage(each.descriptors, each.descriptor_limit or None, "RLIMIT_NOFILE") for each in processes
        )
        taken = max(0, self._shared_memory_free - (shared_memory.free_bytes() or 0))
        # Shared memory reaches the shares only now and then, but the job has at least what one process has.
        memory = max(sum(each.memory for each in processes), *(each.resident for each in processes))
        return {
            THREADS: self._threads(processes),
            DESCRIPTORS: max(descriptors, key=lambda usage: usage.weight),
            MEMORY: Usage(memory >> 20, size >> 20, source),
            SHARED_MEMORY: Usage(taken >> 20, self._shared_memory_free >> 20, "free when the job began"),
        }

    def _threads(self, processes: Collection[Process]) -> Usage:
        total, largest = (
            sum(each.threads for each in processes),
            max(processes, key=lambda each: each.threads),
        )
        usages = [Usage(total, *limit) for limit in self._task_limits]
        with contextlib.suppress(psutil.Error):
            tasks = largest.handle.rlimit(psutil.RLIMIT_NPROC)[0]
            if tasks > 0 and not self._is_exempt:
                usages.append(Usage(total, tasks, "RLIMIT_NPROC"))
        stated = settings.whole_number("SAFE_ML_MAX_THREADS")
        if stated:
            usages.append(Usage(largest.threads, stated, "SAFE_ML_MAX_THREADS, for one process"))
        return max(usages, key=lambda usage: usage.fraction, default=Usage(total, None, ""))
