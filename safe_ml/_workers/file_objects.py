"""Finds the file objects that a dataset leads to, without running any of its code.

The collector could list every file, but to look at an object copies its page to the worker.
"""

from __future__ import annotations

import gc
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
    """The nearest raw files, and the buffered readers around them."""
    files: set[Any] = set()
    seen = {id(root): root}
    pending: deque[Any] = deque([root])
    while pending and len(seen) < _MOST_OBJECTS:
        # What the collector does not track, such as a tuple of strings, holds no file.
        for each in filter(gc.is_tracked, _referents(pending.popleft())):
            if type(each) is io.FileIO:
                files.add(each)
            elif type(each) is io.BufferedReader and type(each.raw) is io.FileIO:
                files.update((each, each.raw))
            elif id(each) not in seen:
                seen[id(each)] = each
                pending.append(each)
    return files


def _referents(holder: Any) -> list[Any]:
    kind = type(holder)
    if kind is FunctionType:
        if _IN_LIBRARY.search(holder.__code__.co_filename):
            return [getattr(holder, "__wrapped__", None)]
        named = map(holder.__globals__.get, _names_in(holder.__code__))
        return [holder.__closure__, holder.__defaults__, *named]
    if issubclass(kind, (ModuleType, FrameType)):  # These lead to the whole program.
        return []
    for base in _COLLECTIONS:
        if issubclass(kind, base) and base.__len__(holder) > _LONGEST_COLLECTION:
            return []
    return [kind, *gc.get_referents(holder)]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
