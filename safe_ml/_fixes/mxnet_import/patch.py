"""Supplies the names that MXNet's import would miss."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from safe_ml._common.mxnet_names import supply_missing
from safe_ml._core.fix import NotNeeded

if TYPE_CHECKING:
    from safe_ml._core.patches import Patches


def apply(_: Any, patches: Patches) -> None:
    if not supply_missing(patches):
        raise NotNeeded("numpy.bool and distutils are both there")
