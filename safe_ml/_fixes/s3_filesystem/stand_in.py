"""Lets a script that imports tensorflow_io only for s3:// run where tensorflow-io is not installed."""

from __future__ import annotations

import os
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
_FOR_CHILDREN = os.path.join(os.path.dirname(__file__), "for_children")


def fill(module: Any, patches: Patches) -> None:
    if not find_spec("tensorflow"):
        raise NotNeeded("TensorFlow is not installed")
    import tensorflow  # noqa: F401

    serve(patches)
    set_names(module)
    # A spawned child repeats the import under multiprocessing's `try`. A Pool hangs if that fails.
    sys.path.append(_FOR_CHILDREN)
    patches.on_undo(lambda: _withdraw(module))
    FIX.report.decided("tensorflow-io is not installed, so an empty module stands in for it")


def set_names(module: Any) -> None:
    module.__version__, module.__getattr__ = "0+not.installed", _refuse


def _withdraw(module: Any) -> None:
    if _FOR_CHILDREN in sys.path:
        sys.path.remove(_FOR_CHILDREN)
    if sys.modules.get("tensorflow_io") is module:
        del sys.modules["tensorflow_io"]


def _refuse(name: str) -> NoReturn:
    error = NotImplementedError if name in _OWN_OPS else AttributeError
    raise error(f"tensorflow_io.{name} needs tensorflow-io, and safe_ml replaces only its s3://. {REMEDY}")
