"""Under a task limit, sizes every iterator as it is made.

Every route (eager, ``tf.function``, Keras, distributed, sessions) ends in one of a few ops. The
size goes on the tensor handed to that op, so the user's dataset, and what is saved of it, stay
as they were.
"""

from __future__ import annotations

import gc
import multiprocessing
import weakref
from typing import TYPE_CHECKING, Any, Callable

from tensorflow.python.eager import context
from tensorflow.python.framework import ops
from tensorflow.python.ops import gen_dataset_ops, gen_experimental_dataset_ops

from safe_ml._core.imports import is_being_imported
from safe_ml._fixes.thread_budget import FIX, demand, interleave, pipelines
from safe_ml._fixes.thread_budget.reservations import RESERVATIONS, report_resize

if TYPE_CHECKING:
    from safe_ml._core.patches import Patches

_by_variant: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_with_options: weakref.WeakSet[Any] = weakref.WeakSet()


def install(dataset_ops: Any, patches: Patches) -> None:
    patches.wrap(dataset_ops.DatasetV2, "__init__", _construct_and_track)
    patches.wrap(dataset_ops.DatasetV2, "interleave", interleave.trace_inputs)
    patches.wrap(dataset_ops.DatasetV1, "_make_one_shot_iterator", _one_shot)
    for name, around in _OPS.items():
        for module in (gen_dataset_ops, gen_experimental_dataset_ops):
            if hasattr(module, name):
                patches.wrap(module, name, around)
    if not is_being_imported("tensorflow"):
        for candidate in gc.get_objects():
            if dataset_ops.DatasetV2 in type(candidate).__mro__ and "_graph_attr" in vars(candidate):
                _track(candidate)


def snapshot(construct: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """By default there is a shard, and a thread to write it, for each CPU.

    The default reader takes from all shards in turn, so their number does not show in the order.
    """
    with FIX.report.bookkeeping():
        near = RESERVATIONS.near_limits()
        is_default = getattr(kwargs.get("shard_func"), "__module__", "").startswith("tensorflow.")
        if near and is_default and kwargs.get("reader_func") is None:
            room, stock = RESERVATIONS.room(near[1]), multiprocessing.cpu_count()
            shards = max(1, room.spare // 2)
            if shards < stock and room.on_stock < 2 * stock:
                kwargs["shard_func"] = lambda index, _: index % shards
                kwargs["shard_func"].autograph_info__ = None  # So that AutoGraph does not convert it.
                report_resize("a snapshot's writers", stock, shards, near[0])
    construct(*args, **kwargs)


def _construct_and_track(construct: Callable[..., None], dataset: Any, *args: Any, **kwargs: Any) -> None:
    construct(dataset, *args, **kwargs)
    with FIX.report.bookkeeping():
        _track(dataset)


def _track(dataset: Any) -> None:
    _by_variant.setdefault(id(vars(dataset)["_variant_tensor_attr"]), dataset)
    if demand.HAS_PRIVATE_POOLS and demand.kind_of(dataset) == "OptionsDataset":
        _with_options.add(dataset)


def _initialise(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if len(args) >= 2:
        RESERVATIONS.release(args[1])  # Initialising it again replaces its threads.
        args = (_sized_variant(args[0], args[1]), *args[1:])
    return op(*args, **kwargs)


def _consume(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if args:
        args = (_sized_variant(args[0], None), *args[1:])
    return op(*args, **kwargs)


def _one_shot(make: Callable[[Any], Any], dataset: Any) -> Any:
    """In a graph this route builds its iterator inside the kernel, from a function."""
    if context.executing_eagerly() or dataset._graph is not ops.get_default_graph():
        return make(dataset)
    plan = _plan(dataset)
    iterator = make(pipelines.as_dataset(dataset, plan) if plan else dataset)
    if plan:
        RESERVATIONS.reserve(iterator._iterator_resource, plan.threads._replace(certain=0))
    return iterator


def _sized_variant(variant: Any, iterator: Any) -> Any:
    dataset = _by_variant.get(id(variant))
    plan = None if dataset is None else _plan(dataset)
    if dataset is None or plan is None:
        return variant
    with FIX.report.bookkeeping():
        if iterator is not None:
            threads = plan.threads if context.executing_eagerly() else plan.threads._replace(certain=0)
            RESERVATIONS.reserve(iterator, threads, pipelines.traced_function())
        if plan.pool is not None:
            from tensorflow.core.framework.dataset_options_pb2 import Options

            options = Options(threading_options={"private_threadpool_size": plan.pool})
            if plan.drop_autotuner:
                options.autotune_options.enabled = False
            with ops.colocate_with(variant):
                serialized = options.SerializeToString()
                return gen_dataset_ops.options_dataset(plan.variant, serialized, **dataset._flat_structure)
    return plan.variant


def _plan(dataset: Any) -> pipelines.Plan | None:
    near = plan = None
    with FIX.report.bookkeeping():
        near = RESERVATIONS.near_limits()
        if near:
            plan = pipelines.plan(dataset, *near, _largest_users_pool)
    if near and plan:
        pipelines.refuse_if_hopeless(plan.threads, *near)
    return plan


def _largest_users_pool() -> int | None:
    pools = [pipelines.users_pool(each, [each], demand.Demand()) for each in list(_with_options)]
    return max((pool for pool in pools if pool is not None), default=None)


_OPS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["make_iterator", "multi_device_iterator_init"], _initialise),
    **dict.fromkeys(["reduce_dataset", "dataset_to_tf_record", "save_dataset"], _consume),
    **{
        f"parallel_interleave_dataset{version}": interleave.build_to_fit
        for version in ("", "_v2", "_v3", "_v4")
    },
    "legacy_parallel_interleave_dataset_v2": interleave.build_to_fit,
}
