"""Carries Ctrl-C, or whatever else a signal handler raises, from a C callback to the program.

Python runs signal handlers in any Python code on the main thread, a callback included. ctypes would
print the exception, drop it, and let TensorFlow believe that the operation had succeeded.
"""

from __future__ import annotations

import sys
from threading import get_ident
from types import FrameType
from typing import Any, Callable

# The threads that have an exception waiting for TensorFlow to return.
interrupted: set[int] = set()


def deferring_interrupts(serve: Callable[[tuple[Any, ...]], Any]) -> Callable[..., Any]:
    """Return a function for C to call, which passes its arguments to `serve` as one tuple.

    What escapes `serve` is raised later, in the code that called into C. `serve` then gets the same
    tuple once more, so that it can finish or report that it was cancelled.
    """

    def entry(*arguments: Any) -> Any:
        try:
            return serve(arguments)
        except BaseException as interrupt:
            _raise_in(sys._getframe().f_back, interrupt.with_traceback(None))
            return serve(arguments)

    if sys.version_info >= (3, 11):
        # A signal that arrived during C code is handled by a function's first instruction, which since
        # 3.11 lies before any `try`. The table's first two bytes are the block's start and its length.
        table = entry.__code__.co_exceptiontable
        from_the_top = bytes([0x80, (table[0] & 0x3F) + table[1]]) + table[2:]
        entry.__code__ = entry.__code__.replace(co_exceptiontable=from_the_top)
    return entry


def _raise_in(frame: FrameType | None, interrupt: BaseException) -> None:
    """Raise as soon as `frame` runs again, the way a debugger stops in a frame.

    Sending the signal again would not do: it would be handled before this callback has returned.
    """

    def deliver(*_: object) -> None:
        interrupted.discard(get_ident())
        raise interrupt

    if frame is not None:
        interrupted.add(get_ident())
        frame.f_trace = deliver
        sys.settrace(lambda *_: None)
