"""Plans the threads of one iterator. `limit_threads` and the patch both come here."""

from __future__ import annotations

import gc
import threading
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

from tensorflow.python.data.ops import dataset_ops
from tensorflow.python.eager import context
from tensorflow.python.framework import ops

from safe_ml._fixes.thread_budget import FIX, demand, interleave
from safe_ml._fixes.thread_budget.reservations import (
    RESERVATIONS,
    Threads,
    no_room,
    report_resize,
    warn_if_too_large,
)
from safe_ml._fixes.thread_budget.sizes import SPARE, Room, private_pool

if TYPE_CHECKING:
    from safe_ml._limits.budget import Limits, TaskLimit

_POOL_MARK = "_safe_ml_pool"
# A program that holds this many iterators probably holds many more.
_MANY_ITERATORS = 4


class Plan(NamedTuple):
    variant: Any
    """The tensor to iterate: the dataset's own, or a copy with smaller interleaves."""
    pool: int | None
    """The private pool's size, or None to leave it alone."""
    drop_autotuner: bool
    needs: demand.Demand
    threads: Threads
    stages: list[Any]


class _Rebuilt(dataset_ops.UnaryUnchangedStructureDataset):  # type: ignore[misc]
    """Keeps the original alive, because that owns the Python functions which the copy calls."""


def traced_function() -> Any:
    """Return the graph of the function that is being traced, if one is."""
    return ops.get_default_graph() if ops.inside_function() else None


def plan(
    dataset: Any,
    limits: Limits,
    tasks: TaskLimit,
    hidden_pool: Callable[[], int | None] = lambda: None,
    *,
    asked_to_shrink: bool = False,
) -> Plan:
    """`hidden_pool` gives the largest ``private_threadpool_size`` that a function's argument may carry."""
    visible, eager = limits.visible_cpus, context.executing_eagerly()
    stages = list(demand.stages(dataset))
    for stage in stages:
        RESERVATIONS.release(stage)  # An earlier limit_threads counted these same threads.
    needs = demand.demand_of(stages, visible)
    room = RESERVATIONS.room(tasks, traced_function())
    if (
        eager
        and room.iterators
        and (needs.interleaving or needs.hidden)
        and room.free < needs.interleaving + 2 * SPARE
    ):
        _free_unreachable_iterators()
        room = RESERVATIONS.room(tasks)
    if asked_to_shrink:  # Stock's sizes are then kept only if they leave room for other iterators.
        room = room._replace(on_stock=room.on_stock // 2)
    drop_autotuner = not asked_to_shrink and _is_better_without_autotuner(dataset, needs, room, visible)
    # The autotuner's thread, and a prefetch that it adds unless the last stage is one.
    background = needs.background + (
        0 if drop_autotuner else 2 - (demand.kind_of(dataset) == "PrefetchDataset")
    )
    variant, needs = _fit_interleaves(dataset, needs, room.less(background), limits)
    outside = background + needs.interleaving
    certain = needs.background + needs.certain + (not drop_autotuner)
    if not demand.HAS_PRIVATE_POOLS:
        return Plan(variant, None, False, needs, Threads(outside, certain), stages)
    # The estimate must not starve the pool, because calls that wait for each other would hang.
    stock_may_fit = visible <= min(room.on_stock - certain, room.free - outside - SPARE)
    room = room.less(min(outside, max(certain, room.free * 2 // 3)))
    if stock_may_fit:
        room = room._replace(on_stock=max(room.on_stock, visible))
    explicit = users_pool(dataset, stages, needs)
    if explicit is not None:
        size = max(0, explicit or visible)
        warn_if_too_large(f"private_threadpool_size={explicit}", size, tasks.headroom(), tasks)
        return Plan(variant, None, False, needs, Threads(outside + size, certain + size), stages)
    if getattr(traced_function(), "name", "").startswith("Dataset_"):
        # Inside another dataset's function, each of that one's threads can run a copy of this iterator.
        room = room.split(SPARE)._replace(spare=0)
    size = private_pool(visible, limits.cpus, None if needs.unbounded else needs.waiting, room)
    carried = hidden_pool() if needs.hidden and not eager else None
    if carried is not None:
        # Our option would replace the user's, so it must be no smaller.
        size = max(size, carried or visible)
    if size < visible:
        report_resize("an iterator's pool", visible, size, limits)
        if size < min(needs.waiting, visible) and not needs.generators:
            FIX.report.warn(
                f"a tf.data pipeline can make {needs.waiting} blocking calls at once, but the {tasks.source} "
                f"leaves it fewer threads. If they wait for each other, it will hang; {tasks.remedy}."
            )
    threads = Threads(outside + size, certain + size, max(0, visible - size))
    return Plan(variant, size if size < visible else None, drop_autotuner, needs, threads, stages)


def refuse_if_hopeless(threads: Threads, limits: Limits, tasks: TaskLimit) -> None:
    """A graph may run later or elsewhere, so only an eager iterator is sure not to fit."""
    # The graph optimizer starts a few threads for a moment as each iterator is made.
    needed = threads.certain + (SPARE if RESERVATIONS.room(tasks).iterators >= _MANY_ITERATORS else 1)
    if not context.executing_eagerly() or needed <= RESERVATIONS.certain_room(tasks):
        return
    _free_unreachable_iterators()
    tasks = RESERVATIONS.limits(fresh=True).tasks or tasks
    room, free = RESERVATIONS.room(tasks), RESERVATIONS.certain_room(tasks)
    # Stock makes this iterator too if its pool fits, and the program may never read it.
    if needed > free and room.on_stock < limits.visible_cpus * demand.HAS_PRIVATE_POOLS:
        raise no_room(f"with {room.iterators} already alive, one more tf.data iterator", needed, free, tasks)


def as_dataset(dataset: Any, planned: Plan) -> Any:
    """Return the Python dataset for a plan. Its threads count as used while it lives."""
    result = dataset
    if planned.variant is not dataset._variant_tensor:
        result = _Rebuilt(dataset, planned.variant)
        if isinstance(dataset, dataset_ops.DatasetV1):
            result = dataset_ops.DatasetV1Adapter(result)
    if planned.pool is not None:
        options = type(dataset._options_attr)()
        options.threading.private_threadpool_size = planned.pool
        result = result.with_options(options)
    if result is not dataset:
        vars(result).update({demand.DEMAND_MARK: planned.needs, _POOL_MARK: planned.pool})
        RESERVATIONS.reserve(result, planned.threads._replace(certain=0), traced_function())
    return result


def _fit_interleaves(
    dataset: Any, needs: demand.Demand, room: Room, limits: Limits
) -> tuple[Any, demand.Demand]:
    """An interleave was sized as it was built, but not for the other iterators that are alive now."""
    hidden = needs.hidden if interleave.Largest.threads else 0
    threads = needs.interleaving + hidden * interleave.Largest.threads
    fits = threads <= max(room.free - SPARE // 2, room.on_stock)
    if (
        not (needs.interleaves or hidden)
        or fits
        or needs.resources
        or not context.executing_eagerly()
        or demand.VERSION < (2, 3)
    ):
        return dataset._variant_tensor, needs
    rebuilt = interleave.rebuild_to_fit(
        dataset, room.less(min(2 * SPARE, room.free // 4)), needs.interleaves, hidden, limits
    )
    if rebuilt is None:
        return dataset._variant_tensor, needs
    return rebuilt[0], needs._replace(interleaving=rebuilt[1], certain=0)


def _free_unreachable_iterators() -> None:
    """Those that only a cycle holds still have their threads. On one of those threads, this would hang."""
    if threading.get_ident() == threading.main_thread().ident:
        gc.collect()


def users_pool(dataset: Any, stages: list[Any], needs: demand.Demand) -> int | None:
    """Return the ``private_threadpool_size`` that the user set, if Python can see one."""
    options = dataset.options() if needs.hidden and context.executing_eagerly() else dataset._options_attr
    pool: int | None = options.threading.private_threadpool_size
    return None if any(vars(stage).get(_POOL_MARK) == pool for stage in stages) else pool


def _is_better_without_autotuner(dataset: Any, needs: demand.Demand, room: Room, visible: int) -> bool:
    """Besides costing a thread, the autotuner can miss its cancellation when CPUs are scarce.

    It then delays the iterator's destruction by up to the iterator's age, which compounds over many.
    Turning it off must not change what a checkpoint holds, and a generator allows no checkpoint.
    """
    autotune = getattr(dataset._options_attr, "autotune", None) if demand.HAS_PRIVATE_POOLS else None
    if autotune is None or autotune != type(autotune)() or visible <= min(room.spare, room.on_stock):
        return False
    if needs.generators:
        return room.iterators >= _MANY_ITERATORS and room.on_stock < visible and not needs.unbounded
    return not needs.tunable and demand.kind_of(dataset) == "PrefetchDataset"
