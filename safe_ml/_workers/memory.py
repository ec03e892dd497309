"""Shared memory that holds no descriptor open and takes no room in ``/dev/shm``."""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref
from typing import Callable

# Python's own mmap keeps a descriptor open for each mapping.
libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
libc.calloc.restype = ctypes.c_void_p
libc.calloc.argtypes = [ctypes.c_size_t, ctypes.c_size_t]
libc.free.argtypes = [ctypes.c_void_p]
libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

_MAP_FAILED = ctypes.c_void_p(-1).value
_MFD_CLOEXEC = 1
_MADV_REMOVE = 9
_MADV_DONTFORK = 10
_MADV_DOFORK = 11
_MADV_HUGEPAGE = 14
_WORTH_HUGE_PAGES = 4 << 20
_LARGEST_RECYCLED = 31 << 20


def _failure(action: str) -> OSError:
    number = ctypes.get_errno()
    return OSError(number, f"could not {action} shared memory: {os.strerror(number)}")


def create(size: int) -> int:
    """Return the descriptor of a file with no name, which goes with its last mapping."""
    if not hasattr(libc, "memfd_create"):
        raise OSError("this C library has no memfd_create")
    descriptor: int = libc.memfd_create(b"safe_ml", _MFD_CLOEXEC)
    if descriptor < 0:
        raise _failure("create")
    try:
        os.ftruncate(descriptor, size)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


class Block:
    """A mapping of a whole file, which lasts as long as this object and not as its descriptor.

    A forked child gets the mapping only if it is `inheritable`, and then holds it as its parent does.
    """

    def __init__(self, descriptor: int, *, inheritable: bool = False) -> None:
        self.size = os.fstat(descriptor).st_size
        access = mmap.PROT_READ | mmap.PROT_WRITE
        self.address: int = libc.mmap(None, self.size, access, mmap.MAP_SHARED, descriptor, 0)
        if self.address == _MAP_FAILED:
            raise _failure("map")
        if not inheritable:
            # A forked child would keep the memory alive long after its owners have let it go.
            libc.madvise(self.address, self.size, _MADV_DONTFORK)
        self.inherited = False
        owner = None if inheritable else os.getpid()
        # Not at exit, when arrays may still point here.
        weakref.finalize(self, _unmap, owner, self.address, self.size).atexit = False

    def discard(self) -> None:
        """Give the memory back now, whoever else has it mapped. It reads as zeros afterwards."""
        libc.madvise(self.address, self.size, _MADV_REMOVE)

    def keep_across_fork(self) -> None:
        """Let forked children read this block. It must then never be filled again."""
        self.inherited = True
        libc.madvise(self.address, self.size, _MADV_DOFORK)


def recycle_up_to(size: int) -> None:
    """Have malloc keep this much for reuse, instead of faulting in new pages for each result's ingredients.

    glibc starts to do so once it has seen that much freed in one piece, unless the user has tuned it.
    """
    libc.free(libc.calloc(1, min(size, _LARGEST_RECYCLED)))


def copy_to_new(target: int, source: int, size: int) -> None:
    """Copy into memory just allocated, whose page faults would cost more than the copy does."""
    if size >= _WORTH_HUGE_PAGES:
        skipped = -target % mmap.PAGESIZE
        libc.madvise(target + skipped, size - skipped, _MADV_HUGEPAGE)
    ctypes.memmove(target, source, size)


def _unmap(owner: int | None, address: int, size: int) -> None:
    if owner in (None, os.getpid()):  # In a child, something else may be at that address.
        libc.munmap(address, size)


def address_of(buffer: bytearray | memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer)) if buffer else 0


class Parcel:
    """A result as it arrives: its pickled structure, and the memory that holds its bulk.

    A shared block is filled again only after its parcel has been collected.
    """

    def __init__(
        self, structure: bytes, bulk: Block | bytearray, on_release: Callable[[], object] | None = None
    ) -> None:
        self.structure = structure
        self._bulk = bulk
        self.block = bulk if isinstance(bulk, Block) else None
        self.address = bulk.address if isinstance(bulk, Block) else address_of(bulk)
        if on_release:
            weakref.finalize(self, on_release).atexit = False
