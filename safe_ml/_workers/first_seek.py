"""Tells whether a worker sets a file's position before it uses it, in which case the old one is of no use.

The kernel cannot tell that in time, so the first call on each file is watched. After it, calls are stock's.
"""

from __future__ import annotations

import gc
import io
import os
from collections import deque
from functools import partial
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, Callable, Iterator

from safe_ml._core.interrupts import ignoring
from safe_ml._core.patches import Patches

# A buffered file reads through its raw one, but can seek within its buffer without it.
_METHODS: dict[type, tuple[str, ...]] = {
    io.FileIO: ("seek", "tell", "read", "readall", "readinto"),
    io.BufferedReader: ("seek",),
}
_FUNCTIONS = ("lseek", "read", "readv")
_COLLECTIONS: tuple[Any, ...] = (list, tuple, dict, set, frozenset, deque)
# To look at an object copies its page to the worker. A longer collection holds samples, and not files.
_LONGEST_COLLECTION = 4096
_MOST_OBJECTS = 8 * _LONGEST_COLLECTION


def before_first_seek(actions: dict[int, Callable[[], None]], root: object) -> None:
    """Run a descriptor's action if its first use is a seek from the file's start or end, just before that.

    That goes for calls of `os`, and of the file objects that `root` leads to.
    """
    on_os = Patches()
    on_objects = {descriptor: Patches() for descriptor in actions}

    def use(descriptor: int, is_seek: bool) -> None:
        action = actions.pop(descriptor, None)
        if action:
            if is_seek:
                action()
            on_objects[descriptor].undo()
            if not actions:
                on_os.undo()

    def call_method(descriptor: int, name: str, method: Any, *args: Any, **kwargs: Any) -> Any:
        use(descriptor, name == "seek" and args[1:] != (os.SEEK_CUR,))
        return method(*args, **kwargs)

    def call_function(name: str, function: Any, args: Any, kwargs: Any) -> Any:
        if args and type(args[0]) is int:
            use(args[0], name == "lseek" and args[2:] != (os.SEEK_CUR,))
        return function(*args, **kwargs)

    for name in _FUNCTIONS:
        on_os.wrap(os, name, partial(call_function, name))
    for file in _file_objects(root):
        with ignoring(ValueError, KeyError):  # It is closed, or is none of these files.
            number = file.fileno()
            for name in _METHODS[type(file)]:
                on_objects[number].set(file, name, partial(call_method, number, name, getattr(file, name)))


def _file_objects(root: object) -> list[Any]:
    """The nearest files that it leads to. None of the program's code is run."""
    seen = {id(root): root}
    pending = deque([root])
    while pending and len(seen) < _MOST_OBJECTS:
        # What the collector does not track, such as a tuple of strings, holds no file.
        for each in filter(gc.is_tracked, _referents(pending.popleft())):
            if id(each) not in seen:
                seen[id(each)] = each
                pending.append(each)
    buffered = [each for each in seen.values() if type(each) is io.BufferedReader]
    # To watch a file's seeks and not its reads would be to take a rewind for its first use.
    buffered = [each for each in buffered if type(each.raw) is io.FileIO and id(each.raw) in seen]
    return buffered + [each for each in seen.values() if type(each) is io.FileIO]


def _referents(holder: Any) -> list[Any]:
    kind = type(holder)
    if kind is FunctionType:
        named = map(holder.__globals__.get, _names_in(holder.__code__))
        return [holder.__closure__, holder.__defaults__, holder.__kwdefaults__, *named]
    if issubclass(kind, (ModuleType, FrameType)):  # These lead to the whole program.
        return []
    if any(issubclass(kind, base) and base.__len__(holder) > _LONGEST_COLLECTION for base in _COLLECTIONS):
        return []
    return [kind, *gc.get_referents(holder)]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
