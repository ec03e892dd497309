"""s3-exit: keep the AWS SDK in tensorflow-io from aborting a finished program."""

from __future__ import annotations

from typing import TYPE_CHECKING

from safe_ml._core.fix import After, Fix, Symptom

if TYPE_CHECKING:
    from safe_ml._core.fix import Versions


def _risk(versions: Versions) -> str | None:
    if versions.get("tensorflow_io", ()) >= (0, 35) and not _obstacle(versions):
        return "a program that uses s3:// aborts at exit with status 134"
    return None


def _obstacle(versions: Versions) -> tuple[str, str] | None:
    from safe_ml._common import tensorflow_io_versions as compatibility

    io, tensorflow = versions.get("tensorflow_io"), versions.get("tensorflow", ())
    if io and io <= (0, 37, 1) and tensorflow >= compatibility.FIRST_TENSORFLOW_WITHOUT_IO:
        return compatibility.cannot_load(
            *(".".join(map(str, each)) for each in (io, tensorflow))
        ), compatibility.REMEDY
    return None


FIX = Fix(
    "s3-exit",
    frameworks=["tensorflow", "tensorflow_io"],
    hooks=[After("tensorflow_io.python.ops", ".patch:apply")],
    cause="At exit the AWS SDK inside tensorflow-io writes to a logger that it has already destroyed.",
    remedy="Shuts that logger down first, so the program exits with its own status.",
    affected="tensorflow-io 0.35.0 to 0.37.1",
    symptoms=[Symptom("`pure virtual method called`, status 134", r"pure virtual method called")],
    risk=_risk,
    obstacle=_obstacle,
)
