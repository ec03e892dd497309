"""The CPUs that this process may run on."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from typing import Any

_MASK_BYTES = 1024  # Linux supports 8,192 CPUs at most.


def visible_cpus() -> int:
    """Count the CPUs as the frameworks' native code does, with one call and a full-size mask.

    The count decides the order of an interleave, so it has to match theirs exactly.
    ``os.sched_getaffinity`` starts with a 64-CPU mask, and stops there when a preloaded library
    that fakes the count truncates its answer instead of failing.
    """
    if sys.platform == "linux":
        mask = ctypes.create_string_buffer(_MASK_BYTES)
        if _libc().sched_getaffinity(0, ctypes.c_size_t(_MASK_BYTES), mask) == 0:
            return bin(int.from_bytes(mask.raw, "little")).count("1")
    return os.cpu_count() or 1


@functools.lru_cache(maxsize=None)
def _libc() -> Any:
    return ctypes.CDLL(None)
