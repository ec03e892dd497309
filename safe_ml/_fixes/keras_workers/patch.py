"""Wraps Keras's enqueuers, its data adapters, and the calls that use them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from safe_ml._core.fix import NotNeeded
from safe_ml._fixes.keras_workers import enqueuers

if TYPE_CHECKING:
    from safe_ml._core.patches import Patches


_CALLS = ("fit", "evaluate", "predict")


def supervise_pools(module: Any, patches: Patches) -> None:
    if not hasattr(module, "init_pool_generator"):
        raise NotNeeded("this Keras makes no batches in a multiprocessing pool")
    enqueuers.supervise(module, patches)


def watch_calls(module: Any, patches: Patches) -> None:
    # Where the *_generator methods exist they may not go through the others.
    for name in (*_CALLS, *(name + "_generator" for name in _CALLS)):
        if hasattr(module.Model, name):
            patches.wrap(module.Model, name, enqueuers.stop_workers_on_error)


def watch_adapters(module: Any, patches: Patches) -> None:
    for name in ("GeneratorDataAdapter", "KerasSequenceAdapter", "PyDatasetAdapter"):
        enqueuers.follow_adapter(getattr(module, name, None), patches)
