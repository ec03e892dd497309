"""Keeps threads and processes from moving each other's position in a RecordIO file."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import threading
import weakref
from collections import Counter
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, Callable, Iterator

from safe_ml._core import forks
from safe_ml._fixes.mxnet_loader import FIX
from safe_ml._fixes.mxnet_loader.arrays import mx

Reader = mx.recordio.MXIndexedRecordIO
_locks: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
# How many batches in progress guard each reader, by its id. Loaders may share a dataset.
_guards: Counter[int] = Counter()
_guarding = threading.Lock()


def _reset_locks() -> None:
    global _guarding
    _guarding = threading.Lock()
    _locks.clear()


forks.in_forked_child(_reset_locks)


def read_exclusively(read_idx: Callable[..., Any], reader: Any, *args: Any, **kwargs: Any) -> Any:
    """``read_idx`` is a seek and then a read, between which another thread may seek."""
    try:
        lock = _locks.get(reader) or _locks.setdefault(reader, threading.RLock())
    except TypeError:  # A subclass may not be hashable.
        lock = contextlib.nullcontext()
    with lock:
        return read_idx(reader, *args, **kwargs)


class ThreadGuard:
    """Does for the readers of one dataset what the patch does for all, and only while batches are made.

    For that time each has a ``read_idx`` attribute of its own. Afterwards it is as it was.
    """

    def __init__(self, dataset: Any) -> None:
        self._readers: list[Any] = []
        if not hasattr(Reader.read_idx, "__wrapped__"):
            with FIX.report.bookkeeping():
                self._readers = [each for each in _readers_of(dataset) if _is_stock_or_guarded(each)]

    def __enter__(self) -> None:
        with _guarding:
            for reader in self._readers:
                _guards[id(reader)] += 1
                vars(reader)["read_idx"] = functools.partial(read_exclusively, type(reader).read_idx, reader)

    def __exit__(self, *exception: object) -> None:
        with _guarding:
            for reader in self._readers:
                _guards[id(reader)] -= 1
                if not _guards[id(reader)]:
                    del _guards[id(reader)]
                    vars(reader).pop("read_idx", None)


def _is_stock_or_guarded(reader: Any) -> bool:
    """False if the user has given it a ``read_idx`` of its own."""
    with _guarding:
        return "read_idx" not in vars(reader) or id(reader) in _guards


def _readers_of(dataset: Any) -> list[Any]:
    """The readers that a dataset reaches through attributes, closures, or globals that its code names."""
    readers: list[Any] = []
    seen: set[int] = set()
    level = [dataset]
    while level:
        # What the collector does not track, such as a tuple of strings, cannot hold a reader.
        fresh = {id(each): each for each in filter(gc.is_tracked, level) if id(each) not in seen}
        seen.update(fresh)
        level = []
        for each in fresh.values():
            if issubclass(type(each), Reader):
                readers.append(each)
            elif type(each) is FunctionType:
                level += (each.__closure__, each.__defaults__, each.__kwdefaults__)
                level += map(each.__globals__.get, _names_in(each.__code__))
            elif not issubclass(type(each), (ModuleType, FrameType)):  # These lead to the whole program.
                level += (type(each), *gc.get_referents(each))
    return readers


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def reopen_after_fork() -> None:
    """Give a worker's copy of each reader a file position of its own, as newer versions do by themselves."""
    if hasattr(Reader, "_check_pid"):
        return
    kinds = [Reader]
    for kind in kinds:
        kinds.extend(kind.__subclasses__())
    for each in gc.get_referrers(*kinds):
        if issubclass(type(each), Reader) and getattr(each, "is_open", False) and not each.writable:
            each.seek = functools.partial(_reopen_and_seek, each)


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
    if id(reader) in _guards:
        state.pop("read_idx", None)
    return _reopen, (reader.uri.value, state)


def _reopen(uri: bytes, state: dict[str, Any]) -> Any:
    reader = Reader.__new__(Reader)
    vars(reader).update(state, uri=ctypes.c_char_p(uri), handle=ctypes.c_void_p(), is_open=False)
    reader.open()
    return reader


REDUCERS: dict[type, Callable[[Any], Any]] = {Reader: _reduce}
