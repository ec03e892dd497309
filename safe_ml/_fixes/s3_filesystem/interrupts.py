"""Carries Ctrl-C, or whatever else a signal handler raises, from a C callback to the program.

Python runs signal handlers in any Python code on the main thread, a callback included. ctypes would
print the exception, drop it, and let TensorFlow believe that the operation had succeeded.
"""

from __future__ import annotations

import signal
import sys
import traceback
from threading import get_ident
from types import FrameType
from typing import Any, Callable

# The threads that have an exception waiting for TensorFlow to return.
interrupted: set[int] = set()


class _FromHandler(BaseException):
    """Takes a signal handler's ordinary exception past the code that would retry or translate it."""


def pass_on_if_from_handler(error: BaseException | None) -> None:
    """Call where errors are caught. A handler may raise anything, such as TimeoutError for an alarm."""
    handlers = [signal.getsignal(number) for number in range(1, signal.NSIG)]
    codes = [getattr(getattr(each, "func", each), "__code__", None) for each in handlers if callable(each)]
    # The context ends at what the program itself was handling when it called, which is not ours to raise.
    while error is not None and error.__traceback__ and _is_in_callback(error.__traceback__.tb_frame):
        if any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__)):
            raise _FromHandler(error)
        error = error.__context__


def _is_in_callback(innermost: FrameType) -> bool:
    return any(frame.f_globals is globals() for frame, _ in traceback.walk_stack(innermost))


def deferring_interrupts(serve: Callable[[tuple[Any, ...]], Any]) -> Callable[..., Any]:
    """Return a function for C to call, which passes its arguments to `serve` as one tuple.

    What escapes `serve` is raised later, in the code that called into C. `serve` then gets the same
    tuple once more, so that it can finish or report that it was cancelled.
    """

    def entry(*arguments: Any) -> Any:
        try:
            return serve(arguments)
        except BaseException as interrupt:
            _raise_in(sys._getframe().f_back, interrupt)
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
        raised = interrupt.args[0] if isinstance(interrupt, _FromHandler) else interrupt
        raise raised.with_traceback(None)

    if frame is not None:
        interrupted.add(get_ident())
        frame.f_trace = deliver
        sys.settrace(lambda *_: None)
