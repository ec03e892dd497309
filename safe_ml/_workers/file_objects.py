"""Finds the file objects that a dataset leads to, without running any of its code.

The collector could list every file, but to look at an object copies its page to the worker.
"""

from __future__ import annotations

import gc
import heapq
import io
import re
from collections import deque
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, Iterator

_COLLECTIONS: tuple[Any, ...] = (list, tuple, dict, set, frozenset, deque)
# The usual limit on descriptors. A longer collection holds samples, and not files.
_LONGEST_COLLECTION = 1024
# Enough for that many datasets with a file each. It takes about 20 ms.
_MOST_OBJECTS = 8 * _LONGEST_COLLECTION
# A library's functions lead to the rest of the library, and not to the program's files.
_IN_LIBRARY = re.compile(r"/lib(64)?/python\d")


def find(root: object) -> set[Any]:
    """The raw files, and the buffered readers around them.

    An object is looked at the later, the longer the collections on the way to it are. So a dataset's own
    attributes come before its list of annotations.
    """
    files: set[Any] = set()
    seen = {id(root): root}
    pending: list[tuple[int, int, Any]] = [(1, 0, root)]
    while pending and len(seen) < _MOST_OBJECTS:
        breadth, _, holder = heapq.heappop(pending)
        # What the collector does not track, such as a tuple of strings, holds no file.
        for each in filter(gc.is_tracked, _referents(holder)):
            if type(each) is io.FileIO:
                files.add(each)
            elif type(each) is io.BufferedReader and type(each.raw) is io.FileIO:
                files.update((each, each.raw))
            elif id(each) not in seen:
                seen[id(each)] = each
                length = _length(each)
                if length <= _LONGEST_COLLECTION:
                    heapq.heappush(pending, (breadth * length, len(seen), each))
    return files


def _length(holder: Any) -> int:
    """1 for what is no collection."""
    for base in _COLLECTIONS:
        if issubclass(type(holder), base):
            return max(1, int(base.__len__(holder)))
    return 1


def _referents(holder: Any) -> list[Any]:
    kind = type(holder)
    if kind is FunctionType:
        if _IN_LIBRARY.search(holder.__code__.co_filename):
            return [getattr(holder, "__wrapped__", None)]
        return [holder.__closure__, holder.__defaults__, holder.__kwdefaults__, *_named_by(holder)]
    if issubclass(kind, (ModuleType, FrameType)):  # These lead to the whole program.
        return []
    return [kind, *gc.get_referents(holder)]


def _named_by(function: FunctionType) -> list[Any]:
    """The globals that it names, and what it may name in those that are modules."""
    names = dict.fromkeys(_names_in(function.__code__))
    named = list(map(function.__globals__.get, names))
    modules = [each for each in named if type(each) is ModuleType]  # A lazy one would load.
    return named + [vars(module).get(name) for module in modules for name in names]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
