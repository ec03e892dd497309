"""Shows a native library a variable just while it reads it, so that child processes never inherit it."""

from __future__ import annotations

import contextlib
import os
from typing import Iterable, Iterator, Mapping

from safe_ml._core import forks

# Calls can overlap, in one thread or in several.
_shown: dict[object, Mapping[str, int]] = {}


def set_by_user(*names: str) -> bool:
    return any(os.environ.get(name) for name in names)


@contextlib.contextmanager
def shown(values: Mapping[str, int]) -> Iterator[None]:
    """Put `values` in the C environment, except where the user has set one. ``os.environ`` stays as it is."""
    key = object()
    _shown[key] = values
    try:
        _write(values)
        yield
    finally:
        _shown.pop(key, None)
        _write(values)


def _write(names: Iterable[str]) -> None:
    for name in names:
        ours = [str(values[name]) for values in _shown.copy().values() if name in values]
        value = os.environ.get(name) or (ours[-1] if ours else os.environ.get(name))
        if value is not None:
            os.putenv(name, value)
        elif hasattr(os, "unsetenv"):
            os.unsetenv(name)
        else:  # Windows, before Python 3.9.
            os.putenv(name, "")


def _hide_all() -> None:
    while _shown:
        _write(_shown.popitem()[1])


forks.in_forked_child(_hide_all)
