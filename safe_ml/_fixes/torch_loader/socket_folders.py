"""Removes the temporary folder of a worker that could not do so itself.

multiprocessing makes one for the socket on which a process serves descriptors. A worker that is
terminated, as all are at exit, leaves it behind. So the parent chooses its name.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import shutil
import tempfile
from multiprocessing import util
from typing import Any, Callable

# multiprocessing's own for these folders: at exit, after the workers have been ended.
_PRIORITY = -100


def new_name() -> str | None:
    """Return a path no longer than multiprocessing's would be, since a socket's path has a limit."""
    try:
        return os.path.join(tempfile.gettempdir(), f"pymp-{os.urandom(4).hex()}")
    except OSError:  # Nowhere is writable.
        return None


def remove_at_exit(folder: str) -> Callable[[], object]:
    """Return a function that removes it sooner. Neither happens in a forked child."""
    return util.Finalize(None, shutil.rmtree, (folder, True), exitpriority=_PRIORITY)


def use(folder: str) -> None:
    """Make it this process's temporary folder, unless it has inherited one."""
    process: Any = multiprocessing.current_process()
    if process._config.get("tempdir") is None:
        with contextlib.suppress(OSError):
            os.mkdir(folder, 0o700)
            process._config["tempdir"] = folder
            remove_at_exit(folder)
