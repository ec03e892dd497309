"""Wraps Gluon's loaders, its record reader and the pickling of its arrays.

The hook runs in the middle of MXNet's import, and the wrappers need all of it, so they load on first call.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from safe_ml._core.fix import NotNeeded
from safe_ml._core.imports import on_first_call

if TYPE_CHECKING:
    from safe_ml._core.patches import Patches


def apply(dataloader: Any, patches: Patches) -> None:
    if sys.platform != "linux":
        raise NotNeeded("it applies to Linux only")
    loader = dataloader.DataLoader
    begin_epoch = on_first_call(".loader_workers:begin_epoch", __package__)
    patches.wrap(loader, "__init__", on_first_call(".loader_workers:construct", __package__))
    patches.wrap(loader, "_prefetch_iter" if hasattr(loader, "_prefetch_iter") else "__iter__", begin_epoch)
    if hasattr(dataloader, "DataLoaderV1"):
        patches.wrap(dataloader.DataLoaderV1, "__iter__", begin_epoch)

    reader = sys.modules["mxnet.recordio"].MXIndexedRecordIO
    patches.wrap(reader, "read_idx", on_first_call(".records:read_exclusively", __package__))

    array = dataloader.nd.NDArray
    patches.wrap(array, "_to_shared_mem", on_first_call(".queues:to_shared_mem", __package__))
    _replace_reducer(dataloader.ForkingPickler, array, patches)
    if hasattr(dataloader, "reduce_np_ndarray"):
        _replace_reducer(dataloader.ForkingPickler, dataloader._mx_np.ndarray, patches)


def _replace_reducer(pickler: Any, kind: type, patches: Patches) -> None:
    reducers, ours = pickler._extra_reducers, on_first_call(".queues:reduce", __package__)
    previous, reducers[kind] = reducers[kind], ours
    patches.on_undo(lambda: reducers[kind] is ours and pickler.register(kind, previous))
