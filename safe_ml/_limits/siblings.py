"""How the jobs of one user find each other.

A job maps one inaccessible page, whose name gives the threads that the job plans to run, and the
others read that name in ``/proc/PID/maps``. So there is no file and no open descriptor, the kernel
removes the page with the process, a child does not inherit it, and no other user can forge it.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from typing import Any, Iterable, Iterator, NamedTuple

from safe_ml._limits import rlimits
from safe_ml._limits.files import read

# Below any executable, so that the page comes first in the list, and the rest need not be read.
_ADDRESS = 1 << 20
_NAME = re.compile(rb"/memfd:safe_ml job (\d{1,9}) ")
# From linux/mman.h and linux/memfd.h.
_PROT_NONE, _MAP_PRIVATE, _MAP_FIXED, _MADV_DONTFORK, _MFD_CLOEXEC = 0, 2, 0x10, 10, 1

_mapped_in: int | None = None


class Sibling(NamedTuple):
    pid: int
    threads: int
    planned: int
    """0 for a job that has imported a framework, but not started it."""


def announce(planned: int) -> None:
    """Show this process to its siblings. Where the system does not allow that, it stays unseen."""
    global _mapped_in
    libc = _libc()
    descriptor = libc.memfd_create(b"safe_ml job %d" % planned, _MFD_CLOEXEC) if libc else -1
    if descriptor < 0:
        return
    flags = _MAP_PRIVATE | (_MAP_FIXED if is_announced() else 0)
    address = libc.mmap(_ADDRESS, 1, _PROT_NONE, flags, descriptor, 0)
    libc.close(descriptor)
    if address == _ADDRESS:
        libc.madvise(address, 1, _MADV_DONTFORK)
        _mapped_in = os.getpid()
    elif address != -1:
        libc.munmap(address, 1)


def is_announced() -> bool:
    return _mapped_in == os.getpid()


def withdraw() -> None:
    global _mapped_in
    if is_announced():
        _mapped_in = None
        _libc().munmap(_ADDRESS, 1)


def others(processes: Iterable[tuple[int, int]] | None = None) -> Iterator[Sibling]:
    """Yield this user's other jobs. `processes` saves a caller that has listed them a second walk.

    A parent or child that has not started its framework is a launcher or a helper, and not a job.
    """
    for pid, threads in rlimits.other_processes() if processes is None else processes:
        name = _NAME.search(_first_mappings(pid))
        if name and (int(name.group(1)) or not _is_parent_or_child(pid)):
            yield Sibling(pid, threads, int(name.group(1)))


def _first_mappings(pid: int) -> bytes:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/maps", "rb", buffering=0) as maps:
        return maps.read(256)
    return b""


def _is_parent_or_child(pid: int) -> bool:
    its_parent = read(f"/proc/{pid}/stat").rpartition(")")[2].split()[1:2]
    return pid == os.getppid() or its_parent == [str(os.getpid())]


@functools.lru_cache(maxsize=None)
def _libc() -> Any:
    """Python's own mmap keeps a descriptor open, and takes no address."""
    if sys.platform != "linux":
        return None
    try:
        from ctypes import PyDLL, c_int, c_long, c_size_t, c_ssize_t

        libc = PyDLL(None)
    except (ImportError, OSError):
        return None
    libc.mmap.argtypes = [c_ssize_t, c_size_t, c_int, c_int, c_int, c_long]
    libc.mmap.restype = c_ssize_t
    libc.munmap.argtypes = [c_ssize_t, c_size_t]
    libc.madvise.argtypes = [c_ssize_t, c_size_t, c_int]
    return libc if hasattr(libc, "memfd_create") else None
