"""The resource limits that bound threads: the user's task count, and the address space."""

from __future__ import annotations

import os
import re
import sys

from safe_ml._limits.files import number, read

_CAP_SYS_ADMIN_OR_RESOURCE = 1 << 21 | 1 << 24
_ALL_USER_IDS = "4294967295"
# glibc's choices on 64-bit machines.
_STACK_WHEN_UNLIMITED = 2 << 20
_ARENA = 64 << 20
_ARENAS_PER_CPU = 8


def soft_limit(name: str) -> int | None:
    if sys.platform != "linux":
        return None
    import resource

    soft = resource.getrlimit(getattr(resource, name))[0]
    return soft if soft >= 0 else None


def own_threads() -> int:
    try:
        return _threads_in(os.stat("/proc/self/task"))
    except OSError:
        return 1


def _threads_in(task_folder: os.stat_result) -> int:
    # One link per thread, besides "." and "..": far cheaper than reading a status file.
    return max(1, task_folder.st_nlink - 2)


def user_threads() -> int:
    """Count the threads of all of this user's processes, as RLIMIT_NPROC does."""
    try:
        processes = [name for name in os.listdir("/proc") if name.isdigit()]
    except OSError:
        processes = []
    user, total = os.getuid(), 0
    for process in processes:
        try:
            folder = os.stat(f"/proc/{process}/task")
        except OSError:  # It has just ended.
            continue
        if folder.st_uid == user:
            total += _threads_in(folder)
    return max(total, own_threads())


def task_limit() -> int | None:
    """Return RLIMIT_NPROC, unless the kernel exempts this process from it."""
    limit = soft_limit("RLIMIT_NPROC")
    if limit is None or is_exempt(os.getuid(), read("/proc/self/uid_map"), read("/proc/self/status")):
        return None
    return limit


def is_exempt(user: int, uid_map: str, status: str) -> bool:
    """The host's root is exempt. The root of a rootless container is not."""
    ranges = [line.split() for line in uid_map.splitlines()] or [["0", "0", _ALL_USER_IDS]]
    if any(each[:2] == [str(user), "0"] for each in ranges):
        return True
    capabilities = re.search(r"^CapEff:\s*([0-9a-f]+)", status, re.MULTILINE)
    on_host = ranges == [["0", "0", _ALL_USER_IDS]]
    return bool(on_host and capabilities and int(capabilities.group(1), 16) & _CAP_SYS_ADMIN_OR_RESOURCE)


def threads_in_address_space(limit: int, visible_cpus: int) -> tuple[int, int]:
    """Return how many more stacks fit under RLIMIT_AS, and how many threads fit in comfort.

    A busy thread also reserves a malloc arena, and half of what is free is left for data.
    """
    pages = number(read("/proc/self/statm").partition(" ")[0]) or 0
    free = max(0, limit - pages * os.sysconf("SC_PAGE_SIZE"))
    stack = soft_limit("RLIMIT_STACK") or _STACK_WHEN_UNLIMITED
    arenas = number(os.environ.get("MALLOC_ARENA_MAX", "")) or _ARENAS_PER_CPU * visible_cpus
    return free // stack, max(free // 2 // (stack + _ARENA), (free // 2 - arenas * _ARENA) // stack)
