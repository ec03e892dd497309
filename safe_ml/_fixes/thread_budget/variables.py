"""Sizes a pool through its environment variable, unless the user has."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from safe_ml._core.fix import NotNeeded
from safe_ml._fixes.thread_budget.reservations import RESERVATIONS, warn_if_too_large
from safe_ml._limits.files import number

if TYPE_CHECKING:
    from safe_ml._core.patches import Patches
    from safe_ml._limits.budget import Limits

# Children inherit what we set. This twin of a variable tells them that it is not the user's choice.
_OURS = "_SAFE_ML_CHOSE_"


def limits_in_force() -> Limits:
    limits = RESERVATIONS.limits(fresh=True)
    if limits.tasks is None and limits.cpus >= limits.visible_cpus:
        raise NotNeeded("no CPU or task limit is in force")
    return limits


def set_by_user(variable: str) -> bool:
    return os.environ.get(variable, "") not in ("", os.environ.get(_OURS + variable))


def check_users_value(variable: str, limits: Limits, pools: int = 1) -> None:
    threads = number(os.environ.get(variable, ""))
    if threads and limits.tasks and set_by_user(variable):
        warn_if_too_large(f"{variable}={threads}", threads * pools, limits.tasks.headroom(), limits.tasks)


def shrink(variable: str, size: int, stock: int, patches: Patches) -> bool:
    """Set the variable if `size` is below stock's and the user has not set it. Return whether it was."""
    if set_by_user(variable) or (size >= stock and not os.environ.get(variable)):
        return False
    for name in (variable, _OURS + variable):
        _set(name, str(size), patches)
    return True


def _set(name: str, value: str, patches: Patches) -> None:
    previous = os.environ.get(name)

    def restore() -> None:
        if os.environ.get(name) != value:
            return
        if previous is None:
            del os.environ[name]
        else:
            os.environ[name] = previous

    os.environ[name] = value
    patches.on_undo(restore)
