"""Wraps Keras's enqueuers, its data adapters, and the calls that use them."""

from __future__ import annotations

import multiprocessing
from functools import partial
from typing import Any, Callable

from safe_ml._core.fix import NotNeeded, Unsupported, require_linux
from safe_ml._core.imports import check_names
from safe_ml._core.patches import Args, Kwargs, Original, Patches, argument
from safe_ml._fixes.keras_workers import FIX, failed_calls

_CALLS = ("fit", "evaluate", "predict")
# Each class, and whether it reads a stream.
_ENQUEUERS = {"OrderedEnqueuer": False, "GeneratorEnqueuer": True}


def supervise_pools(module: Any, patches: Patches) -> None:
    if not any(hasattr(module, name) for name in _ENQUEUERS):
        raise NotNeeded("this Keras makes no batches in a multiprocessing pool")
    require_linux()
    if not hasattr(module, "init_pool_generator"):
        raise Unsupported("this Keras starts its workers in a way that the fix does not know")
    for name, is_stream in _ENQUEUERS.items():
        enqueuer_class = getattr(module, name, None)
        if enqueuer_class:
            check_names(module, ["_SHARED_SEQUENCES", f"{name}._run", f"{name}._get_executor_init"])
            patches.wrap(enqueuer_class, "__init__", partial(failed_calls.construct_enqueuer, module))
            patches.wrap(enqueuer_class, "_run", failed_calls.run_feeder)
            patches.wrap(enqueuer_class, "_get_executor_init", partial(_choose_pool, module, is_stream))


def watch_calls(module: Any, patches: Patches) -> None:
    require_linux()
    check_names(module, ["Model"])
    # Where the *_generator methods exist they may not go through the others.
    for name in (*_CALLS, *(name + "_generator" for name in _CALLS)):
        if hasattr(module.Model, name):
            patches.wrap(module.Model, name, failed_calls.stop_workers_on_error)


def watch_adapters(module: Any, patches: Patches) -> None:
    """In Keras 2 and early Keras 3 an adapter makes its enqueuers later, on one of tf.data's threads."""
    require_linux()
    for class_name in ("GeneratorDataAdapter", "KerasSequenceAdapter", "PyDatasetAdapter"):
        adapter_class: Any = getattr(module, class_name, None)
        for name in ("_handle_multiprocessing", "_make_multiprocessed_generator_fn"):
            if hasattr(adapter_class, name):
                patches.wrap(adapter_class, "__init__", failed_calls.construct_adapter)
                patches.wrap(adapter_class, name, failed_calls.carry_call_over)


def _choose_pool(
    module: Any, is_stream: bool, stock: Original, args: Args, kwargs: Kwargs
) -> Callable[[Any], Any]:
    open_stock_pool = stock(*args, **kwargs)
    workers, seed = argument(args, kwargs, 1, "workers"), getattr(args[0], "random_seed", None)

    def open_pool(datasets: Any) -> Any:
        pool = None
        with FIX.report.bookkeeping():
            pool = _supervised_pool(module, workers, is_stream, datasets, seed)
        return pool or open_stock_pool(datasets)

    return open_pool


def _supervised_pool(module: Any, workers: int, is_stream: bool, datasets: Any, seed: Any) -> Any:
    from safe_ml._fixes.keras_workers.job import CallJob
    from safe_ml._fixes.keras_workers.pool_adapter import PoolAdapter

    pool_class = module.get_pool_class(True) if hasattr(module, "get_pool_class") else multiprocessing.Pool
    context = getattr(pool_class, "__self__", None)
    if context is None or workers < 1:  # Keras has been told to use threads, or is about to raise.
        return None
    initializer = partial(module.init_pool_generator, datasets, seed)
    pool = PoolAdapter(workers, CallJob(context, initializer, is_stream=is_stream))
    if hasattr(module, "_DATA_POOLS"):
        module._DATA_POOLS.add(pool)
    return pool
