"""Sizes one dataset's threads. `limit_threads` and the patch both come here."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from tensorflow.python.data.ops import dataset_ops
from tensorflow.python.eager import context
from tensorflow.python.framework import ops, versions

from safe_ml._core.versions import parse_version
from safe_ml._fixes.thread_budget import demand, interleave
from safe_ml._fixes.thread_budget.reservations import RESERVATIONS, no_room, warn_if_too_large
from safe_ml._fixes.thread_budget.sizes import SPARE, Room, pool_sizes, private_pool

if TYPE_CHECKING:
    from safe_ml._limits.budget import Limits

_Dataset = TypeVar("_Dataset")

# Older releases have other interleave ops and other defaults, so their pipelines are left alone.
IS_SUPPORTED = parse_version(versions.__version__) >= (2, 5)
# Before this method came, in 2.6, iterators had no pool of their own.
HAS_PRIVATE_POOLS = hasattr(dataset_ops.DatasetV2, "_apply_debug_options")
# The autotuner's thread, and a prefetch that TensorFlow adds unless the last stage has one.
_THREADS_OF_EVERY_ITERATOR = 2
_POOL_MARK = "_safe_ml_pool"


class Sized(NamedTuple):
    variant: Any
    """The tensor to iterate: the dataset's own, or a copy with smaller interleaves."""
    pool: int | None
    """The private pool's size, or None to leave it alone."""
    demand: demand.Demand
    threads: int


def limit_threads(dataset: _Dataset) -> _Dataset:
    """Return a dataset with the same elements, in the same order, whose threads fit the limits.

    Call it last, just before iterating. A ``private_threadpool_size`` that you set stands, and
    with no limit in force the dataset itself comes back.

    Raises:
        RuntimeError: Even the smallest pool cannot fit.
    """
    if not isinstance(dataset, dataset_ops.DatasetV2):
        raise TypeError(f"limit_threads takes a tf.data.Dataset, not {type(dataset).__name__}")
    if not IS_SUPPORTED:
        return dataset
    limits = RESERVATIONS.limits(fresh=True)
    needs = demand.demand_of(dataset, limits.visible_cpus)
    if needs.opaque:  # Nothing is known of it, so assume that it waits.
        needs = needs._replace(autotuned=1)
    return limited(dataset, size(dataset, needs, users_pool(dataset, needs), limits))  # type: ignore[no-any-return]


# AutoGraph takes this attribute to mean that a function needs no conversion.
limit_threads.autograph_info__ = None  # type: ignore[attr-defined]


def limited(dataset: Any, sized: Sized) -> Any:
    """Return the Python dataset for a sizing, which holds its threads in the reservations while it lives."""
    result = dataset
    if sized.variant is not dataset._variant_tensor:
        result = _Rebuilt(dataset, sized.variant)
        if isinstance(dataset, dataset_ops.DatasetV1):
            result = dataset_ops.DatasetV1Adapter(result)
    if sized.pool is not None:
        options = type(dataset._options_attr)()
        options.threading.private_threadpool_size = sized.pool
        result = result.with_options(options)
    if result is not dataset:
        vars(result).update({demand.DEMAND_MARK: sized.demand, _POOL_MARK: sized.pool})
        RESERVATIONS.reserve(result, sized.threads, traced_function())
    return result


class _Rebuilt(dataset_ops.UnaryUnchangedStructureDataset):  # type: ignore[misc]
    """Keeps the original alive, because that owns the Python functions which the copy calls."""


def traced_function() -> Any:
    """Return the graph of the function that is being traced, if one is."""
    return ops.get_default_graph() if ops.inside_function() else None


def users_pool(dataset: Any, needs: demand.Demand) -> int | None:
    """Return the ``private_threadpool_size`` that the user set, if Python can see one."""
    if not HAS_PRIVATE_POOLS:
        return None
    options = dataset.options() if needs.opaque and context.executing_eagerly() else dataset._options_attr
    pool: int | None = options.threading.private_threadpool_size
    if pool is not None and any(vars(stage).get(_POOL_MARK) == pool for stage in demand.stages(dataset)):
        return None
    return pool


def size(dataset: Any, needs: demand.Demand, explicit_pool: int | None, limits: Limits) -> Sized:
    visible, tasks = limits.visible_cpus, limits.tasks
    variant, room = dataset._variant_tensor, None
    outside_pool = max(_THREADS_OF_EVERY_ITERATOR, 1 + needs.background) + needs.interleaving
    if tasks:
        for stage in demand.stages(dataset):
            RESERVATIONS.release(stage)  # An earlier limit_threads counted these same threads.
        room = RESERVATIONS.room(tasks, traced_function())
        rebuilt = _smaller_interleaves(dataset, needs, room, visible)
        if rebuilt:
            variant, saved = rebuilt
            needs, outside_pool = (
                needs._replace(interleaving=needs.interleaving - saved),
                outside_pool - saved,
            )
        # A graph may run later or elsewhere, so only an eager iterator is sure not to fit.
        if outside_pool + 2 > room.free and context.executing_eagerly():
            what = f"with {room.iterators} already alive, one more tf.data iterator"
            raise no_room(what, outside_pool + 2, room.free, tasks)
        room = room._replace(free=room.free - outside_pool)
    if explicit_pool is not None:
        pool = max(0, explicit_pool or visible)
        if tasks and room:
            warn_if_too_large(f"private_threadpool_size={explicit_pool}", pool, room.free, tasks)
        return Sized(variant, None, needs, outside_pool + pool)
    if not HAS_PRIVATE_POOLS:
        return Sized(variant, None, needs, outside_pool)
    computing = pool_sizes(limits).data
    if room and getattr(traced_function(), "name", "").startswith("Dataset_"):
        # Inside another dataset's function, one of these iterators can run on each of its threads.
        room = room.split(2 * computing)
    pool = private_pool(computing, needs.waiting, bool(needs.autotuned), visible, room)
    return Sized(variant, pool if pool < visible else None, needs, outside_pool + pool)


def _smaller_interleaves(
    dataset: Any, needs: demand.Demand, room: Room, visible: int
) -> tuple[Any, int] | None:
    if not needs.interleaving or needs.interleaving <= room.surplus() - SPARE:
        return None
    if needs.resources or needs.opaque or not context.executing_eagerly():
        return None
    return interleave.rebuild_to_fit(dataset, room, visible)
