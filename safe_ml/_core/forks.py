"""The library's one list of fork handlers. Each kind runs in the order of registration."""

from __future__ import annotations

import os
from typing import Callable

from safe_ml._core import report

_before: list[Callable[[], object]] = []
_in_parent: list[Callable[[], object]] = []
_in_child: list[Callable[[], object]] = []


def before_fork(handler: Callable[[], object]) -> None:
    _before.append(handler)


def after_fork_in_parent(handler: Callable[[], object]) -> None:
    _in_parent.append(handler)


def in_forked_child(handler: Callable[[], object]) -> None:
    _in_child.append(handler)


def _run(handlers: list[Callable[[], object]]) -> None:
    for handler in handlers.copy():
        try:
            handler()
        except Exception as error:  # The others must still run.
            report.warn(f"the fork handler {handler!r} failed: {error!r}")


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(
        before=lambda: _run(_before),
        after_in_parent=lambda: _run(_in_parent),
        after_in_child=lambda: _run(_in_child),
    )
