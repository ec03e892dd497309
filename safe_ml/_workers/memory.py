"""Shared memory that holds no descriptor open and takes no room in ``/dev/shm``."""

from __future__ import annotations

import atexit
import ctypes
import mmap
import os
import weakref
from ctypes import c_int, c_long, c_size_t, c_void_p, py_object
from functools import partial

from safe_ml._core import forks, libc
from safe_ml._core.weak import drop_dead

# Python's own mmap keeps a descriptor open for each mapping.
_mmap = libc.function("mmap", c_void_p, c_void_p, c_size_t, c_int, c_int, c_int, c_long)
# It ignores the third argument, which lets it serve as a weak reference's callback.
_munmap = libc.function("munmap", c_int, c_void_p, c_size_t, py_object)
_memfd_create = libc.function("memfd_create")
calloc = libc.function("calloc", c_void_p, c_size_t, c_size_t)
free = libc.function("free", None, c_void_p)

# From linux/mman.h and linux/memfd.h.
_MAP_FAILED = ctypes.c_void_p(-1).value
_MFD_CLOEXEC = 1
_MADV_DOFORK = 11
_MADV_HUGEPAGE = 14
# Two huge pages, so that at least one lies wholly inside.
_WORTH_HUGE_PAGES = 4 << 20
# Just under the most to which glibc raises its threshold for mmap by itself.
_LARGEST_RECYCLED = 31 << 20

# Each unmaps its block as that is dropped. The callbacks are C's, so no signal's handler can run in one.
_unmappers: dict[int, weakref.ref[Block]] = {}
# In a forked child something else may be at a block's address, and at exit arrays may still point there.
forks.in_forked_child(_unmappers.clear)
atexit.register(_unmappers.clear)


def _failure(action: str) -> OSError:
    number = ctypes.get_errno()
    return OSError(number, f"could not {action} shared memory: {os.strerror(number)}")


def create(size: int) -> int:
    """Return the descriptor of a file with no name, which goes with its last mapping."""
    if _memfd_create is None:
        raise OSError("this C library has no memfd_create")
    descriptor: int = _memfd_create(b"safe_ml", _MFD_CLOEXEC)
    if descriptor < 0:
        raise _failure("create")
    try:
        os.ftruncate(descriptor, size)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


class Block:
    """A mapping of a whole file, which lasts as long as this object and not as its descriptor."""

    def __init__(self, descriptor: int) -> None:
        self.size = os.fstat(descriptor).st_size
        access = mmap.PROT_READ | mmap.PROT_WRITE
        self.address: int = _mmap(None, self.size, access, mmap.MAP_SHARED, descriptor, 0)
        if self.address == _MAP_FAILED:
            raise _failure("map")
        # A forked child would keep the memory alive long after its owners have let it go.
        self.pass_to_children(False)
        self.inherited = False
        drop_dead(_unmappers)
        unmapper = weakref.ref(self, partial(_munmap, self.address, self.size))
        _unmappers[id(unmapper)] = unmapper

    def pass_to_children(self, passes: bool) -> None:
        """Whether forked children get the mapping. Once one has, set `inherited`: it must not be refilled."""
        libc.madvise(self.address, self.size, _MADV_DOFORK if passes else libc.MADV_DONTFORK)


def recycle_up_to(size: int) -> None:
    """Have malloc keep this much for reuse, instead of faulting in new pages for each result's ingredients.

    glibc starts to do so once it has seen that much freed in one piece, unless the user has tuned it.
    """
    free(calloc(1, min(size, _LARGEST_RECYCLED)))


def copy_to_new(target: int, source: int, size: int) -> None:
    """Copy into memory just allocated, whose page faults would cost more than the copy does."""
    if size >= _WORTH_HUGE_PAGES:
        skipped = -target % mmap.PAGESIZE
        libc.madvise(target + skipped, size - skipped, _MADV_HUGEPAGE)
    ctypes.memmove(target, source, size)


def address_of(buffer: bytearray | memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer)) if buffer else 0


class Received:
    """A result as it arrives: its pickled structure, and the memory that holds its arrays.

    A shared block is filled again only after this object has been collected.
    """

    def __init__(self, structure: bytes, contents: Block | bytearray) -> None:
        self.structure = structure
        self._contents = contents
        self.block = contents if isinstance(contents, Block) else None
        self.address = contents.address if isinstance(contents, Block) else address_of(contents)
