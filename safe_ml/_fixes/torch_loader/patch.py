"""Wraps three methods of the iterator that a DataLoader with workers makes."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from safe_ml._core.fix import NotNeeded

if TYPE_CHECKING:
    from safe_ml._core.patches import Patches


def apply(dataloader: Any, patches: Patches) -> None:
    if sys.platform != "linux":
        raise NotNeeded("it applies to Linux only")
    from safe_ml._fixes.torch_loader import iterator

    iterator.check_support()
    stock = dataloader._MultiProcessingDataLoaderIter
    patches.wrap(stock, "__init__", iterator.construct)
    patches.wrap(stock, "_try_get_data", iterator.try_get_data)
    patches.wrap(stock, "_shutdown_workers", iterator.shut_down_workers)
