"""Sizes every iterator as it is made.

Every route (eager, ``tf.function``, Keras, distributed, sessions) ends in one of a few ops. The
size goes on the tensor handed to that op, so the user's dataset, and what is saved of it, stay
as they were.
"""

from __future__ import annotations

import gc
import weakref
from typing import TYPE_CHECKING, Any, Callable

from tensorflow.core.framework.dataset_options_pb2 import Options
from tensorflow.python.data.ops import dataset_ops
from tensorflow.python.eager import context
from tensorflow.python.framework import ops
from tensorflow.python.ops import gen_dataset_ops, gen_experimental_dataset_ops

from safe_ml._core.imports import is_being_imported
from safe_ml._fixes.thread_budget import api, demand, interleave
from safe_ml._fixes.thread_budget.reservations import RESERVATIONS, is_ample

if TYPE_CHECKING:
    from safe_ml._core.patches import Patches

_by_variant: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
# The stages that a dataset known only as a tensor might contain.
_telling_stages: weakref.WeakSet[Any] = weakref.WeakSet()


def install(patches: Patches) -> None:
    patches.wrap(dataset_ops.DatasetV2, "__init__", _construct_and_track)
    if not is_being_imported("tensorflow"):
        for candidate in gc.get_objects():
            if dataset_ops.DatasetV2 in type(candidate).__mro__ and "_options_attr" in vars(candidate):
                _track(candidate)
    patches.wrap(gen_dataset_ops, "parallel_interleave_dataset_v4", interleave.build_to_fit)
    patches.wrap(dataset_ops.DatasetV1, "_make_one_shot_iterator", _one_shot)
    for name in ("make_iterator", "multi_device_iterator_init"):
        patches.wrap(gen_dataset_ops, name, _initialise)
    patches.wrap(gen_dataset_ops, "reduce_dataset", _consume)
    for name in ("dataset_to_tf_record", "save_dataset"):
        patches.wrap(gen_experimental_dataset_ops, name, _consume)


def _construct_and_track(construct: Callable[..., None], dataset: Any, *args: Any, **kwargs: Any) -> None:
    construct(dataset, *args, **kwargs)
    _track(dataset)


def _track(dataset: Any) -> None:
    fields = vars(dataset)
    _by_variant.setdefault(id(fields["_variant_tensor_attr"]), dataset)
    if "_map_func" in fields or type(dataset).__name__ == "_OptionsDataset":
        _telling_stages.add(dataset)


def _initialise(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if len(args) < 2:
        return op(*args, **kwargs)
    variant, iterator, *rest = args
    return op(_sized_variant(variant, iterator), iterator, *rest, **kwargs)


def _consume(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if args:
        args = (_sized_variant(args[0], None), *args[1:])
    return op(*args, **kwargs)


def _one_shot(make: Callable[[Any], Any], dataset: Any) -> Any:
    """In a graph this route builds its iterator inside the kernel, from a function."""
    if context.executing_eagerly() or dataset._graph is not ops.get_default_graph():
        return make(dataset)
    sized = _size(dataset)
    iterator = make(api.limited(dataset, sized) if sized else dataset)
    if sized:
        RESERVATIONS.reserve(iterator._iterator_resource, sized.threads)
    return iterator


def _sized_variant(variant: Any, iterator: Any) -> Any:
    dataset = _by_variant.get(id(variant))
    if iterator is not None:
        RESERVATIONS.release(iterator)  # Initialising it again replaces its threads.
    sized = None if dataset is None else _size(dataset)
    if dataset is None or sized is None:
        return variant
    if iterator is not None:
        RESERVATIONS.reserve(iterator, sized.threads, api.traced_function())
    if sized.pool is None:
        return sized.variant
    options = Options(threading_options={"private_threadpool_size": sized.pool})
    if demand.has_nothing_to_tune(dataset):
        # Besides costing a thread, an idle autotuner can miss its cancellation when CPUs are
        # scarce, and then holds up the iterator's destruction for up to a minute.
        options.autotune_options.enabled = False
    serialized = options.SerializeToString()
    with ops.colocate_with(variant):
        return gen_dataset_ops.options_dataset(sized.variant, serialized, **dataset._flat_structure)


def _size(dataset: Any) -> api.Sized | None:
    limits = RESERVATIONS.limits()
    if limits.cpus >= limits.visible_cpus and is_ample(limits):
        return None
    needs = demand.demand_of(dataset, limits.visible_cpus)
    explicit_pool = api.users_pool(dataset, needs)
    if needs.opaque:
        needs = _with_worst_case(needs, limits.visible_cpus)
        if explicit_pool is None and not context.executing_eagerly():
            pool = _largest_explicit_pool()
            if pool is not None:
                # The tensor may carry that setting or none, and the setting serves both.
                return api.size(dataset, needs, pool, limits)._replace(pool=pool)
    return api.size(dataset, needs, explicit_pool, limits)


def _with_worst_case(needs: demand.Demand, visible_cpus: int) -> demand.Demand:
    """Assume that an opaque source holds the most demanding stage that exists in this process."""
    known = [demand.stage_demand(stage, visible_cpus) for stage in list(_telling_stages)]
    return needs._replace(
        waiting=needs.waiting + max((each.waiting for each in known), default=0),
        autotuned=needs.autotuned + max((each.autotuned for each in known), default=0),
    )


def _largest_explicit_pool() -> int | None:
    pools = [api.users_pool(stage, demand.Demand()) for stage in list(_telling_stages)]
    return max((pool for pool in pools if pool is not None), default=None)
