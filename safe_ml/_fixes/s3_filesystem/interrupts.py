"""Carries Ctrl-C, or whatever else a signal handler raises, from a C callback to the program.

Python runs signal handlers in any Python code on the main thread, a callback included. ctypes would
print the exception, drop it, and let TensorFlow believe that the operation had succeeded.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import signal
import sys
import traceback
import weakref
from threading import get_ident
from types import CodeType, FrameType
from typing import Any, Callable

from safe_ml._core.fix import NotNeeded

# The threads that have an exception waiting for TensorFlow to return, each with its own tracer, if any.
interrupted: dict[int, Any] = {}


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
        entry.__code__ = _with_try_from_the_top(entry.__code__)
    return entry


@functools.lru_cache(maxsize=None)
def _with_try_from_the_top(code: Any) -> CodeType:
    """Stretch a function's opening `try` over its first instruction, which since 3.11 lies before it.

    That instruction handles a signal that arrived during C code. Left outside, the callback would not
    run and a write would be lost, so the fix stays out of a Python whose bytecode is not as expected.
    """

    def blocks(of: CodeType) -> list[Any]:
        return list(vars(dis.Bytecode(of))["exception_entries"])

    with contextlib.suppress(Exception):
        first, *others = blocks(code)
        preamble = {each.opname for each in dis.get_instructions(code) if each.offset < first.start}
        # The table's first two bytes are the block's start and its length.
        table = code.co_exceptiontable
        edited: CodeType = code.replace(co_exceptiontable=bytes([0x80, first.end // 2]) + table[2:])
        leaves_stack_empty = first.depth == 0 and preamble <= {"COPY_FREE_VARS", "RESUME", "NOP"}
        if leaves_stack_empty and blocks(edited) == [first._replace(start=0), *others]:
            return edited
    raise NotNeeded("this Python's bytecode is not the known one")


def _raise_in(frame: FrameType | None, interrupt: BaseException) -> None:
    """Raise as soon as `frame` runs again, the way a debugger stops in a frame.

    Sending the signal again would not do: it would be handled before this callback has returned.
    """

    def deliver(*_: object) -> None:
        interrupted.pop(get_ident(), None)
        raised = interrupt.args[0] if isinstance(interrupt, _FromHandler) else interrupt
        raise raised.with_traceback(None)

    if frame is not None:
        tracer = interrupted.setdefault(get_ident(), sys.gettrace())
        # The exception's traceback will keep `deliver` alive, but not this.
        hook = functools.partial(deliver)
        if tracer:
            # When a hook raises, Python turns tracing off and then drops the hook.
            weakref.finalize(hook, _resume_tracing, tracer)
        frame.f_trace = hook
        sys.settrace(lambda *_: None)


def _resume_tracing(tracer: Any) -> None:
    if sys.gettrace() is None:
        sys.settrace(tracer)
