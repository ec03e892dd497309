"""``safe-ml run``: becomes a plain Python whose start-up turns on the fixes.

Replacing this process leaves no wrapper to forward arguments, streams, signals or the status.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from typing import NoReturn

from safe_ml._core import settings
from safe_ml._fixes import FIXES

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_BOOTSTRAP = os.path.join(_PACKAGE, "_bootstrap")


def run(arguments: list[str]) -> NoReturn:
    if not find_spec("wrapt"):
        raise settings.SettingError(
            f"the fixes need wrapt, which {sys.executable} lacks. Run: {sys.executable} -m pip install wrapt"
        )
    # Python would only print an error from sitecustomize, and carry on unpatched.
    disabled = settings.disabled_fixes([fix.name for fix in FIXES])
    for fix in FIXES:
        if fix.name not in disabled:
            fix.check_settings()
    arguments = [*_own_interpreter_options(), *arguments]
    _refuse_options_that_skip_startup(arguments)
    os.execve(sys.executable, [sys.executable, *arguments], dict(os.environ, PYTHONPATH=_python_path()))


def _own_interpreter_options() -> list[str]:
    """Return the options of ``python -u -O -m safe_ml run``, which are meant for the program."""
    if os.path.basename(sys.argv[0]) != "__main__.py":
        return []
    unbuffered = ["-u"] if getattr(sys.stdout, "write_through", False) else []
    return [*subprocess._args_from_interpreter_flags(), *unbuffered]  # type: ignore[attr-defined]


def _refuse_options_that_skip_startup(arguments: list[str]) -> None:
    words = iter(arguments)
    for word in words:
        options = re.fullmatch(r"-([^-cmWX]*)([cmWX]?)(.*)", word, re.DOTALL)
        if not options or word.startswith("--") or word == "-":
            return
        flags, takes_value, value = options.groups()
        if set(flags) & set("EIS"):
            raise settings.SettingError(
                f"with {word}, Python skips the start-up step that turns on the fixes. "
                "Drop the option, or add 'import safe_ml.autopatch' to the program."
            )
        if takes_value in ("c", "m"):
            return
        if takes_value and not value:
            next(words, None)


def _python_path() -> str:
    inherited = os.environ.get("PYTHONPATH", "")
    entries = [_BOOTSTRAP, *(inherited.split(os.pathsep) if inherited else [])]
    if os.path.dirname(_PACKAGE) == os.path.abspath(sys.path[0]):
        # We were found only through the working directory, which start-up does not search.
        entries.append(os.path.dirname(_PACKAGE))
    return os.pathsep.join(dict.fromkeys(entries))
