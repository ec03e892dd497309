"""s3-exit: keep the AWS SDK in tensorflow-io from aborting a finished program."""

from __future__ import annotations

from typing import TYPE_CHECKING

from safe_ml._core.fix import After, Fix, NotNeeded, Symptom
from safe_ml._core.frameworks import require

if TYPE_CHECKING:
    from safe_ml._core.fix import Versions
    from safe_ml._core.patches import Patches


def guard_s3_exit() -> None:
    """Make this process exit with its own status, even if it uses ``s3://`` paths.

    Call it at any time. It imports tensorflow-io if need be, and `unpatch()` does not undo it.
    """
    require("tensorflow_io", "safe_ml.guard_s3_exit")
    import contextlib

    import tensorflow_io  # noqa: F401

    from safe_ml._fixes.tensorflow_io.exit_guard import the_guard

    with contextlib.suppress(NotNeeded):
        the_guard().hold()


def _apply(_: object, patches: Patches) -> None:
    from safe_ml._fixes.tensorflow_io.exit_guard import the_guard

    guard = the_guard()
    guard.hold()
    patches.on_undo(guard.release)


def _risk(versions: Versions) -> str | None:
    if versions.get("tensorflow_io", ()) >= (0, 35) and not _obstacle(versions):
        return "a program that uses s3:// aborts at exit with status 134"
    return None


def _obstacle(versions: Versions) -> tuple[str, str] | None:
    from safe_ml._fixes.tensorflow_io import compatibility

    io, tensorflow = versions.get("tensorflow_io"), versions.get("tensorflow", ())
    if io and io <= (0, 37, 1) and tensorflow >= compatibility.FIRST_TENSORFLOW_WITHOUT_IO:
        return compatibility.cannot_load(
            *(".".join(map(str, each)) for each in (io, tensorflow))
        ), compatibility.REMEDY
    return None


FIX = Fix(
    "s3-exit",
    frameworks=["tensorflow", "tensorflow_io"],
    hooks=[After("tensorflow_io.python.ops", _apply)],
    cause="At exit the AWS SDK inside tensorflow-io writes to a logger that it has already destroyed.",
    remedy="Shuts that logger down first, so the program exits with its own status.",
    affected="tensorflow-io 0.35.0 to 0.37.1",
    symptoms=[Symptom("`pure virtual method called`, status 134", r"pure virtual method called")],
    risk=_risk,
    obstacle=_obstacle,
)
