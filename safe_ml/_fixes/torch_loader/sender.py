"""The worker's side: runs PyTorch's own loop, with stand-ins for its two queues."""

from __future__ import annotations

import ctypes
import os
import pickle
import queue
import threading
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any, Callable

import torch
from torch._utils import ExceptionWrapper

from safe_ml._fixes.torch_loader import queues, receiver, socket_folders
from safe_ml._fixes.torch_loader.blocks import BlockPool, Lease
from safe_ml._fixes.torch_loader.extents import ALIGNMENT, ExtentChooser, Extents, whole
from safe_ml._fixes.torch_loader.pickling import PickledBatch, Source
from safe_ml._fixes.torch_loader.storages import Storage, WeakStorage, new_storage, storage_at
from safe_ml._workers.memory import address_of

# A smaller storage is cheap to copy, and so shares a block with the batch's other small ones.
_SMALLEST_WITH_OWN_BLOCK = 256 << 10
# Per batch. This keeps the number of blocks apart from the number of tensors.
_MOST_OWN_BLOCKS = 8
# With its envelope this fits one write of PIPE_BUF bytes, which a worker's death cannot cut in half.
_LARGEST_IN_QUEUE = 3 << 10

# Keeps the GIL, without which another queue's thread may move a storage to shared memory in mid-copy.
_memmove = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memmove", ctypes.CDLL(None))
)


def run_worker(loop: Callable[..., None], inbox: int, folder: str | None, *args: Any, **kwargs: Any) -> None:
    dataset_kind, dataset, index_queue, data_queue, *others = args
    receiver.forget_inherited_blocks()
    if folder:
        socket_folders.use(folder)
    queues.poll_without_selector(index_queue)
    outbox = _Outbox(data_queue, inbox)
    _replace_new_shared(outbox.allocate)
    loop(dataset_kind, dataset, _Tasks(index_queue, outbox), outbox, *others, **kwargs)


def _replace_new_shared(allocate: Callable[[int], Any]) -> None:
    """Collate functions call ``_new_shared`` to save stock a copy, and each call opens a file in /dev/shm."""
    stock, worker = Storage._new_shared, os.getpid()

    def new_shared(cls: type, size: int, *, device: Any = "cpu") -> Any:
        if os.getpid() != worker or torch.device(device).type != "cpu":
            return stock(size, device=device)
        return allocate(size)

    Storage._new_shared = classmethod(new_shared)


class _Tasks:
    """Stands in for the index queue. By the time that the loop asks it, the last batch has been dropped."""

    def __init__(self, index_queue: Any, outbox: _Outbox) -> None:
        self._queue = index_queue
        self._outbox = outbox

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)

    def get(self, *args: Any, **kwargs: Any) -> Any:
        self._outbox.flush()
        try:
            return self._queue.get(*args, **kwargs)
        except queue.Empty:  # Nothing for some seconds, as between the epochs of persistent workers.
            self._outbox.pool.evict(unused_for=0)
            raise


class _Part:
    """A storage on its way out. If it lies in a block already, this holds the block and not the storage."""

    def __init__(self, source: Source, extents: Extents | None, lease: Lease | None) -> None:
        self.extents = extents
        address = source.storage.data_ptr()
        in_place = lease and extents == whole(source.size) and lease.block.address == address
        self._lease = lease if in_place else None
        self.storage: Any = WeakStorage(source.storage) if in_place else source.storage
        self.in_place = bool(in_place)

    def unseen_block(self) -> Lease | None:
        """The block that it lies in, provided that nothing in the worker can reach that any more."""
        return self._lease if self._lease and self.storage.expired() and self._lease.exclusive else None

    def _address(self) -> int:
        return self._lease.block.address if self._lease else int(self.storage.data_ptr())

    def copy_to(self, address: int) -> None:
        assert self.extents is not None
        source = None
        while source != self._address():  # Again, if it has just moved.
            source = self._address()
            for start, target, length in self.extents.pieces:
                _memmove(address + target, self._address() + start, length)


class _Outbox:
    """Stands in for the result queue.

    It pickles on the loop's thread. The queue would do so later on its own, and lose a batch that fails.
    """

    def __init__(self, data_queue: Any, inbox: int) -> None:
        self.pool = BlockPool()
        self._queue = data_queue
        self._inbox = inbox
        self._thread = threading.get_ident()
        self._chooser = ExtentChooser()
        self._allocated: weakref.WeakValueDictionary[int, Lease] = weakref.WeakValueDictionary()
        self._waiting: tuple[Any, bytes, list[tuple[Any, ...]], list[_Part]] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)

    def allocate(self, size: int) -> Any:
        """Return a storage for a collate function to fill, in a block if that may save a copy."""
        worthwhile = size >= _SMALLEST_WITH_OWN_BLOCK and len(self._allocated) < _MOST_OWN_BLOCKS
        lease = self.pool.take(size) if worthwhile and threading.get_ident() == self._thread else None
        if lease is None:
            return new_storage(size)
        storage = storage_at(lease.block.address, size, lease)
        self._allocated[storage._cdata] = lease
        return storage

    def put(self, item: tuple[Any, Any], *args: Any, **kwargs: Any) -> None:
        self.flush()
        try:
            batch = PickledBatch(item)
            parts = [
                _Part(source, self._chooser.choose(source), self._allocated.get(key))
                for key, source in batch.sources.items()
            ]
        except Exception:
            self._send_error(*item)
            return
        self._waiting = item[0], batch.structure, batch.layouts(), parts
        # Whether the dataset or the collate function kept a storage shows only once the loop has dropped it.
        if not any(part.in_place for part in parts):
            self.flush()

    def flush(self) -> None:
        if self._waiting is not None:
            (index, *batch), self._waiting = self._waiting, None
            try:
                envelope = self._seal(*batch)
            except Exception:
                self._send_error(index, None)
            else:
                queues.put(self._queue, envelope)

    def _seal(self, structure: Any, layouts: Any, parts: Any) -> receiver.Envelope:
        leases: list[Lease] = []
        places: list[Any] = []
        pooled: list[tuple[_Part, int]] = []
        pooled_size = 0
        for part in parts:
            if part.extents is None:
                places.append(part.storage)
                continue
            size = part.extents.size
            lease = part.unseen_block()
            if lease is None and size >= _SMALLEST_WITH_OWN_BLOCK and len(leases) < _MOST_OWN_BLOCKS:
                lease = self.pool.take(size)
                if lease:
                    part.copy_to(lease.block.address)
            if lease:
                places.append((len(leases), 0, size))
                leases.append(lease)
            else:
                places.append((None, pooled_size, size))
                pooled.append((part, pooled_size))
                pooled_size += -(-size // ALIGNMENT) * ALIGNMENT

        dumps = ForkingPickler.dumps if any(part.extents is None for part in parts) else pickle.dumps
        contents = bytes(dumps((places, layouts)))
        total = pooled_size + len(contents) + len(structure)
        common = self.pool.take(total) if total > _LARGEST_IN_QUEUE else None
        inline = None if common else bytearray(total)
        address = common.block.address if common else address_of(inline or bytearray())
        for part, offset in pooled:
            part.copy_to(address + offset)
        _memmove(address + pooled_size, contents, len(contents))
        _memmove(address + pooled_size + len(contents), structure, len(structure))

        evicted = self.pool.end_batch()
        blocks = [self.pool.hand_over(lease) for lease in ([*leases, common] if common else leases)]
        sizes = pooled_size, len(contents), len(structure)
        return receiver.Envelope(self._inbox, os.getpid(), blocks, evicted, inline, sizes)

    def _send_error(self, index: Any, data: Any) -> None:
        """Send the exception being handled in the place of a batch."""
        worker = torch.utils.data.get_worker_info()
        where = f"in DataLoader worker process {getattr(worker, 'id', '')} while sending a batch"
        # If the dataset's own exception does not pickle, that is still the one to tell of.
        error = data if isinstance(data, ExceptionWrapper) else ExceptionWrapper(where=where)
        try:
            ForkingPickler.dumps(error)
        except Exception:
            error.exc_type = RuntimeError
        self._queue.put((index, error))
