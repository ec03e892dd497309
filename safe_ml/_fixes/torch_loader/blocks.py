"""The memory in which a worker collates. A large block is used again once no process holds it.

Each use opens the block anew and takes a shared ``flock``. The kernel keeps that lock while any process has
the descriptor or a mapping of it, or while it waits in a socket. So nothing is counted or finalized.
"""

from __future__ import annotations

import ctypes
import fcntl
import functools
import os
import threading
import time
from typing import Any, NamedTuple

import torch

from safe_ml._core import libc
from safe_ml._core.interrupts import ignoring
from safe_ml._core.patches import Args, Kwargs, Original, argument
from safe_ml._fixes.torch_loader import descriptors, storages
from safe_ml._fixes.torch_loader.storages import Storage
from safe_ml._workers import memory

_MADV_POPULATE_READ = 22
# A new file of this size costs about as much as finding a free one does.
_SMALLEST_REUSED = 32 * 1024
# Each holds a descriptor. This is four large tensors in each of the four batches that a worker has out.
_MOST_BLOCKS = 16
# As long as an idle worker waits for an index at a time.
_UNUSED_SECONDS = 5.0


class _Block(NamedTuple):
    descriptor: int
    size: int
    last_used: float


class Blocks:
    def __init__(self) -> None:
        self._blocks: list[_Block] = []  # The least recently used is first.
        self._owner = (os.getpid(), threading.get_ident())
        self._needs_zeros = True
        self.unsent: set[int] = set()
        """The address of each storage that was made here and has not been sent."""

    def new_shared(self, stock: Original, args: Args, kwargs: Kwargs) -> Any:
        """Wraps ``Storage._new_shared``."""
        size, device = argument(args, kwargs, 1, "size"), torch.device(kwargs.get("device", "cpu"))
        if storages.uses_descriptors(device, size):
            if descriptors.are_short_in_worker():
                return Storage(size).fill_(0)
            with ignoring(OSError):  # The system refuses such files.
                storage = self._new(size)
                self.unsent.add(storage._cdata)
                return storage
        return stock(*args, **kwargs)

    def collate_tensors(self, stock: Original, args: Args, kwargs: Kwargs) -> Any:
        """PyTorch's own collation writes every byte. Another may count on new memory being zero."""
        self._needs_zeros = not self._is_owner()
        try:
            return stock(*args, **kwargs)
        finally:
            self._needs_zeros = True

    def release_unused(self) -> None:
        while self._blocks and self._blocks[0].last_used < time.monotonic() - _UNUSED_SECONDS:
            self._release(self._blocks[0])

    def _is_owner(self) -> bool:
        return self._owner == (os.getpid(), threading.get_ident())

    def _new(self, size: int) -> Any:
        if size < _SMALLEST_REUSED or not self._is_owner() or not _storages_hold_locks():
            return storages.map_and_close(memory.create(size), size)
        near = [block for block in self._blocks if size // 2 < block.size < size * 2]
        free = next(filter(_is_free, sorted(near, key=lambda block: abs(block.size - size))), None)
        if free:
            os.ftruncate(free.descriptor, size)
            self._blocks.remove(free)
        else:
            # Without this, blocks of every size would add up to more than stock's peak.
            for block in list(filter(_is_free, self._blocks)):
                self._release(block)
            if len(self._blocks) >= _MOST_BLOCKS:
                self._release(self._blocks[0])
        block = _Block(free.descriptor if free else memory.create(size), size, time.monotonic())
        self._blocks.append(block)
        storage = storages.map_and_close(_open_locked(block.descriptor), size)
        # A fault for each page would cost twice what collating does. Linux before 5.14 refuses.
        libc.madvise(storage.data_ptr(), size, _MADV_POPULATE_READ)
        if free and self._needs_zeros:
            ctypes.memset(storage.data_ptr(), 0, size)
        return storage

    def _release(self, block: _Block) -> None:
        """Whoever still holds its memory keeps that."""
        self._blocks.remove(block)
        os.close(block.descriptor)


def _open_locked(descriptor: int) -> int:
    opened = os.open(f"/proc/self/fd/{descriptor}", os.O_RDWR)
    fcntl.flock(opened, fcntl.LOCK_SH)
    return opened


def _is_free(block: _Block) -> bool:
    with ignoring(BlockingIOError):
        fcntl.flock(block.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(block.descriptor, fcntl.LOCK_UN)
        return True
    return False


@functools.lru_cache(maxsize=None)
def _storages_hold_locks() -> bool:
    """Whether a storage holds its block's lock. A sandbox's imitation of the kernel may differ."""
    with ignoring(OSError), open(memory.create(1), "rb", 0) as file:
        storage = storages.map_and_close(_open_locked(file.fileno()), 1)
        return bool(storage.is_shared()) and not _is_free(_Block(file.fileno(), 1, 0))
    return False
