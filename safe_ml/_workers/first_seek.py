"""Tells whether a worker sets a file's position before it uses it, in which case the old one is of no use.

The kernel cannot tell that in time, so the first call on each file is watched. After it, calls are stock's.
"""

from __future__ import annotations

import io
import os
import weakref
from functools import partial
from typing import Any, Callable, NamedTuple

from safe_ml._core.interrupts import ignoring
from safe_ml._core.patches import Args, Patches
from safe_ml._workers import file_objects

# A buffered file reads through its raw one, but can seek within its buffer without it.
_METHODS: dict[type, tuple[str, ...]] = {
    io.FileIO: ("seek", "tell", "read", "readall", "readinto"),
    io.BufferedReader: ("seek",),
}
_FUNCTIONS = ("lseek", "read", "readv")


class Seek(NamedTuple):
    """One from the file's start or end."""

    offset: int
    whence: int
    is_buffered: bool


def before_first_seek(actions: dict[int, Callable[[Seek], None]], root: object) -> None:
    """Run a descriptor's action if its first use is a `Seek`, just before that.

    That goes for calls of `os`, and of the file objects that `root` leads to.
    """
    on_os = Patches()
    on_objects = {descriptor: Patches() for descriptor in actions}

    def use(descriptor: int, seek_args: Args, is_buffered: bool) -> None:
        action = actions.pop(descriptor, None)
        if action:
            if seek_args and seek_args[1:] != (os.SEEK_CUR,):
                offset, whence, *_ = (*seek_args, os.SEEK_SET)
                action(Seek(offset, whence, is_buffered))
            with ignoring(ReferenceError):  # The file has been dropped.
                on_objects[descriptor].undo()
            if not actions:
                on_os.undo()

    def call_method(descriptor: int, name: str, reference: Any, *args: Any, **kwargs: Any) -> Any:
        file = reference()
        use(descriptor, args if name == "seek" else (), is_buffered=type(file) is io.BufferedReader)
        return getattr(type(file), name)(file, *args, **kwargs)

    def call_function(name: str, function: Any, args: Any, kwargs: Any) -> Any:
        if args and type(args[0]) is int:
            use(args[0], args[1:] if name == "lseek" else (), is_buffered=False)
        return function(*args, **kwargs)

    for name in _FUNCTIONS:
        on_os.wrap(os, name, partial(call_function, name))
    for file in file_objects.find(root):
        with ignoring(ValueError, KeyError):  # It is closed, or is none of these files.
            number, names = file.fileno(), _METHODS[type(file)]
            for name in names if vars(file).keys().isdisjoint(names) else ():
                watched = partial(call_method, number, name, _reference_to(file))
                on_objects[number].set(weakref.proxy(file), name, watched)


def _reference_to(file: Any) -> Callable[[], Any]:
    """Weak if it is buffered, so that it closes when the worker drops it. Its own `read` keeps it open.

    A raw file's `read` is ours, and has to do that too.
    """
    return weakref.ref(file) if type(file) is io.BufferedReader else lambda: file
