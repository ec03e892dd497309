"""What threads a pipeline can use, read from its Python objects and traced functions."""

from __future__ import annotations

import re
import weakref
from typing import Any, Iterable, Iterator, NamedTuple

from tensorflow.python.eager import context
from tensorflow.python.framework import dtypes, op_def_registry, ops, tensor_util, versions
from tensorflow.python.ops import gen_dataset_ops, gen_experimental_dataset_ops

from safe_ml._core.versions import parse_version
from safe_ml._fixes.thread_budget import FIX
from safe_ml._fixes.thread_budget.sizes import Interleave

AUTOTUNE = -1
VERSION = parse_version(versions.__version__)
# Before 2.6 iterators had no pool of their own, and ran on the inter-op pool.
HAS_PRIVATE_POOLS = VERSION >= (2, 6)
# Attributes that we leave on a dataset that limit_threads made, and on an interleave's tensor.
DEMAND_MARK = "_safe_ml_demand"
INTERLEAVE_MARK = "_safe_ml_interleave"

_WAITS_THOUGH_STATELESS = re.compile("PyFunc|ReadFile|MatchingFiles|>")
_STATEFUL_BUT_PROMPT = re.compile(
    r"Random|Truncated|Multinomial|Rng|SampleDistorted|Variable|Resource|Table|Assert|Print|TensorArray"
    r"|^(If|While|Case|StatefulPartitionedCall|Timestamp|(?!Reduce)\w+Dataset(V\d)?|Dummy\w+)$"
)
_HAS_A_THREAD = re.compile("Prefetch|ParallelMap|ParallelBatch|MapAndBatch|ParseExampleDataset")
_NOTHING_TO_TUNE = re.compile("(Range|Tensor|TensorSlice|Batch|Repeat|Shuffle|Shard|Skip|Take|Zip)Dataset")


class Demand(NamedTuple):
    """Each field is a sum over the stages."""

    waiting: int = 0
    """The calls, asked for by number, that may be blocked at once."""
    unbounded: int = 0
    """The stages whose blocked calls cannot be counted."""
    background: int = 0
    """The threads that stages other than interleaves start outside the pool."""
    interleaving: int = 0
    certain: int = 0
    """The part of `interleaving` that starts whatever the data."""
    interleaves: int = 0
    """The parallel interleaves that can run at once."""
    hidden: int = 0
    """The datasets, open at once, that Python sees only as tensors: arguments, captures and elements."""
    resources: int = 0
    """The variables, tables and the like that its functions hold."""
    generators: int = 0
    tunable: int = 0
    """The stages in which the autotuner could set a value, or which it could cause to be rewritten."""


class Body(NamedTuple):
    """What a traced function does, with all that it calls."""

    blocking_ops: int
    threads: int
    """What the dataset that it returns starts."""
    interleaves: int
    passes_datasets: bool
    is_stateful: bool
    generators: int


# Each live dataset, by the id of its tensor.
DATASETS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_UNKNOWN = Demand(unbounded=1, background=1, resources=1, tunable=1)
_by_stage: weakref.WeakKeyDictionary[Any, Demand] = weakref.WeakKeyDictionary()


def demand_of(pipeline: Iterable[Any], visible_cpus: int) -> Demand:
    parts = []
    for stage in pipeline:
        part = vars(stage).get(DEMAND_MARK) or _by_stage.get(stage)
        if part is None:
            part = _UNKNOWN
            with FIX.report.bookkeeping():
                part = _by_stage[stage] = _examine(stage, visible_cpus)
        parts.append(part)
    return Demand(*map(sum, zip(*parts)))


def stages(dataset: Any) -> Iterator[Any]:
    """Yield each stage once, down to the sources or to a dataset that `limit_threads` made."""
    pending, seen = [dataset], set()
    while pending:
        stage = pending.pop()
        if id(stage) in seen:
            continue
        seen.add(id(stage))
        # File readers and the v1 adapter are shells whose _inputs() skips the stage inside them.
        inside = vars(stage).get("_impl", vars(stage).get("_dataset"))
        if DEMAND_MARK in vars(stage):
            yield stage
        elif getattr(inside, "_variant_tensor_attr", None) is stage._variant_tensor_attr:
            pending.append(inside)
        else:
            yield stage
            pending.extend(stage._inputs())


def kind_of(stage: Any) -> str:
    return type(stage).__name__.lstrip("_")


def _examine(stage: Any, visible_cpus: int) -> Demand:
    kind, fields = kind_of(stage), vars(stage)
    functions = [wrapper.function for wrapper in stage._functions()]
    body = body_of(functions)
    calls = constant(fields.get("_num_parallel_calls", fields.get("_num_parallel_calls_t", 1)))
    # Each other stage with a function holds at most one dataset open.
    interleave = Interleave(1, 0, 0, body.threads)
    if kind.endswith("InterleaveDataset") and "_cycle_length" in fields:
        interleave = getattr(stage._variant_tensor_attr, INTERLEAVE_MARK, None) or _interleave_of(
            stage, body.threads, visible_cpus
        )
        calls = interleave.open_inputs() if interleave.calls else 1
    elif kind == "MapDataset" and body.blocking_ops and not body.is_stateful:
        calls = AUTOTUNE  # TensorFlow makes a stateless map parallel by itself.
    hidden = interleave.open_inputs() * body.passes_datasets + (kind in ("VariantDataset", "RemoteDataset"))
    is_plain = _NOTHING_TO_TUNE.fullmatch(kind) or (
        kind == "PrefetchDataset" and constant(stage._buffer_size) != AUTOTUNE
    )
    return Demand(
        waiting=body.blocking_ops * max(0, calls),
        unbounded=bool(hidden or (body.blocking_ops and (calls == AUTOTUNE or body.threads))),
        background=bool(_HAS_A_THREAD.match(kind)),
        interleaving=interleave.threads(),
        certain=0 if interleave.legacy or not interleave.calls else interleave.cycle + interleave.prefetch,
        interleaves=bool(interleave.calls) + interleave.open_inputs() * body.interleaves,
        hidden=hidden,
        resources=sum(each.dtype == dtypes.resource for f in functions for each in f.captured_inputs),
        generators=body.generators,
        tunable=not is_plain,
    )


def _interleave_of(stage: Any, inner: int, visible_cpus: int) -> Interleave:
    fields = vars(stage)
    legacy = kind_of(stage).startswith("Parallel") and "_num_parallel_calls" not in fields
    calls = fields.get("_num_parallel_calls", stage._cycle_length if legacy else 0)
    prefetch = fields.get("_prefetch_input_elements", AUTOTUNE)
    stock = stock_interleave(stage._cycle_length, calls, prefetch, visible_cpus)
    return stock._replace(
        inner=inner, legacy=legacy, inputs=cardinality(stage._input_dataset._variant_tensor)
    )


def stock_interleave(cycle: Any, calls: Any, prefetch: Any, visible_cpus: int) -> Interleave:
    """Fill in the values that TensorFlow chooses for AUTOTUNE. `calls` is 0 for a sequential interleave."""
    cycle, calls, prefetch = constant(cycle), constant(calls), constant(prefetch)
    if cycle == AUTOTUNE:
        cycle = visible_cpus
        if calls and VERSION >= (2, 3):
            cycle = -(-visible_cpus // 3) if calls == AUTOTUNE else min(calls, visible_cpus)
    prefetch = 2 * cycle if prefetch == AUTOTUNE else prefetch
    return Interleave(cycle, cycle if calls == AUTOTUNE else calls, prefetch if calls else 0)


def constant(value: Any) -> int:
    """Return the value of a scalar, or AUTOTUNE if it is known only when the graph runs."""
    known = value if isinstance(value, int) else tensor_util.constant_value(value)
    return AUTOTUNE if known is None else int(known)


def cardinality(variant: Any) -> int | None:
    if not context.executing_eagerly() or not isinstance(variant, ops.EagerTensor):
        return None
    count = (
        getattr(gen_dataset_ops, "dataset_cardinality", None)
        or gen_experimental_dataset_ops.dataset_cardinality
    )
    elements = int(count(variant))
    return elements if elements >= 0 else None


def body_of(functions: Iterable[Any]) -> Body:
    types: list[str] = []
    interleaves: list[Interleave] = []
    passes_datasets = False
    for function in functions:
        graph = getattr(function, "graph", None)
        if graph is None:  # A TensorFlow 1 Defun.
            passes_datasets = True
            continue
        # Not as_graph_def(), which generator-leak has to treat as an export of the callbacks.
        for op in graph.get_operations():
            types.append(op.type)
            if "ParallelInterleave" in op.type:
                interleaves.append(getattr(op.outputs[0], INTERLEAVE_MARK, Interleave(1, 1, 2)))
        for called in graph._functions.values():
            types.extend(node.op for node in called.definition.node_def)
        ends = (graph.inputs, graph.outputs)
        passes_datasets |= all(any(tensor.dtype == dtypes.variant for tensor in end) for end in ends)
    return Body(
        blocking_ops=sum(map(_may_wait, types)),
        threads=background_threads(types) + sum(each.threads() for each in interleaves),
        interleaves=len(interleaves),
        passes_datasets=passes_datasets,
        generators=types.count("GeneratorDataset"),
        is_stateful=any(map(_is_stateful, types)),
    )


def background_threads(op_types: list[str]) -> int:
    # TensorFlow fuses a map and a batch into a stage that has a thread.
    fused = min(op_types.count("MapDataset"), op_types.count("BatchDatasetV2"))
    return fused + sum(bool(_HAS_A_THREAD.match(op)) for op in op_types)


def _may_wait(op: str) -> bool:
    return bool(
        _WAITS_THOUGH_STATELESS.search(op) or (_is_stateful(op) and not _STATEFUL_BUT_PROMPT.search(op))
    )


def _is_stateful(op: str) -> bool:
    find = getattr(op_def_registry, "get", None) or op_def_registry.get_registered_ops().get
    return bool(getattr(find(op), "is_stateful", False))
