"""Tells an import whose failure would end the program from one that only asks whether a package is there."""

from __future__ import annotations

import dis
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from types import FrameType

# These have handlers of their own, but let a missing module's error through.
_IMPORT_MACHINERY = ("importlib._bootstrap", "importlib._bootstrap_external", "runpy")
# Before Python 3.11, each of these jumps to its handler, which follows the code that it covers.
_OPEN_HANDLER = ("SETUP_EXCEPT", "SETUP_FINALLY", "SETUP_WITH", "SETUP_ASYNC_WITH")


def would_end_program(name: str, caller: FrameType | None) -> bool:
    """Whether `caller` is the statement ``import name``, with no ``try`` or ``with`` open at any depth."""
    frames = []
    while caller:
        if caller.f_globals.get("__name__") not in _IMPORT_MACHINERY:
            frames.append(caller)
        caller = caller.f_back
    return bool(frames) and _imports(frames[0], name) and not any(map(_has_handler, frames))


def _imports(frame: FrameType, name: str) -> bool:
    imports = {
        each.offset: each.argval for each in dis.Bytecode(frame.f_code) if each.opname == "IMPORT_NAME"
    }
    # `python -c "import name"` is how one program asks whether another Python has a package.
    is_probe = frame.f_code.co_filename == "<string>" and set(imports.values()) <= {name, "sys"}
    return imports.get(frame.f_lasti) == name and not is_probe


def _has_handler(frame: FrameType) -> bool:
    code = dis.Bytecode(frame.f_code)
    if sys.version_info >= (3, 11):
        spans = [(entry.start, entry.end) for entry in code.exception_entries]  # type: ignore[attr-defined]
    else:
        spans = [(each.offset, each.argval) for each in code if each.opname in _OPEN_HANDLER]
    return any(start <= frame.f_lasti < end for start, end in spans)
