"""mxnet-import: let MXNet import beside a NumPy and a Python that have moved on."""

from __future__ import annotations

from typing import TYPE_CHECKING

from safe_ml._core.fix import During, Fix, Symptom

if TYPE_CHECKING:
    from safe_ml._core.fix import Versions


def _risk(versions: Versions) -> str | None:
    if versions.get("mxnet", ()) < (1, 6):
        return None
    if (1, 24) <= versions.get("numpy", ()) < (2,):
        return "importing MXNet fails, because this NumPy has no np.bool"
    if versions.get("python", ()) >= (3, 12):
        return "importing MXNet fails without setuptools, because this Python has no distutils"
    return None


def _obstacle(versions: Versions) -> tuple[str, str] | None:
    if "mxnet" in versions and versions.get("numpy", ()) >= (2,):
        return "MXNet does not import beside NumPy 2.", "Run: pip install 'numpy<2'"
    return None


FIX = Fix(
    "mxnet-import",
    frameworks=["mxnet"],
    hooks=[During("mxnet", ".patch:apply")],
    cause="MXNet uses `np.bool`, which NumPy 1.24 removed, and `distutils`, which Python 3.12 removed.",
    remedy="Supplies the missing names while MXNet imports, then takes them away again.",
    affected="MXNet 1.9.1 with NumPy 1.26, on Python 3.11 and 3.12",
    symptoms=[
        Symptom(
            "`AttributeError: module 'numpy' has no attribute 'bool'`",
            r"AttributeError: module 'numpy' has no attribute 'bool'",
            near=r"mxnet[/\\]|onp\.bool",
        ),
        Symptom(
            "`ModuleNotFoundError: No module named 'distutils'`",
            r"No module named 'distutils'",
            near=r"mxnet[/\\]numpy_",
        ),
    ],
    risk=_risk,
    obstacle=_obstacle,
)
