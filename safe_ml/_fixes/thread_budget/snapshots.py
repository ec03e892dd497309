"""Snapshots: fewer writer threads, and the same fingerprint however an interleave before them was sized."""

from __future__ import annotations

import inspect
import multiprocessing
from typing import Any, Callable, Iterator

from tensorflow.python.eager import context
from tensorflow.python.framework import tensor_util
from tensorflow.python.lib.io import file_io

from safe_ml._fixes.thread_budget import FIX, dataset_graphs, demand, interleave
from safe_ml._fixes.thread_budget.reservations import RESERVATIONS, report_resize

# Each fingerprint costs three copies of the pipeline's graph, so a large one is not searched.
_LARGEST_GRAPH_TO_SEARCH = 1 << 20


def with_fewer_shards(construct: Callable[..., None], *args: Any, **kwargs: Any) -> None:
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


def with_stocks_fingerprint(
    build: Callable[..., Any], variant: Any, path: Any, *args: Any, **kwargs: Any
) -> Any:
    """A snapshot is stored under a hash of the pipeline before it, sizes included."""

    def fingerprint(graph: Any) -> int:
        copy = dataset_graphs.to_graph(build(dataset_graphs.from_graph(graph), path, *args, **kwargs))
        # The last, because the pipeline may hold an earlier snapshot.
        return [int(node.attr["hash"].i) for node in copy.node if node.op == "SnapshotDatasetV2"][-1]

    with FIX.report.bookkeeping():
        dataset = demand.DATASETS.get(id(variant))
        if (
            dataset is not None
            and context.executing_eagerly()
            and "hash" in inspect.signature(build).parameters
        ):
            found = _find(dataset, path, fingerprint)
            kwargs.update({} if found is None else {"hash": found, "hash_valid": True})
    return build(variant, path, *args, **kwargs)


def _find(dataset: Any, path: Any, fingerprint: Callable[[Any], int]) -> int | None:
    stages = list(demand.stages(dataset))
    asked_for = interleave.asked_for(stages)
    visible = RESERVATIONS.limits().visible_cpus
    if not asked_for or not RESERVATIONS.near_limits() or demand.demand_of(stages, visible).resources:
        return None
    graph = dataset_graphs.to_graph(dataset._variant_tensor)
    if graph is None:
        return None
    nodes = [node for node in graph.node if "f" in node.attr and node.attr["f"].func.name in asked_for]
    for node in nodes:
        dataset_graphs.respecify(graph, node, asked_for[node.attr["f"].func.name])
    stocks = fingerprint(graph)
    folder = tensor_util.constant_value(path) if tensor_util.is_tensor(path) else path
    stored = (
        {name.rstrip("/") for name in file_io.list_directory(folder)} if file_io.is_directory(folder) else ()
    )
    if (
        stored
        and str(stocks % 2**64) not in stored
        and len(nodes) == 1
        and graph.ByteSize() < _LARGEST_GRAPH_TO_SEARCH
    ):
        for sizes in _smaller_sizes(asked_for[nodes[0].attr["f"].func.name], visible):
            dataset_graphs.respecify(graph, nodes[0], sizes)
            candidate = fingerprint(graph)
            if str(candidate % 2**64) in stored:
                return candidate
    return stocks


def _smaller_sizes(given: dataset_graphs.Arguments, visible_cpus: int) -> Iterator[dataset_graphs.Arguments]:
    """Yield the sizes under which the first release of safe_ml may have stored the snapshot."""
    stock = demand.stock_interleave(given.cycle, given.calls, given.prefetch, visible_cpus)
    for calls in range(stock.calls):
        yield given._replace(cycle=stock.cycle, prefetch=0, calls=calls)
    for prefetch in range(stock.prefetch):
        yield given._replace(prefetch=prefetch)
