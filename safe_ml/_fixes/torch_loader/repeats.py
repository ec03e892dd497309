"""Decides about a large storage that a worker sends again and again.

A buffer that the worker refills has to be copied, or the batches already sent would change. A
constant has to be shared as on stock, or each kept batch would hold its own copy.
"""

from __future__ import annotations

import resource
import shutil
import zlib
from typing import Any

import torch
from torch.multiprocessing.reductions import SharedCache

from safe_ml._fixes.torch_loader.storages import WeakStorage, view_of

# How many bytes are spent on copies of one storage before it may count as a constant.
_MOST_COPIED = 64 << 20
# A shared storage holds a descriptor, and one more for each batch in flight.
_DESCRIPTORS_PER_SHARED = 8


class _History(WeakStorage):
    sent = False
    copied = 0
    checksum: int | None = None
    refilled = False


class Repeats:
    """Serves one worker."""

    def __init__(self) -> None:
        self._histories = SharedCache()
        self._shared: list[_History] = []

    def _history(self, storage: Any) -> _History:
        history: _History | None = self._histories.get(storage._cdata)
        if history is None:
            history = self._histories[storage._cdata] = _History(storage)
        return history

    def note(self, storage: Any) -> bool:
        """Record that a batch uses this storage, and return whether an earlier one did."""
        history = self._history(storage)
        repeated, history.sent = history.sent, True
        return repeated

    def should_share(self, storage: Any, cost: int) -> bool:
        """Whether to share this storage rather than copy `cost` bytes of it once more."""
        history = self._history(storage)
        history.copied += cost
        if history.checksum is None:
            history.checksum = _checksum(storage)
            return False
        if history.refilled or history.copied <= _MOST_COPIED or not self._has_room(storage.nbytes()):
            return False
        history.refilled = history.checksum != _checksum(storage)
        if not history.refilled:
            self._shared.append(history)
        return not history.refilled

    def _has_room(self, size: int) -> bool:
        self._shared = [history for history in self._shared if not history.expired()]
        if len(self._shared) >= resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _DESCRIPTORS_PER_SHARED:
            return False
        # The other workers may be about to share their own copies of it.
        workers = getattr(torch.utils.data.get_worker_info(), "num_workers", 1)
        try:
            return shutil.disk_usage("/dev/shm").free >= size * workers
        except OSError:
            return False


def _checksum(storage: Any) -> int:
    return zlib.crc32(view_of(storage.data_ptr(), storage.nbytes()))
