"""Lets a script that imports tensorflow_io only for s3:// run where tensorflow-io is not installed."""

from __future__ import annotations

import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NoReturn

from safe_ml._common.tensorflow_io_versions import REMEDY
from safe_ml._core.fix import NotNeeded
from safe_ml._fixes.s3_filesystem import FIX
from safe_ml._fixes.s3_filesystem.patch import serve

if TYPE_CHECKING:
    from safe_ml._core.patches import Patches

# tensorflow-io 0.37.1's public names. Others raise AttributeError, as code that scans modules expects.
_OWN_OPS = (
    "IODataset",
    "IOTensor",
    "arrow",
    "audio",
    "bigquery",
    "bigtable",
    "experimental",
    "genome",
    "image",
)


def fill(module: Any, patches: Patches) -> None:
    if not find_spec("tensorflow"):
        raise NotNeeded("TensorFlow is not installed")
    import tensorflow  # noqa: F401

    serve(patches)
    module.__version__, module.__getattr__ = "0+not.installed", _refuse
    patches.on_undo(lambda: sys.modules.get("tensorflow_io") is module and sys.modules.pop("tensorflow_io"))
    FIX.report.decided("tensorflow-io is not installed, so an empty module stands in for it")


def _refuse(name: str) -> NoReturn:
    error = NotImplementedError if name in _OWN_OPS else AttributeError
    raise error(f"tensorflow_io.{name} needs tensorflow-io, and safe_ml replaces only its s3://. {REMEDY}")
