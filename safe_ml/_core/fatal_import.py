"""Tells an import whose failure would end the program from one that only asks whether a package is there."""

from __future__ import annotations

import dis
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from types import CodeType, FrameType

# These have handlers of their own, but let a missing module's error through.
_IMPORT_MACHINERY = ("importlib._bootstrap", "importlib._bootstrap_external", "runpy")
# Before Python 3.11, each of these jumps to its handler, which follows the code that it covers.
_OPEN_HANDLER = ("SETUP_EXCEPT", "SETUP_FINALLY", "SETUP_WITH", "SETUP_ASYNC_WITH")


def would_end_program(name: str, caller: FrameType | None) -> bool:
    """Whether `caller` is the statement ``import name`` in a script, and nothing would catch its error."""
    frames = []
    while caller:
        if caller.f_globals.get("__name__") not in _IMPORT_MACHINERY:
            frames.append(caller)
        caller = caller.f_back
    if not frames or not _is_script(frames[-1].f_code):
        return False
    return _imports(frames[0], name) and not any(map(_has_handler, frames))


def _is_script(code: CodeType) -> bool:
    """Not a prompt, an exit handler, or the `python -c` with which another program asks for a package."""
    is_file = not code.co_filename.startswith("<")
    return code.co_name == "<module>" and (is_file or "safe_ml" in code.co_names)


def _imports(frame: FrameType, name: str) -> bool:
    statement = (frame.f_lasti, "IMPORT_NAME", name)
    return any((each.offset, each.opname, each.argval) == statement for each in dis.Bytecode(frame.f_code))


def _has_handler(frame: FrameType) -> bool:
    if frame.f_code.co_name == "__del__" or frame.f_globals.get("__name__") == "weakref":
        return True  # Python prints a finalizer's error, and goes on.
    code = dis.Bytecode(frame.f_code)
    if sys.version_info >= (3, 11):
        spans = [(entry.start, entry.end) for entry in code.exception_entries]  # type: ignore[attr-defined]
    else:
        spans = [(each.offset, each.argval) for each in code if each.opname in _OPEN_HANDLER]
    return any(start <= frame.f_lasti < end for start, end in spans)
