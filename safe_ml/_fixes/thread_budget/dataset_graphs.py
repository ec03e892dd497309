"""Copies a dataset through its graph, and edits the interleaves in that graph."""

from __future__ import annotations

from typing import Any, NamedTuple

from tensorflow.core.framework import graph_pb2
from tensorflow.python.framework import dtypes, errors, tensor_util
from tensorflow.python.ops import gen_dataset_ops, gen_experimental_dataset_ops

PARALLEL_OP, SEQUENTIAL_OP = "ParallelInterleaveDatasetV4", "InterleaveDataset"
IGNORE_EXTERNAL_STATE = 1


class Arguments(NamedTuple):
    """A parallel interleave as the user asked for it, with AUTOTUNE left in. No `calls` means sequential."""

    cycle: int
    block: int
    buffer: int
    prefetch: int
    calls: int
    deterministic: bytes
    function: str


def to_graph(variant: Any) -> Any:
    try:
        serialized = gen_dataset_ops.dataset_to_graph_v2(variant, IGNORE_EXTERNAL_STATE)
    except errors.OpError:  # Some sources have no graph, and no graph may exceed 2 GB.
        return None
    return graph_pb2.GraphDef.FromString(serialized.numpy())


def from_graph(graph: Any) -> Any:
    return gen_experimental_dataset_ops.dataset_from_graph(graph.SerializeToString())


def holds_mutable_resources(graph: Any) -> bool:
    """A copy would get a snapshot of each, and miss later changes."""
    return any(node.op.startswith(("VarHandleOp", "MutableHashTable", "MutableDense")) for node in graph.node)


def nodes_of(scope: Any) -> Any:
    """A scope is the graph, or one of its functions."""
    return scope.node if isinstance(scope, graph_pb2.GraphDef) else scope.node_def


def arguments_of(scope: Any, node: Any) -> Arguments | None:
    """Read a parallel interleave. Return None if a size is computed as it runs."""
    constants = {each.name: each for each in nodes_of(scope) if each.op == "Const"}
    names = [name.partition(":")[0] for name in node.input if not name.startswith("^")][-5:]
    if not constants.keys() >= set(names):
        return None
    cycle, block, buffer, prefetch, calls = (
        int(tensor_util.MakeNdarray(constants[name].attr["value"].tensor)) for name in names
    )
    deterministic, function = node.attr["deterministic"].s or b"default", node.attr["f"].func.name
    return Arguments(cycle, block, buffer, prefetch, calls, deterministic, function)


def respecify(scope: Any, node: Any, given: Arguments) -> None:
    """Give other sizes to an interleave, and make it sequential or parallel."""
    controls = [name for name in node.input if name.startswith("^")]
    del node.input[-len(controls) - (5 if node.op == PARALLEL_OP else 2) :]
    node.op = PARALLEL_OP if given.calls else SEQUENTIAL_OP
    node.attr["deterministic"].s = given.deterministic
    if not given.calls:
        del node.attr["deterministic"]
    nodes, output = nodes_of(scope), "" if isinstance(scope, graph_pb2.GraphDef) else ":output:0"
    for value in given[: 5 if given.calls else 2]:
        constant = nodes.add(name=f"size_{len(nodes)}", op="Const")
        constant.attr["dtype"].type = dtypes.int64.as_datatype_enum
        constant.attr["value"].tensor.CopyFrom(tensor_util.make_tensor_proto(value, dtypes.int64))
        node.input.append(constant.name + output)
    node.input.extend(controls)
