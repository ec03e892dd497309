"""Decides when glibc's ``malloc_trim`` is worth its cost."""

from __future__ import annotations

import ctypes
import os
import time

from safe_ml._core.fix import NotNeeded
from safe_ml._fixes.heap_trim import FIX

# Less than this is not worth the page faults that bring it back.
_MUCH = 32 << 20
# Looking at the heap may take one part in this many of the program's time.
_TIME_SHARE = 200
# Faulting trimmed pages in again was measured at up to five times the cost of the trim.
_REFAULT_FACTOR = 6
# How much unused allowance is saved up, so that the looks at an epoch's two ends can be close together.
_SAVED_S = 5.0
_MALLINFO_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class Heap:
    def __init__(self) -> None:
        try:
            libc = ctypes.CDLL("libc.so.6")
            self._trim = libc.malloc_trim
        except (OSError, AttributeError):
            raise NotNeeded("the C library is not glibc") from None
        self._trim.argtypes = [ctypes.c_size_t]
        # Before glibc 2.33 the counts have 32 bits, and wrap around.
        is_wide = hasattr(libc, "mallinfo2")
        self._count_range = 1 << (64 if is_wide else 32)
        fields = [(name, ctypes.c_size_t if is_wide else ctypes.c_uint) for name in _MALLINFO_FIELDS.split()]
        self._mallinfo = libc.mallinfo2 if is_wide else libc.mallinfo
        self._mallinfo.restype = type("Mallinfo", (ctypes.Structure,), {"_fields_": fields})
        self._unused_after_trim: int | None = None
        self._next_look = {False: 0.0, True: 0.0}

    def trim_if_worthwhile(self, shuffled: bool) -> None:
        """A shuffle's freed buffer always goes back. Other work stays within its share of the time."""
        start = time.monotonic()
        if start < self._next_look[shuffled]:
            return
        cpu_before = time.thread_time()
        try:
            trimmed = self._trim_if_much_is_free()
        except OSError:  # There is no /proc, or no descriptor to spare.
            trimmed = False
        if not (trimmed and shuffled):
            cost = (time.thread_time() - cpu_before) * (_REFAULT_FACTOR if trimmed else 1)
            self._next_look[shuffled] = max(self._next_look[shuffled], start - _SAVED_S) + cost * _TIME_SHARE

    def _trim_if_much_is_free(self) -> bool:
        counts = self._mallinfo()
        if counts.fordblks < _MUCH:
            return False
        # glibc goes on counting trimmed pages as free, so see what has changed since the last trim.
        in_use, before = counts.uordblks + counts.hblkhd, _resident()
        if self._unused_after_trim is not None:
            change = (before - in_use - self._unused_after_trim) % self._count_range
            if min(change, self._count_range - change) < _MUCH:
                return False
        self._trim(0)
        after = _resident()
        self._unused_after_trim = after - in_use
        if before - after >= _MUCH:
            FIX.report.decided(f"last gave {(before - after) >> 20} MiB back to the system", subject="trim")
        return before - after >= _MUCH


def _resident() -> int:
    """The bytes of memory that the process holds, apart from mapped files."""
    with open("/proc/self/statm", "rb") as statm:
        _, resident, from_files = map(int, statm.read().split()[:3])
    return (resident - from_files) * os.sysconf("SC_PAGE_SIZE")
