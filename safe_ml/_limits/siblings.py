"""How the jobs of one user tell each other about threads that cannot be counted in ``/proc``.

A job maps one inaccessible page, whose name gives the figures, and the others read that name in
``/proc/PID/maps``. So there is no file and no open descriptor, the kernel removes the page with the
process, a child does not inherit it, and no other user can forge it.
"""

from __future__ import annotations

import os
import re
import sys
import time
from ctypes import c_int, c_long, c_size_t, c_ssize_t
from typing import Iterable, Iterator, NamedTuple

from safe_ml._core import libc
from safe_ml._core.interrupts import ignoring

# Below any executable, so that the page comes first in the list, and the rest need not be read.
_ADDRESS = 1 << 20
_NAME = re.compile(rb"/memfd:safe_ml job (\d{1,9}) (\d{1,9}) (\d{1,12}) ")
# From linux/mman.h and linux/memfd.h.
_PROT_NONE, _MAP_PRIVATE, _MAP_FIXED, _MFD_CLOEXEC = 0, 2, 0x10, 1
# Long enough for a model to be traced between making an iterator and reading it.
_SECONDS_TO_START = 30

_mapped_in: int | None = None


class Sibling(NamedTuple):
    pid: int
    threads: int
    planned: int
    """The threads that it is about to run, or 0 if it is starting none."""
    saved: int
    """How many more it would run on stock."""


def announce(planned: int, saved: int) -> None:
    """Show this process to its siblings. Where the system does not allow that, it stays unseen."""
    global _mapped_in
    create = libc.function("memfd_create", c_int) if sys.platform == "linux" else None
    name = b"safe_ml job %d %d %d" % (planned, saved, time.monotonic())
    descriptor = create(name, _MFD_CLOEXEC) if create else -1
    if descriptor < 0:
        return
    try:
        flags = _MAP_PRIVATE | (_MAP_FIXED if is_announced() else 0)
        # Python's own mmap keeps a descriptor open, and takes no address.
        mmap = libc.function("mmap", c_ssize_t, c_ssize_t, c_size_t, c_int, c_int, c_int, c_long)
        address = mmap(_ADDRESS, 1, _PROT_NONE, flags, descriptor, 0)
    finally:
        os.close(descriptor)
    if address == _ADDRESS:
        libc.madvise(address, 1, libc.MADV_DONTFORK)
        _mapped_in = os.getpid()
    elif address != -1:
        _unmap(address)


def is_announced() -> bool:
    return _mapped_in == os.getpid()


def withdraw() -> None:
    global _mapped_in
    if is_announced():
        _mapped_in = None
        _unmap(_ADDRESS)


def among(processes: Iterable[tuple[int, int]]) -> Iterator[Sibling]:
    """Yield the jobs among processes that are given by id and thread count."""
    for pid, threads in processes:
        name = _NAME.search(_first_mappings(pid))
        if name:
            planned, saved, when = map(int, name.groups())
            yield Sibling(pid, threads, planned if time.monotonic() < when + _SECONDS_TO_START else 0, saved)


def _first_mappings(pid: int) -> bytes:
    with ignoring(OSError), open(f"/proc/{pid}/maps", "rb", buffering=0) as maps:
        return maps.read(256)
    return b""


def _unmap(address: int) -> None:
    libc.function("munmap", c_int, c_ssize_t, c_size_t)(address, 1)
