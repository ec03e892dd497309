"""Shrinks parallel interleaves, whose threads lie outside the private pool, and keeps their cycle length."""

from __future__ import annotations

import inspect
import threading
import weakref
from typing import TYPE_CHECKING, Any, Callable

from tensorflow.python.eager import context
from tensorflow.python.framework import ops, tensor_util
from tensorflow.python.ops import gen_dataset_ops
from tensorflow.python.util import compat

from safe_ml._fixes.thread_budget import FIX, dataset_graphs, demand
from safe_ml._fixes.thread_budget.dataset_graphs import Arguments
from safe_ml._fixes.thread_budget.reservations import RESERVATIONS, report_resize
from safe_ml._fixes.thread_budget.sizes import SPARE, USUAL_CALLS, Interleave, Room, fit_interleave

if TYPE_CHECKING:
    from safe_ml._limits.budget import Limits

_SEQUENTIAL_ARGUMENTS = inspect.signature(gen_dataset_ops.interleave_dataset).parameters
_ARGUMENTS_MARK = "_safe_ml_arguments"


class _Tracing(threading.local):
    interleaves: tuple[tuple[object, int], ...] = ()
    """For each interleave that is being built, its graph and how many inputs it holds open."""

    def copies(self) -> int:
        """How many copies of a dataset that is built now will be open at once."""
        here, copies = ops.get_default_graph(), 1
        for graph, inputs in self.interleaves:
            copies *= 1 if graph is here else inputs
        return copies


_tracing = _Tracing()
_added_ops: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def last_id_on_stock(graph: Any) -> int:
    """Old releases seed a random op with the number of ops before it, so our constants must not count."""
    return int(graph._next_id_counter) - _added_ops.get(graph, 0)


class Largest:
    """The most threads of any interleave built so far, which a dataset that cannot be seen into may hold."""

    threads = 0


def trace_inputs(interleave: Callable[..., Any], dataset: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in for ``Dataset.interleave``, so that the interleaves in its function divide the room."""
    outer = _tracing.interleaves
    with FIX.report.bookkeeping():
        given = {
            **dict(zip(("map_func", "cycle_length", "block_length", "num_parallel_calls"), args)),
            **kwargs,
        }
        cycle, calls = given.get("cycle_length"), given.get("num_parallel_calls")
        stock = demand.stock_interleave(
            cycle if isinstance(cycle, int) else demand.AUTOTUNE,
            calls if isinstance(calls, int) else 0,
            0,
            RESERVATIONS.limits().visible_cpus,
        )
        inputs = demand.cardinality(dataset._variant_tensor_attr) if RESERVATIONS.near_limits() else None
        _tracing.interleaves += (
            (ops.get_default_graph(), max(1, stock._replace(inputs=inputs).open_inputs())),
        )
    try:
        return interleave(dataset, *args, **kwargs)
    finally:
        _tracing.interleaves = outer


def build_to_fit(build: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stands in for the constructor of each of the parallel ops."""
    stock = plan = None
    given = dict(inspect.signature(build).bind(*args, **kwargs).arguments)
    with FIX.report.bookkeeping():
        stock, plan = _plan_arguments(given) or (None, None)
    if stock is None or plan is None:
        return build(*args, **kwargs)
    arguments = None
    with FIX.report.bookkeeping():
        arguments = _arguments(given)
    if plan != stock:
        # The default cycle length depends on the number of calls, so it has to be spelt out.
        changes = {"cycle_length": plan.cycle, "num_parallel_calls": plan.calls, "prefetch_input_elements": 0}
        given.update({name: value for name, value in changes.items() if name in given})
    graph = ops.get_default_graph()
    ops_on_stock = graph.version + 1
    if plan.calls:
        variant = build(**given)
    else:
        variant = gen_dataset_ops.interleave_dataset(
            **{name: value for name, value in given.items() if name in _SEQUENTIAL_ARGUMENTS}
        )
    if plan != stock and not context.executing_eagerly():
        _added_ops[graph] = _added_ops.get(graph, 0) + graph.version - ops_on_stock
    setattr(variant, demand.INTERLEAVE_MARK, plan)
    setattr(variant, _ARGUMENTS_MARK, arguments)
    Largest.threads = max(Largest.threads, plan.threads())
    return variant


def _arguments(given: dict[str, Any]) -> Arguments | None:
    names = [
        "cycle_length",
        "block_length",
        "buffer_output_elements",
        "prefetch_input_elements",
        "num_parallel_calls",
    ]
    if not given.keys() >= set(names):
        return None
    cycle, block, buffer, prefetch, calls = (demand.constant(given[name]) for name in names)
    deterministic, function = given.get("deterministic", "default"), given["f"].name
    return Arguments(cycle, block, buffer, prefetch, calls, deterministic.encode(), compat.as_str(function))


def asked_for(stages: list[Any]) -> dict[str, Arguments]:
    """The parallel interleaves among `stages` as the user made them, by the name of their function."""
    marks = (getattr(stage._variant_tensor_attr, _ARGUMENTS_MARK, None) for stage in stages)
    return {given.function: given for given in marks if given}


def _plan_arguments(given: dict[str, Any]) -> tuple[Interleave, Interleave] | None:
    limits = RESERVATIONS.limits()
    cycle = given["cycle_length"]
    sizes = [
        cycle,
        given.get("num_parallel_calls", cycle),
        given.get("prefetch_input_elements", demand.AUTOTUNE),
    ]
    if any(not isinstance(size, int) and tensor_util.constant_value(size) is None for size in sizes):
        return None
    stock = demand.stock_interleave(*sizes, limits.visible_cpus)  # type: ignore[call-arg]
    if not 0 < stock.calls <= stock.cycle or stock.prefetch < 0:  # TensorFlow has its own errors for these.
        return None
    limits, tasks = RESERVATIONS.near_limits() or (limits, limits.tasks)
    if tasks is None:
        return None
    body = demand.body_of([given["f"]])
    inputs = demand.cardinality(given["input_dataset"])
    stock = stock._replace(inner=body.threads, inputs=inputs, legacy="num_parallel_calls" not in given)
    room = RESERVATIONS.room(tasks)
    # Stock would also need a pool for the iterator, and may start with one call where it picks the number.
    is_explicit = demand.constant(sizes[1]) != demand.AUTOTUNE
    on_stock = (
        room.on_stock - limits.visible_cpus * demand.HAS_PRIVATE_POOLS + (0 if is_explicit else stock.calls)
    )
    room = room._replace(on_stock=min(on_stock, room.free - SPARE // 2)).split(_tracing.copies())
    may_wait = body.blocking_ops or body.passes_datasets
    needed_calls = stock.calls if is_explicit else USUAL_CALLS if may_wait else 2
    margin = max(SPARE // 2, _margin(limits) // _tracing.copies())
    plan = fit_interleave(stock, room, needed_calls=needed_calls, margin=margin)
    if plan != stock and "prefetch_input_elements" not in given:  # Before 2.2 the op has a fixed read-ahead.
        plan = stock if stock.threads() <= room.free - SPARE else stock.sequential()
    _report(stock, plan, is_explicit, limits)
    return stock, plan


def _margin(limits: Limits) -> int:
    """Return what a parallel interleave must leave free.

    A checkpoint loads only into the kind of op that wrote it, so the point at which an interleave
    turns sequential must stay put between releases: 16 free threads, beside an inter-op pool of at
    most 1/32 of the limit.
    """
    assert limits.tasks
    small_inter_op = max(2, min(limits.cpus, max(3, limits.tasks.ceiling // 32)))
    return max(SPARE, 2 * SPARE - max(0, RESERVATIONS.inter_op - small_inter_op))


def rebuild_to_fit(
    dataset: Any, room: Room, seen: int, hidden: int, limits: Limits
) -> tuple[Any, int] | None:
    """Copy an eager dataset with smaller interleaves. Return its tensor and their threads.

    Python sees `seen` interleaves, and there may be one more in each of `hidden` open datasets.
    Return None if nothing shrinks or TensorFlow cannot copy it. The caller rules out datasets
    that hold resources, because the copy would get a snapshot of each.
    """
    graph = dataset_graphs.to_graph(dataset._variant_tensor)
    # Resources that are found only now were inside a captured dataset or an element.
    if graph is None or dataset_graphs.holds_mutable_resources(graph):
        return None
    functions = {function.signature.name: function for function in graph.library.function}
    parallel = [node for node in graph.node if node.op == dataset_graphs.PARALLEL_OP]
    at_once = max(1, seen + (hidden if len(parallel) > seen else 0))
    changed, largest, room = False, 0, room.split(at_once)
    for node in parallel:
        given = dataset_graphs.arguments_of(graph, node)
        if given is None:
            continue
        inner = demand.background_threads([each.op for each in functions[given.function].node_def])
        stock = demand.stock_interleave(given.cycle, given.calls, given.prefetch, limits.visible_cpus)
        stock = stock._replace(inner=inner)
        plan = fit_interleave(stock, room, needed_calls=max(2, given.calls), margin=0)
        largest = max(largest, plan.threads())
        if plan != stock:
            _report(stock, plan, given.calls != demand.AUTOTUNE, limits)
            changed = True
            dataset_graphs.respecify(
                graph, node, given._replace(cycle=plan.cycle, prefetch=0, calls=plan.calls)
            )
    if not changed:
        return None
    with ops.colocate_with(dataset._variant_tensor):
        return dataset_graphs.from_graph(graph), at_once * largest


def _report(stock: Interleave, plan: Interleave, calls_are_explicit: bool, limits: Limits) -> None:
    if plan == stock:
        return
    report_resize("a parallel interleave", stock.threads(), plan.threads(), limits)
    if not plan.calls:
        FIX.report.warn(
            f"a parallel interleave with a cycle length of {plan.cycle} does not fit the thread limit, so it "
            "runs sequentially. The order is the same until an input raises an error: if that is ignored, "
            "the order differs from there on. Stock TensorFlow cannot load a checkpoint of its iterator. "
            "Raise the limit or lower the cycle length to avoid this."
        )
    elif calls_are_explicit and plan.calls < stock.calls:
        FIX.report.warn(
            f"an interleave's num_parallel_calls={stock.calls} does not fit the thread limit, so it "
            f"makes {plan.calls} calls at a time, in the same order."
        )
