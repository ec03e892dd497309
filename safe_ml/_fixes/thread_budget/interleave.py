"""Shrinks parallel interleaves, whose threads lie outside the private pool, and keeps their cycle length."""

from __future__ import annotations

import inspect
import threading
from typing import TYPE_CHECKING, Any, Callable

from tensorflow.core.framework import graph_pb2
from tensorflow.python.framework import errors, ops, tensor_util
from tensorflow.python.ops import gen_dataset_ops, gen_experimental_dataset_ops

from safe_ml._fixes.thread_budget import FIX, demand
from safe_ml._fixes.thread_budget.reservations import RESERVATIONS, report_resize
from safe_ml._fixes.thread_budget.sizes import SPARE, Interleave, Room, fit_interleave

if TYPE_CHECKING:
    from safe_ml._limits.budget import Limits

_IGNORE_EXTERNAL_STATE = 1
_SEQUENTIAL_ARGUMENTS = inspect.signature(gen_dataset_ops.interleave_dataset).parameters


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
    if plan != stock:
        # The default cycle length depends on the number of calls, so it has to be spelt out.
        changes = {"cycle_length": plan.cycle, "num_parallel_calls": plan.calls, "prefetch_input_elements": 0}
        given.update({name: value for name, value in changes.items() if name in given})
    if plan.calls:
        variant = build(**given)
    else:
        variant = gen_dataset_ops.interleave_dataset(
            **{name: value for name, value in given.items() if name in _SEQUENTIAL_ARGUMENTS}
        )
    setattr(variant, demand.INTERLEAVE_MARK, plan)
    Largest.threads = max(Largest.threads, plan.threads())
    return variant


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
    keep_calls = is_explicit or bool(body.blocking_ops or body.passes_datasets)
    margin = max(SPARE // 2, _margin(limits) // _tracing.copies())
    plan = fit_interleave(stock, room, keep_calls=keep_calls, margin=margin)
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


def rebuild_to_fit(dataset: Any, room: Room, limits: Limits) -> tuple[Any, int] | None:
    """Copy an eager dataset, with `room` for each interleave. Return its tensor and the largest's threads.

    Return None if nothing shrinks or TensorFlow cannot copy it. The caller rules out datasets
    that hold resources, because the copy would get a snapshot of each.
    """
    try:
        serialized = gen_dataset_ops.dataset_to_graph_v2(dataset._variant_tensor, _IGNORE_EXTERNAL_STATE)
    except errors.OpError:  # Some sources have no graph, and no graph may exceed 2 GB.
        return None
    graph = graph_pb2.GraphDef.FromString(serialized.numpy())
    nodes = {node.name: node for node in graph.node}
    if any(node.op.startswith(("VarHandleOp", "MutableHashTable", "MutableDense")) for node in graph.node):
        return None  # They were inside a captured dataset or an element.
    functions = {function.signature.name: function for function in graph.library.function}
    changed, largest = False, 0
    for node in graph.node:
        if node.op != "ParallelInterleaveDatasetV4":
            continue
        cycle, _, _, prefetch, calls = (
            nodes[name].attr["value"].tensor.int64_val for name in node.input[-5:]
        )
        inner = demand.background_threads([each.op for each in functions[node.attr["f"].func.name].node_def])
        stock = demand.stock_interleave(cycle[0], calls[0], prefetch[0], limits.visible_cpus)._replace(
            inner=inner
        )
        is_explicit = calls[0] != demand.AUTOTUNE
        plan = fit_interleave(stock, room, keep_calls=is_explicit, margin=0)
        largest = max(largest, plan.threads())
        if plan == stock:
            continue
        _report(stock, plan, is_explicit, limits)
        changed, cycle[0], calls[0], prefetch[0] = True, plan.cycle, plan.calls, plan.prefetch
        if not plan.calls:
            node.op = "InterleaveDataset"
            del node.input[-3:]
            del node.attr["deterministic"]
    if not changed:
        return None
    with ops.colocate_with(dataset._variant_tensor):
        return gen_experimental_dataset_ops.dataset_from_graph(graph.SerializeToString()), largest


def _report(stock: Interleave, plan: Interleave, calls_are_explicit: bool, limits: Limits) -> None:
    if plan == stock:
        return
    report_resize("a parallel interleave", stock.threads(), plan.threads(), limits)
    if not plan.calls:
        FIX.report.warn(
            f"a parallel interleave with a cycle length of {plan.cycle} does not fit the thread limit, so it "
            "runs sequentially. The order is the same until an input raises an error: if that is ignored, "
            "the order differs from there on. A checkpoint of its iterator loads only into a sequential "
            "interleave. Raise the limit or lower the cycle length to avoid this."
        )
    elif calls_are_explicit and plan.calls < stock.calls:
        FIX.report.warn(
            f"an interleave's num_parallel_calls={stock.calls} does not fit the thread limit, so it "
            f"makes {plan.calls} calls at a time, in the same order."
        )
