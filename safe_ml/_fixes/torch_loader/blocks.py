"""The shared memory that one worker fills, its parent reads, and the worker fills again.

A block's last byte holds its state, so giving a block back takes no message::

    FREE --worker takes it--> BUSY --the last user lets go--> FREE
                                   --the same, after a fork--> RETIRED

The user is whichever process holds the block's one `Lease`: first the worker, then the parent.
"""

from __future__ import annotations

import ctypes
import itertools
import os
from multiprocessing import reduction
from typing import Any

from safe_ml._core import forks
from safe_ml._workers import memory

_FREE, _BUSY, _RETIRED = range(3)
_SMALLEST = 64 * 1024
# Long enough that batches of a few alternating sizes all find their blocks again.
_BATCHES_BEFORE_EVICTION = 32


class SharedBlock(memory.Block):
    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor, inheritable=True)
        self.state = ctypes.c_ubyte.from_address(self.address + self.size - 1)


class _ForkCount:
    """Counts both ends of each fork, because another thread may take a lease in between."""

    def __init__(self) -> None:
        self.begun = self.ended = 0
        forks.before_fork(self._begin)
        forks.after_fork_in_parent(self._end)
        forks.in_forked_child(self._restart)

    def _begin(self) -> None:
        self.begun += 1

    def _end(self) -> None:
        self.ended += 1

    def _restart(self) -> None:
        self.begun = self.ended = self.begun + 1


class Lease:
    """The right to use a block, which ends when this object is collected."""

    # On the class, because a lease may be collected after the module's names have been cleared at exit.
    _forks = _ForkCount()
    _free, _retired = _FREE, _RETIRED
    _held = False

    def __init__(self, block: SharedBlock, *, reusable: bool = True) -> None:
        self.block = block
        self._forks_before = self._forks.ended if reusable else None
        self._held = True

    @property
    def exclusive(self) -> bool:
        """False if a forked child may see the block too."""
        return self._forks_before == self._forks.begun

    def hand_over(self) -> None:
        """Leave the block busy, for the parent to take a lease on."""
        self._held = False

    def __del__(self) -> None:
        if self._held:
            self.block.state.value = self._free if self.exclusive else self._retired


class _PooledBlock(SharedBlock):
    def __init__(self, descriptor: int, number: int) -> None:
        super().__init__(descriptor)
        self.number = number
        self.last_used = 0
        # Lets the parent fetch the descriptor, once. Stock does that for every tensor.
        self.handle: Any = reduction.DupFd(descriptor)


class BlockPool:
    """A worker's blocks."""

    def __init__(self) -> None:
        self._blocks: list[_PooledBlock] = []
        self._evicted: list[int] = []
        self._numbers = itertools.count()
        self._batches = 0
        self._can_create = True

    def take(self, size: int) -> Lease | None:
        """Lease a block of at least `size` bytes, unless the system refuses one."""
        # Powers of two let batches of varying size share blocks. Pages never written cost nothing.
        wanted = max(_SMALLEST, 1 << (size - 1).bit_length()) + 1
        free = (block for block in self._blocks if block.size == wanted and block.state.value == _FREE)
        block = next(free, None) or self._create(wanted)
        if block is None:
            return None
        block.state.value, block.last_used = _BUSY, self._batches
        return Lease(block)

    def _create(self, size: int) -> _PooledBlock | None:
        if not self._can_create:
            return None
        try:
            descriptor = memory.create(size)
            try:
                block = _PooledBlock(descriptor, next(self._numbers))
            finally:
                os.close(descriptor)
        except (OSError, RuntimeError):  # The second if the thread that serves descriptors cannot start.
            self._can_create = False
            return None
        self._blocks.append(block)
        return block

    def hand_over(self, lease: Lease) -> tuple[int, Any]:
        """Return the block's number, and a handle on its descriptor if the parent has yet to map it."""
        block = lease.block
        assert isinstance(block, _PooledBlock)
        lease.hand_over()
        handle, block.handle = block.handle, None
        return block.number, handle

    def end_batch(self) -> list[int]:
        """Return the numbers of the blocks that will not be used again."""
        self._batches += 1
        self.evict(_BATCHES_BEFORE_EVICTION)
        evicted, self._evicted = self._evicted, []
        return evicted

    def evict(self, unused_for: int) -> None:
        """Let go of retired blocks, and of free ones that this many batches have not needed."""
        for block in self._blocks.copy():
            state = block.state.value
            if state == _FREE and self._batches - block.last_used >= unused_for:
                block.discard()
            elif state != _RETIRED:
                continue
            self._blocks.remove(block)
            self._evicted.append(block.number)
            if block.handle is not None:
                os.close(block.handle.detach())
