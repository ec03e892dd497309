"""The lines that end a report: what the fixes did, and the peaks against their limits."""

from __future__ import annotations

import re
import sys
from typing import TYPE_CHECKING, Iterator, Mapping, NamedTuple

from safe_ml._core.registry import APPLIED, FAILED, REGISTRY
from safe_ml._limits import cgroups, rlimits
from safe_ml._limits.budget import read_limits
from safe_ml._limits.files import Reading, read

if TYPE_CHECKING:
    from safe_ml._run_report.peaks import Sampler

# Samples miss brief peaks, so the advice comes well before the limit.
_CLOSE = 0.8
_MOST_POOLS_NAMED = 6


class Usage(NamedTuple):
    what: str
    peak: int
    limit: Reading | None
    remedy: str
    parts: str = ""

    @property
    def came_close(self) -> bool:
        return self.limit is not None and self.peak >= _CLOSE * self.limit.value

    def __str__(self) -> str:
        against = f"of {self.limit.value} ({self.limit.source})" if self.limit else "with no limit"
        line = f"peak {self.what}: {self.peak} {against}" + (f": {self.parts}" if self.parts else "")
        return f"{line}. That is close: {self.remedy}." if self.came_close else line


def describe_fixes(inherited: Mapping[str, str]) -> Iterator[str]:
    """`inherited` holds the details at the fork, which are the parent's to report."""
    idle, acted = [], False
    for name in REGISTRY.enabled():
        state, detail = REGISTRY.status(name)
        if state == FAILED or (state == APPLIED and detail not in ("", inherited.get(name))):
            acted = True
            yield f"{name} {'failed' if state == FAILED else 'acted'}: {detail}"
        elif state == APPLIED:
            idle.append(name)
    if idle:
        yield f"applied, with nothing to report: {', '.join(idle)}"
    elif not acted:
        yield "no fix was applied"


def usages(peaks: Sampler) -> list[Usage]:
    if sys.platform != "linux":
        return []
    tasks, descriptors = read_limits().tasks, rlimits.soft_limit("RLIMIT_NOFILE")
    pools = peaks.threads_by_pool().most_common()
    named = [f"{count} {pool}" for pool, count in pools[:_MOST_POOLS_NAMED]]
    others = sum(count for _, count in pools[_MOST_POOLS_NAMED:])
    return [
        Usage(
            "threads",
            peaks.threads,
            Reading(tasks.ceiling, tasks.source) if tasks else None,
            tasks.remedy if tasks else "",
            ", ".join([*named, f"{others} others"] if others else named),
        ),
        Usage(
            "descriptors",
            peaks.descriptors,
            Reading(descriptors, "RLIMIT_NOFILE") if descriptors else None,
            "raise the limit with ulimit -n",
        ),
        Usage(
            "memory in MiB",
            _mebibytes("/proc/self/status", "VmHWM"),
            _memory_limit(),
            "ask for more memory, or shrink shuffle buffers, caches, prefetching or batches",
        ),
    ]


def _memory_limit() -> Reading | None:
    limits = [Reading(size >> 20, source) for size, source in cgroups.memory_limits()]
    limits.append(Reading(_mebibytes("/proc/meminfo", "MemTotal"), "this machine's memory"))
    return min((limit for limit in limits if limit.value), default=None)


def _mebibytes(path: str, field: str) -> int:
    found = re.search(rf"^{field}:\s*(\d+) kB", read(path), re.MULTILINE)
    return int(found.group(1)) >> 10 if found else 0
