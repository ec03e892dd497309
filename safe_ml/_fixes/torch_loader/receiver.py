"""The parent's side. The result queue is stock's own: a batch is rebuilt as the queue unpickles it.

Who sends what to whom::

    worker (sender)                                       parent (receiver)
    ---------------                                       -----------------
    writes storages and the pickle in blocks --Envelope--> maps each new block, once
                                                           copies the small storages out
                                                           puts a tensor over each large one
    fills a block again <-------- its state byte --------- lets go when that tensor has died
"""

from __future__ import annotations

import collections
import itertools
import os
import pickle
import weakref
from typing import Any

from safe_ml._fixes.torch_loader import pickling, storages
from safe_ml._fixes.torch_loader.blocks import Lease, SharedBlock
from safe_ml._workers.memory import address_of

# Beyond the prefetched ones: the batch in use, and the one before it, which its variable still holds.
_BATCHES_IN_USE = 2
# In the whole process, however many epochs have left some behind. Linux usually allows 65,530 mappings.
_MOST_UNCOPIED = 1024

_numbers = itertools.count()
_inboxes: weakref.WeakValueDictionary[int, Inbox] = weakref.WeakValueDictionary()
_uncopied: weakref.WeakSet[Lease] = weakref.WeakSet()


class Envelope:
    """Unpickles as what the worker's loop put in its queue. Takes the inbox's number and `Inbox.open`'s."""

    def __init__(self, *arguments: object) -> None:
        self._arguments = arguments

    def __reduce__(self) -> Any:
        return _open, self._arguments


def _open(inbox: int, *arguments: Any) -> Any:
    return _inboxes[inbox].open(*arguments)


class Inbox:
    """Keeps the blocks of one iterator's workers mapped."""

    def __init__(self, prefetch_factor: int) -> None:
        self.number = next(_numbers)
        self._owner = os.getpid()
        self._most_batches = prefetch_factor + _BATCHES_IN_USE
        self._blocks: dict[tuple[int, int], SharedBlock] = {}
        self._uncopied: dict[int, weakref.WeakSet[Lease]] = collections.defaultdict(weakref.WeakSet)
        _inboxes[self.number] = self

    def open(
        self,
        worker: int,
        blocks: list[tuple[int, Any]],
        evicted: list[int],
        inline: bytearray | None,
        sizes: tuple[int, int, int],
    ) -> Any:
        """Rebuild a batch.

        Its small storages, its table of contents and its pickle lie one after another, with these
        `sizes`, in `inline` or else in the last block. Each other block holds one large storage.
        """
        for number in evicted:
            self._blocks.pop((worker, number), None)
        leases = [self._lease(worker, number, handle) for number, handle in blocks]
        common = leases[-1].block.address if inline is None else address_of(inline)
        pooled_size, contents_size, structure_size = sizes
        places, layouts = pickle.loads(_bytes_at(common + pooled_size, contents_size))
        structure = _bytes_at(common + pooled_size + contents_size, structure_size)

        uncopied = self._uncopied[worker]
        most_uncopied = self._most_batches * (len(leases) - (inline is None))
        rebuilt = []
        for place in places:
            if not isinstance(place, tuple):  # Shared in stock's way.
                rebuilt.append(place)
                continue
            block, offset, size = place
            if block is None:
                rebuilt.append(storages.copy_of(common + offset, size))
                continue
            lease = leases[block]
            if len(uncopied) < most_uncopied and len(_uncopied) < _MOST_UNCOPIED:
                uncopied.add(lease)
                _uncopied.add(lease)
                rebuilt.append(storages.storage_at(lease.block.address, size, lease))
            else:  # The program is keeping its batches.
                rebuilt.append(storages.copy_of(lease.block.address, size))
        return pickling.unpickle(structure, rebuilt, layouts)

    def _lease(self, worker: int, number: int, handle: Any) -> Lease:
        if handle is not None:
            descriptor = handle.detach()
            try:
                self._blocks[worker, number] = SharedBlock(descriptor)
            finally:
                os.close(descriptor)
        # A forked child may read from its parent's iterator, but its parent may not know the block.
        return Lease(self._blocks[worker, number], reusable=os.getpid() == self._owner)

    def close(self) -> None:
        """Unmap every block that no batch is using."""
        self._blocks.clear()
        storages.release_moved()


def _bytes_at(address: int, size: int) -> bytes:
    """Like ``ctypes.string_at``, which stops at 2 GiB."""
    return bytes(storages.view_of(address, size))


def forget_inherited_blocks() -> None:
    """Keep a forked worker from holding on to the memory of other loaders."""
    for inbox in list(_inboxes.values()):
        inbox.close()
