"""Shrinks parallel interleaves, whose threads lie outside the private pool, and keeps their order."""

from __future__ import annotations

import inspect
from typing import Any, Callable

from tensorflow.core.framework import graph_pb2
from tensorflow.python.framework import errors, ops, tensor_util
from tensorflow.python.ops import gen_dataset_ops, gen_experimental_dataset_ops

from safe_ml._fixes.thread_budget import FIX, demand
from safe_ml._fixes.thread_budget.reservations import RESERVATIONS, is_ample
from safe_ml._fixes.thread_budget.sizes import Interleave, Room, fit_interleave

_IGNORE_EXTERNAL_STATE = 1
_PARALLEL_ONLY = ("buffer_output_elements", "prefetch_input_elements", "num_parallel_calls", "deterministic")


def build_to_fit(build: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stands in for the op's constructor."""
    limits = RESERVATIONS.limits()
    if limits.tasks is None or is_ample(limits):
        return build(*args, **kwargs)
    given = inspect.signature(build).bind(*args, **kwargs).arguments
    sizes = [given[name] for name in ("cycle_length", "num_parallel_calls", "prefetch_input_elements")]
    if any(tensor_util.constant_value(size) is None for size in sizes):
        return build(*args, **kwargs)
    stock = demand.stock_interleave(*sizes, demand.op_types([given["f"]]), limits.visible_cpus)  # type: ignore[call-arg]
    if not 0 < stock.calls <= stock.cycle:  # TensorFlow has its own error for these.
        return build(*args, **kwargs)
    room = RESERVATIONS.room(limits.tasks)
    if getattr(ops.get_default_graph(), "name", "").startswith("Dataset_interleave"):
        # The outer interleave opens about as many of these as there are CPUs.
        room = room.split(limits.visible_cpus)
    plan = _plan(stock, demand.constant(given["num_parallel_calls"]) != demand.AUTOTUNE, room)
    if plan.prefetch != stock.prefetch:
        given["prefetch_input_elements"] = plan.prefetch
    if plan.calls != stock.calls:
        # The default cycle length depends on the number of calls, so it has to be spelt out.
        given.update(cycle_length=plan.cycle, num_parallel_calls=plan.calls)
    if plan.calls:
        variant = build(**given)
    else:
        variant = gen_dataset_ops.interleave_dataset(
            **{name: value for name, value in given.items() if name not in _PARALLEL_ONLY}
        )
    setattr(variant, demand.INTERLEAVE_MARK, plan)
    return variant


def rebuild_to_fit(dataset: Any, room: Room, visible_cpus: int) -> tuple[Any, int] | None:
    """Copy an eager dataset with smaller interleaves. Return its tensor and the threads saved.

    Return None if nothing shrinks or TensorFlow cannot copy it. The caller rules out datasets
    that hold resources, because the copy would get a snapshot of each.
    """
    try:
        serialized = gen_dataset_ops.dataset_to_graph_v2(dataset._variant_tensor, _IGNORE_EXTERNAL_STATE)
    except errors.OpError:  # Some sources have no graph, and no graph may exceed 2 GB.
        return None
    graph = graph_pb2.GraphDef.FromString(serialized.numpy())
    nodes = {node.name: node for node in graph.node}
    functions = {function.signature.name: function for function in graph.library.function}
    saved = 0
    for node in graph.node:
        if node.op != "ParallelInterleaveDatasetV4":
            continue
        cycle, _, _, prefetch, calls = (
            nodes[name].attr["value"].tensor.int64_val for name in node.input[-5:]
        )
        inner_ops = [inner.op for inner in functions[node.attr["f"].func.name].node_def]
        stock = demand.stock_interleave(cycle[0], calls[0], prefetch[0], inner_ops, visible_cpus)
        plan = _plan(stock, calls[0] != demand.AUTOTUNE, room)
        prefetch[0] = plan.prefetch
        if plan.calls != stock.calls:
            cycle[0], calls[0] = plan.cycle, plan.calls
        if not plan.calls:
            node.op = "InterleaveDataset"
            del node.input[-3:]
            del node.attr["deterministic"]
        saved += stock.threads() - plan.threads()
        room = room._replace(free=room.free - plan.threads())
    if not saved:
        return None
    with ops.colocate_with(dataset._variant_tensor):
        return gen_experimental_dataset_ops.dataset_from_graph(graph.SerializeToString()), saved


def _plan(stock: Interleave, calls_are_explicit: bool, room: Room) -> Interleave:
    plan = fit_interleave(stock, calls_are_explicit, room)
    if not plan.calls:
        FIX.report.warn(
            f"a parallel interleave with a cycle length of {plan.cycle} does not fit the thread limit, "
            "so it runs sequentially, in the same order. A checkpoint of its iterator loads only into "
            "a sequential interleave. Raise the limit or lower cycle_length to avoid this."
        )
    elif calls_are_explicit and plan.calls < stock.calls:
        FIX.report.warn(
            f"an interleave's num_parallel_calls={stock.calls} does not fit the thread limit, so it "
            f"makes {plan.calls} calls at a time, in the same order."
        )
    return plan
