"""The resource limits that bound threads: the user's task count, the address space and the data segment."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from typing import Iterator

from safe_ml._limits.files import number, read

_CAP_SYS_ADMIN_OR_RESOURCE = 1 << 21 | 1 << 24
# The kernel's fixed inode numbers for the host's own namespaces, from linux/proc_ns.h.
_HOST_NAMESPACES = {"user": 0xEFFFFFFD, "pid": 0xEFFFFFFC}
# How a user who has no name in this user namespace appears.
_UNMAPPED_USER = 65534
# glibc's choices on 64-bit machines.
_STACK_WHEN_UNLIMITED = 2 << 20
_ARENA = 64 << 20
_ARENAS_PER_CPU = 8
# The writable start of a new arena is 132 KiB. The rest is for thread-local data.
_HEAP_PER_THREAD = 256 << 10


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


def own_thread_ids() -> set[int]:
    try:
        return set(map(int, os.listdir("/proc/self/task")))
    except OSError:  # No descriptor is left, or this is not Linux.
        return set()


def _threads_in(task_folder: os.stat_result) -> int:
    # One link per thread, besides "." and "..": far cheaper than reading a status file.
    return max(1, task_folder.st_nlink - 2)


def other_processes() -> Iterator[tuple[int, int]]:
    """Yield the id and the thread count of each of this user's other processes."""
    # Not getpid(), since /proc may belong to an outer PID namespace.
    own = os.path.basename(os.path.realpath("/proc/self"))
    try:
        processes = [name for name in os.listdir("/proc") if name.isdigit() and name != own]
    except OSError:
        return
    user = os.getuid()
    for process in processes:
        try:
            folder = os.stat(f"/proc/{process}/task")
        except OSError:  # It has just ended.
            continue
        if folder.st_uid == user:
            yield int(process), _threads_in(folder)


def task_limit() -> int | None:
    """Return RLIMIT_NPROC, unless the kernel exempts this process from it."""
    limit = soft_limit("RLIMIT_NPROC")
    return None if limit is None or _is_exempt() else limit


def _is_exempt() -> bool:
    """The host's root is exempt, under any name. The root of a rootless container is not."""
    # /proc belongs to the host's root. uid_map would name only the user in the parent namespace.
    with contextlib.suppress(OSError):
        if os.stat("/proc").st_uid == os.getuid() != _UNMAPPED_USER:
            return True
    capabilities = re.search(r"^CapEff:\s*([0-9a-f]+)", read("/proc/self/status"), re.MULTILINE)
    privileged = capabilities and int(capabilities.group(1), 16) & _CAP_SYS_ADMIN_OR_RESOURCE
    return bool(privileged) and in_host_namespace("user")


def in_host_namespace(kind: str) -> bool:
    try:
        return os.stat(f"/proc/self/ns/{kind}").st_ino == _HOST_NAMESPACES[kind]
    except OSError:  # The kernel was built without such namespaces.
        return True


def _stack_size() -> int:
    return soft_limit("RLIMIT_STACK") or _STACK_WHEN_UNLIMITED


def threads_in_data_segment(limit: int) -> tuple[int, int]:
    """Return how many more threads fit under RLIMIT_DATA, and how many leave half of the room for data."""
    used = re.search(r"^VmData:\s*(\d+) kB", read("/proc/self/status"), re.MULTILINE)
    free = max(0, limit - (int(used.group(1)) << 10 if used else 0))
    threads = free // (_stack_size() + _HEAP_PER_THREAD)
    return threads, threads // 2


def threads_in_address_space(limit: int, visible_cpus: int) -> tuple[int, int]:
    """Return how many more stacks fit under RLIMIT_AS, and how many threads fit in comfort.

    A busy thread also reserves a malloc arena, and half of what is free is left for data.
    """
    pages = number(read("/proc/self/statm").partition(" ")[0]) or 0
    free = max(0, limit - pages * os.sysconf("SC_PAGE_SIZE"))
    stack = _stack_size()
    arenas = number(os.environ.get("MALLOC_ARENA_MAX", "")) or _ARENAS_PER_CPU * visible_cpus
    return free // stack, max(free // 2 // (stack + _ARENA), (free // 2 - arenas * _ARENA) // stack)
