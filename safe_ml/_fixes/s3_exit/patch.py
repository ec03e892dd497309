"""Holds the exit guard for as long as the fix is on."""

from __future__ import annotations

from typing import TYPE_CHECKING

from safe_ml._fixes.s3_exit.exit_guard import the_guard

if TYPE_CHECKING:
    from safe_ml._core.patches import Patches


def apply(_: object, patches: Patches) -> None:
    guard = the_guard()
    guard.hold()
    patches.on_undo(guard.release)
