"""Keeps threads and processes from moving each other's position in a RecordIO file."""

from __future__ import annotations

import ctypes
import functools
import gc
import threading
import weakref
from typing import Any, Callable

from safe_ml._core import forks
from safe_ml._fixes.mxnet_loader.arrays import mx

Reader = mx.recordio.MXIndexedRecordIO
_locks: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
forks.in_forked_child(_locks.clear)


def read_exclusively(read_idx: Callable[..., Any], reader: Any, *args: Any, **kwargs: Any) -> Any:
    """``read_idx`` is a seek and then a read, between which another thread may seek."""
    with _locks.get(reader) or _locks.setdefault(reader, threading.RLock()):
        return read_idx(reader, *args, **kwargs)


def _readers() -> list[Any]:
    """Every open reader, since a dataset may reach one through any closure or global."""
    kinds = [Reader]
    for kind in kinds:
        kinds.extend(kind.__subclasses__())
    found = (each for each in gc.get_referrers(*kinds) if issubclass(type(each), Reader))
    return [each for each in found if getattr(each, "is_open", False) and not each.writable]


def guard_against_threads() -> None:
    """Make the readers that exist now exclusive, with no change to their class."""
    for reader in _readers():
        if not hasattr(reader, "_unguarded"):
            reader.__class__ = _guarded(reader.__class__)


@functools.lru_cache(maxsize=None)
def _guarded(kind: Any) -> type:
    def read_idx(self: Any, *args: Any, **kwargs: Any) -> Any:
        return read_exclusively(kind.read_idx, self, *args, **kwargs)

    def pickle_as_original(self: Any, protocol: int) -> Any:
        rebuild, args, *rest = kind.__reduce_ex__(self, max(protocol, 2))
        return (object.__new__, (kind,), *rest) if args == (type(self),) else (rebuild, args, *rest)

    members = {"read_idx": read_idx, "__reduce_ex__": pickle_as_original, "_unguarded": kind}
    return type(kind.__name__, (kind,), {**members, "__module__": kind.__module__})


def reopen_after_fork() -> None:
    """Give each inherited reader a file position of its own, as newer versions do by themselves."""
    if not hasattr(Reader, "_check_pid"):
        for reader in _readers():
            reader.seek = functools.partial(_reopen_and_seek, reader)


def _reopen_and_seek(reader: Any, *args: Any, **kwargs: Any) -> None:
    # The old handle stays open, because closing it could move the position that the parent shares.
    mx.recordio.MXRecordIO.open(reader)
    del reader.seek
    reader.seek(*args, **kwargs)


def _reduce(reader: Any) -> Any:
    """MXNet closes a reader to pickle it, and old versions cannot pickle one at all."""
    if reader.writable:
        return reader.__reduce_ex__(2)
    state = {name: value for name, value in vars(reader).items() if name not in ("handle", "fidx", "uri")}
    return _reopen, (reader.uri.value, state)


def _reopen(uri: bytes, state: dict[str, Any]) -> Any:
    reader = Reader.__new__(Reader)
    vars(reader).update(state, uri=ctypes.c_char_p(uri), handle=ctypes.c_void_p(), is_open=False)
    reader.open()
    return reader


REDUCERS: dict[type, Callable[[Any], Any]] = dict.fromkeys((Reader, _guarded(Reader)), _reduce)
