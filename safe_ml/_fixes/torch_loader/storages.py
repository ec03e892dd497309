"""PyTorch storages over memory that we look after."""

from __future__ import annotations

import collections
import ctypes
import sys
from typing import Any

import torch

from safe_ml._workers import memory

# PyTorch 1.12 had not made these public yet.
Storage: Any = getattr(torch, "UntypedStorage", None) or torch._UntypedStorage
storage_of: Any = getattr(torch.Tensor, "untyped_storage", None) or torch.Tensor._storage

# More than the one that each new storage can add, so that the list shrinks.
_MOVED_CHECKED_PER_STORAGE = 4


class WeakStorage:
    """Tells whether anything, in Python or C++, still uses a storage.

    PyTorch's own ``StorageWeakRef`` prints an error if it is collected late at exit, on 1.12.
    """

    _expired, _free = staticmethod(Storage._expired), staticmethod(Storage._free_weak_ref)
    _pointer = None

    def __init__(self, storage: Any) -> None:
        self._pointer = storage._weak_ref()

    def expired(self) -> bool:
        return self._pointer is None or bool(self._expired(self._pointer))

    def __del__(self) -> None:
        pointer, self._pointer = self._pointer, None
        if pointer is not None:
            self._free(pointer)


class Buffer(ctypes.c_char * (sys.maxsize // 2)):  # type: ignore[misc]
    """What ``torch.frombuffer`` keeps alive. The nominal length saves making a type for each size.

    PyTorch drops it when the storage dies, but also when the storage moves to shared memory, as
    it does on its way into a queue. A NumPy array made earlier still points to the old place then,
    and keeps only the storage alive. A stock batch never moves, so we keep the old place as well.
    """

    owner: object
    storage: WeakStorage | None = None
    moved: collections.deque[tuple[WeakStorage, object]] = collections.deque()  # noqa: RUF012

    def __del__(self) -> None:
        if self.storage is not None and not self.storage.expired():
            self.moved.append((self.storage, self.owner))


def storage_at(address: int, size: int, owner: object) -> Any:
    """Return a storage over this memory, which keeps `owner` alive for as long as anything can read it."""
    if Buffer.moved:
        release_moved(_MOVED_CHECKED_PER_STORAGE)
    buffer = Buffer.from_address(address)
    buffer.owner = owner
    storage = storage_of(torch.frombuffer(buffer, dtype=torch.uint8, count=size))
    buffer.storage = WeakStorage(storage)
    return storage


def new_storage(size: int) -> Any:
    """Return a storage over private memory, which outlasts a move as `Buffer` describes."""
    owner = Storage(size)
    return storage_at(owner.data_ptr(), size, owner) if size else owner


def copy_of(address: int, size: int) -> Any:
    """Return a storage with a private copy of this memory."""
    copy = new_storage(size)
    if size:
        memory.copy_to_new(copy.data_ptr(), address, size)
    return copy


def view_of(address: int, size: int) -> memoryview:
    return memoryview(Buffer.from_address(address))[:size]


def release_moved(most: int = sys.maxsize) -> None:
    """Free the old memory of storages that have moved, and died since."""
    for _ in range(min(most, len(Buffer.moved))):
        try:
            storage, owner = Buffer.moved.popleft()
        except IndexError:  # Another thread was faster.
            return
        if not storage.expired():
            Buffer.moved.append((storage, owner))
