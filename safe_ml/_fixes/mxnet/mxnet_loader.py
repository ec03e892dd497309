"""mxnet-loader: supervised workers behind Gluon's DataLoader, and arrays that survive the trip."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, Callable

from safe_ml._core.fix import After, Fix, NotNeeded, Symptom

if TYPE_CHECKING:
    from safe_ml._core.fix import Versions
    from safe_ml._core.patches import Patches


def _deferred(module: str, function: str) -> Callable[..., Any]:
    """The implementation needs all of MXNet, and the hook runs in the middle of its import."""
    path = f"safe_ml._fixes.mxnet.{module}"

    def call(*args: Any, **kwargs: Any) -> Any:
        return getattr(__import__(path, fromlist=[function]), function)(*args, **kwargs)

    return call


def _apply(dataloader: Any, patches: Patches) -> None:
    if sys.platform != "linux":
        raise NotNeeded("it applies to Linux only")
    loader = dataloader.DataLoader
    begin_epoch = _deferred("crew", "begin_epoch")
    patches.wrap(loader, "__init__", _deferred("crew", "construct"))
    patches.wrap(loader, "_prefetch_iter" if hasattr(loader, "_prefetch_iter") else "__iter__", begin_epoch)
    if hasattr(dataloader, "DataLoaderV1"):
        patches.wrap(dataloader.DataLoaderV1, "__iter__", begin_epoch)

    reader = sys.modules["mxnet.recordio"].MXIndexedRecordIO
    patches.wrap(reader, "read_idx", _deferred("records", "read_exclusively"))

    array = dataloader.nd.NDArray
    patches.wrap(array, "_to_shared_mem", _deferred("queues", "to_shared_mem"))
    _replace_reducer(dataloader.ForkingPickler, array, patches)
    if hasattr(dataloader, "reduce_np_ndarray"):
        _replace_reducer(dataloader.ForkingPickler, dataloader._mx_np.ndarray, patches)


def _replace_reducer(pickler: Any, kind: type, patches: Patches) -> None:
    reducers, ours = pickler._extra_reducers, _deferred("queues", "reduce")
    previous, reducers[kind] = reducers[kind], ours
    patches.on_undo(lambda: reducers[kind] is ours and pickler.register(kind, previous))


def _risk(versions: Versions) -> str | None:
    if versions.get("mxnet"):
        return "a DataLoader with workers can run out of descriptors, hang, or deliver wrong data"
    return None


FIX = Fix(
    "mxnet-loader",
    frameworks=["mxnet"],
    hooks=[After("mxnet.gluon.data.dataloader", _apply)],
    cause="DataLoader sends each array on a descriptor of its own, and nothing watches its workers.",
    remedy="Sends batches through a few reused blocks of memory, from workers that are replaced if they die.",
    affected="MXNet 1.2.0 and 1.9.1",
    symptoms=[
        Symptom(
            "`OSError: [Errno 9] Bad file descriptor` in `reduce_ndarray`",
            r"OSError: \[Errno 9\] Bad file descriptor",
            near=r"reduce_ndarray|DupFd|resource_sharer",
        ),
        Symptom(
            "`RuntimeError: received 0 items of ancdata`",
            r"received 0 items of ancdata",
            near=r"rebuild_(np_)?ndarray|mxnet[/\\]|resource_sharer",
        ),
        Symptom("`Worker timed out after 120 seconds`", r"Worker timed out after [\d.]+ seconds"),
        Symptom(
            "`Failed to open shared memory. shm_open failed with error Too many open files`",
            r"Failed to (open|map) shared memory",
        ),
        Symptom("A batch holds the wrong rows or records, or an epoch ends early, with no error"),
    ],
    risk=_risk,
)
