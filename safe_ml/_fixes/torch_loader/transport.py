"""Carries a batch's storages from a worker to the trainer.

A storage's descriptor goes ahead of its batch on the worker's own socket, so the trainer never has to ask
for it. If the socket is full it goes stock's way, and if the worker has none to spare, the bytes go instead.
"""

from __future__ import annotations

import _socket
import errno
import io
import itertools
import os
import socket
import struct
import weakref
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any, NamedTuple

from torch.multiprocessing import reductions

from safe_ml._core.interrupts import ignoring
from safe_ml._core.weak import drop_dead
from safe_ml._fixes.torch_loader import FIX, descriptors, storages
from safe_ml._fixes.torch_loader.storages import Storage
from safe_ml._workers import channel

_NUMBER = struct.Struct("Q")

_keys = itertools.count()
_receivers: dict[int, weakref.ref[socket.socket]] = {}


class QuietSocket(socket.socket):
    """Closes when it is dropped, with no warning and without running any Python."""

    __del__ = _socket.socket.close


def open_channel() -> tuple[int, socket.socket, socket.socket]:
    """Return a key for the trainer's end, that end, and the worker's."""
    near, far = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    near = QuietSocket(fileno=near.detach())
    near.setblocking(False)
    drop_dead(_receivers)
    key = next(_keys)
    _receivers[key] = weakref.ref(near)
    return key, near, far


def close_inherited_channels() -> None:
    """A worker must not keep alive the batches that are on their way from other workers."""
    while _receivers:
        end = _receivers.popitem()[1]()
        if end:
            end.close()


class Sender:
    """The worker's side.

    Args:
        collated: The addresses of the storages that are shared only in order to be sent.
    """

    def __init__(self, key: int, end: socket.socket | None, collated: set[int]) -> None:
        self._key, self._end, self._collated = key, end, collated
        self._numbers = itertools.count()
        self._in_batch: dict[int, Any] = {}
        if end:
            end.setblocking(False)
            descriptors.limit_in_flight(end)

    def dumps(self, item: object) -> memoryview:
        buffer = io.BytesIO()
        pickler = ForkingPickler(buffer)
        table: Any = pickler.dispatch_table  # This pickler's own copy.
        if table.get(Storage) is reductions.reduce_storage:
            table[Storage] = self._reduce
        try:
            pickler.dump(item)
        finally:
            self._in_batch.clear()
        return buffer.getbuffer()

    def _reduce(self, storage: Any) -> Any:
        size, address = storage.size(), storage._cdata
        if not storages.uses_descriptors(storage.device, size):
            return reductions.reduce_storage(storage)
        first = self._in_batch.setdefault(address, storage)
        if first is not storage:  # Old versions make a new object for each view.
            return _same, (first,)
        was_shared = storage.is_shared()
        # A copy would not do for one that was shared on purpose, or that comes in batch after batch.
        may_copy = not was_shared or address in self._collated
        self._collated.discard(address)
        if may_copy and descriptors.are_short_in_worker():
            return _from_bytes, (storages.contents(storage).raw,)
        shared = storage if was_shared else storages.share(storage)
        # One that was shared on purpose may be in a named file, from which stock moves it.
        descriptor = shared._get_shared_fd() if may_copy else shared._share_fd_cpu_()[0]
        if self._end:
            number, rights = next(self._numbers), channel.with_descriptor(descriptor)
            with ignoring(OSError):  # The socket is full.
                self._end.sendmsg([_NUMBER.pack(number)], rights, socket.MSG_NOSIGNAL)
                return _from_socket, (self._key, number, size, may_copy)
        if may_copy and descriptors.are_short_in_worker():  # Stock's way takes a second one.
            return _from_bytes, (storages.contents(storage).raw,)
        return _from_worker, (DupFd(descriptor), size, may_copy)


def _same(storage: Any) -> Any:
    return storage


def _from_bytes(data: bytes) -> Any:
    FIX.report.decided("a worker is short of descriptors, so its batches are copied")
    storage = Storage(len(data))
    storages.contents(storage).raw = data
    return storage


def _from_worker(handle: Any, size: int, may_copy: bool) -> Any:
    return _rebuild(handle.detach(), size, may_copy)


def _from_socket(key: int, number: int, size: int, may_copy: bool) -> Any:
    end = _receivers[key]() if key in _receivers else None
    if end is None:
        raise EOFError("the worker that made this batch has gone")
    if not number:
        FIX.report.decided("workers collate outside /dev/shm, and send descriptors ahead of their batches")
    while True:
        data, descriptor = channel.receive_once(end, _NUMBER.size)
        if descriptor is None:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        if _NUMBER.unpack(data) == (number,):
            return _rebuild(descriptor, size, may_copy)
        os.close(descriptor)  # Its batch could not be pickled, or unpickled.


class _Arrived(NamedTuple):
    descriptor: int

    def detach(self) -> int:
        return self.descriptor


def _rebuild(descriptor: int, size: int, may_copy: bool) -> Any:
    if may_copy:  # The storage that last had this block may have moved, and still be filed under it.
        reductions.shared_cache.pop(reductions.fd_id(descriptor), None)
    if not descriptors.is_in_reserve(1 if may_copy else 1 / 8):
        return reductions.rebuild_storage_fd(Storage, _Arrived(descriptor), size)
    try:
        storage = reductions.storage_from_cache(Storage, reductions.fd_id(descriptor))
        if storage is None:
            FIX.report.decided("descriptors or mappings are short, so batches are copied")
            storage = Storage(size)
            target, done = memoryview(storages.contents(storage)).cast("B"), 0
            while done < size:  # One read takes 2 GB at most.
                done += os.preadv(descriptor, [target[done:]], done)
        return storage
    finally:
        os.close(descriptor)
