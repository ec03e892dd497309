"""A thread that leaves the stacks of the parent's threads alone.

In a forked child glibc gives those stacks to new threads, and unmaps them when a thread ends. The
frameworks' locks still point into them, so an ordinary thread can make the child crash.
"""

from __future__ import annotations

import ctypes
import signal
from typing import Callable

# Python's shallow calls need a fraction of this, and untouched pages cost nothing.
_STACK_BYTES = 1 << 20
# More than the size of pthread_attr_t on any Linux.
_ATTRIBUTE_WORDS = 16


class SeparateThread:
    """Runs `target`. It can be started again once it has been joined."""

    def __init__(self, target: Callable[[], None]) -> None:
        self._libc = ctypes.CDLL(None)
        self._libc.valloc.restype = ctypes.c_void_p
        self._entry = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(lambda _: target())
        self._stack = ctypes.c_void_p()
        self._id = ctypes.c_ulong()

    def start(self) -> bool:
        """Return whether the system allowed it."""
        libc, size = self._libc, ctypes.c_size_t(_STACK_BYTES)
        self._stack = self._stack or ctypes.c_void_p(libc.valloc(size))
        attributes = (ctypes.c_ulong * _ATTRIBUTE_WORDS)()
        if not self._stack or libc.pthread_attr_init(attributes):
            return False
        every_signal = [*range(1, signal.SIGSYS + 1), *range(signal.SIGRTMIN, signal.SIGRTMAX + 1)]
        # The new thread inherits the mask, so every signal still goes to the program's own threads.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, every_signal)
        try:
            return not (
                libc.pthread_attr_setstack(attributes, self._stack, size)
                or libc.pthread_create(ctypes.byref(self._id), attributes, self._entry, None)
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            libc.pthread_attr_destroy(attributes)

    def join(self) -> None:
        self._libc.pthread_join(self._id, None)
