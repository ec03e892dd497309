"""The C library's functions."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

MADV_DONTFORK = 10  # From linux/mman.h.


@functools.lru_cache(maxsize=None)
def function(name: str, result: Any = ctypes.c_int, *arguments: Any) -> Any:
    """Return the function with these types, or None if this C library lacks it. Linux only.

    Each set of types has its own object, so they disturb no other user.
    ``ctypes.get_errno`` has its error.
    """
    try:
        found = _library()[name]
    except AttributeError:
        return None
    found.restype = result
    if arguments:
        found.argtypes = arguments
    return found


def madvise(address: int, size: int, advice: int) -> None:
    """A kernel that does not know the advice ignores it."""
    function("madvise", ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(address, size, advice)


@functools.lru_cache(maxsize=None)
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)
