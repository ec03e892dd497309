"""What threads a pipeline can use, read from its Python objects and traced functions."""

from __future__ import annotations

import weakref
from typing import Any, Iterable, Iterator, NamedTuple

from tensorflow.python.framework import dtypes, op_def_registry, tensor_util

from safe_ml._fixes.thread_budget.sizes import Interleave

AUTOTUNE = -1
# Attributes that we leave on a dataset or its tensor, where we have changed what it runs.
DEMAND_MARK = "_safe_ml_demand"
INTERLEAVE_MARK = "_safe_ml_interleave"

_BLOCKING_OPS = ("PyFunc", "ReadFile", "WriteFile", "MatchingFiles", "QueueDequeue", "IteratorGetNext", ">")
_BACKGROUND_OPS = ("PrefetchDataset", "ParallelMapDataset", "ParallelBatchDataset", "MapAndBatchDataset")
_PLAIN_STAGES = (
    "Range",
    "Tensor",
    "TensorSlice",
    "Batch",
    "Repeat",
    "Shuffle",
    "Shard",
    "Skip",
    "Take",
    "Zip",
)
_OPAQUE_CLASSES = ("VariantDataset", "RemoteDataset")


class Demand(NamedTuple):
    waiting: int = 0
    """The calls, asked for by number, that may be blocked at once."""
    autotuned: int = 0
    """The stages whose number of blocking calls TensorFlow picks."""
    background: int = 0
    """The threads that stages other than interleaves start outside the pool."""
    interleaving: int = 0
    resources: int = 0
    """The variables, tables and the like that its functions hold."""
    opaque: int = 0
    """The sources that Python sees only as a tensor, such as a ``tf.function``'s argument."""


_by_stage: weakref.WeakKeyDictionary[Any, Demand] = weakref.WeakKeyDictionary()


def demand_of(dataset: Any, visible_cpus: int) -> Demand:
    parts = [stage_demand(stage, visible_cpus) for stage in stages(dataset)]
    return Demand(*map(sum, zip(*parts)))


def has_nothing_to_tune(dataset: Any) -> bool:
    """Whether the autotuner could neither set a value here nor cause a stage to be rewritten or added."""
    autotune = getattr(dataset._options_attr, "autotune", None)
    if autotune is None or autotune != type(autotune)() or _kind(dataset) != "PrefetchDataset":
        return False
    return all(
        _kind(stage).replace("Dataset", "") in _PLAIN_STAGES
        or (_kind(stage) == "PrefetchDataset" and constant(stage._buffer_size) != AUTOTUNE)
        for stage in stages(dataset)
    )


def _kind(stage: Any) -> str:
    return type(stage).__name__.lstrip("_")


def stages(dataset: Any) -> Iterator[Any]:
    """Yield each stage once, down to the sources or to a dataset that `limit_threads` made."""
    pending, seen = [dataset], set()
    while pending:
        stage = pending.pop()
        if id(stage) in seen:
            continue
        seen.add(id(stage))
        if DEMAND_MARK in vars(stage):
            yield stage
            continue
        # File readers and the v1 adapter are shells whose _inputs() skips the stage inside them.
        inside = vars(stage).get("_impl", vars(stage).get("_dataset"))
        if getattr(inside, "_variant_tensor_attr", None) is stage._variant_tensor_attr:
            pending.append(inside)
        else:
            yield stage
            pending.extend(stage._inputs())


def stage_demand(stage: Any, visible_cpus: int) -> Demand:
    demand: Demand | None = vars(stage).get(DEMAND_MARK) or _by_stage.get(stage)
    if demand is None:
        demand = _by_stage[stage] = _examine(stage, visible_cpus)
    return demand


def _examine(stage: Any, visible_cpus: int) -> Demand:
    kind, fields = _kind(stage), vars(stage)
    functions = [wrapper.function for wrapper in stage._functions()]
    ops = op_types(functions)
    blocking = sum(any(word in op for word in _BLOCKING_OPS) for op in ops)
    calls = constant(fields.get("_num_parallel_calls", fields.get("_num_parallel_calls_t", 1)))
    interleave = None
    if kind == "ParallelInterleaveDataset" and "_num_parallel_calls" in fields:
        interleave = getattr(stage._variant_tensor_attr, INTERLEAVE_MARK, None) or stock_interleave(
            stage._cycle_length, calls, stage._prefetch_input_elements, ops, visible_cpus
        )
    elif kind == "ParallelInterleaveDataset":  # What num_parallel_reads makes: a thread per open input.
        calls = constant(stage._cycle_length)
        interleave = Interleave(max(0, calls), 0, max(0, constant(stage._prefetch_input_elements)), inner=1)
    elif kind == "MapDataset" and blocking and not any(map(_is_stateful, ops)):
        calls = AUTOTUNE  # TensorFlow makes a stateless map parallel by itself.
    return Demand(
        waiting=blocking * max(0, calls),
        autotuned=int(blocking > 0 and calls == AUTOTUNE),
        background=int(kind.endswith(_BACKGROUND_OPS)) + (0 if interleave else background_ops(ops)),
        interleaving=interleave.threads() if interleave else 0,
        resources=sum(each.dtype == dtypes.resource for f in functions for each in f.captured_inputs),
        opaque=int(kind in _OPAQUE_CLASSES),
    )


def stock_interleave(cycle: Any, calls: Any, prefetch: Any, ops: list[str], visible_cpus: int) -> Interleave:
    """Fill in the values that TensorFlow 2.5 and later choose for AUTOTUNE."""
    cycle, calls, prefetch = constant(cycle), constant(calls), constant(prefetch)
    if cycle == AUTOTUNE:
        cycle = -(-visible_cpus // 3) if calls == AUTOTUNE else min(calls, visible_cpus)
    return Interleave(
        cycle,
        cycle if calls == AUTOTUNE else calls,
        2 * cycle if prefetch == AUTOTUNE else prefetch,
        background_ops(ops),
    )


def constant(value: Any) -> int:
    """Return the value of a scalar, or AUTOTUNE if it is known only when the graph runs."""
    known = value if isinstance(value, int) else tensor_util.constant_value(value)
    return AUTOTUNE if known is None else int(known)


def op_types(functions: Iterable[Any]) -> list[str]:
    """List the ops of traced functions and of all that they call."""
    types: list[str] = []
    for function in functions:
        # Not as_graph_def(), which generator-leak has to treat as an export of the callbacks.
        types.extend(op.type for op in function.graph.get_operations())
        for called in function.graph._functions.values():
            types.extend(node.op for node in called.definition.node_def)
    return types


def background_ops(ops: Iterable[str]) -> int:
    return sum(op.startswith(_BACKGROUND_OPS) for op in ops)


def _is_stateful(op: str) -> bool:
    return bool(getattr(op_def_registry.get(op), "is_stateful", False))
