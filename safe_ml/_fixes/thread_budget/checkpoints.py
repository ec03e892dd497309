"""Restores an iterator whose checkpoint was written with other interleaves running sequentially.

A checkpoint loads only into the kind of op that wrote it. Which interleaves are sequential depends
on the limit, the other jobs and the release of safe_ml. Nothing here runs until a restore has failed.
"""

from __future__ import annotations

import itertools
import re
from typing import Any, Callable, Iterator, NamedTuple

from tensorflow.python.framework import errors, ops
from tensorflow.python.ops import gen_dataset_ops, gen_parsing_ops

from safe_ml._fixes.thread_budget import FIX, dataset_graphs, demand
from safe_ml._fixes.thread_budget.dataset_graphs import Arguments
from safe_ml._fixes.thread_budget.reservations import RESERVATIONS
from safe_ml._fixes.thread_budget.sizes import SPARE

SOURCE_MARK = "_safe_ml_source"
# As a checkpoint names them.
_OTHER_KIND = {"::Interleave": "::ParallelInterleaveV4", "::ParallelInterleaveV4": "::Interleave"}
# Enough for every combination of six interleaves. Each attempt builds an iterator.
_MOST_ATTEMPTS = 63


class Source(NamedTuple):
    """Is left on an eager iterator's handle."""

    variant: Any
    asked_for: dict[str, Arguments]
    """The interleaves that the user made parallel, by the name of their function."""
    copy: Any = None
    """What the iterator runs in place of `variant`, if a restore has switched its interleaves."""


class _Switch(NamedTuple):
    """One interleave, as the other kind."""

    function: int | None
    """The index of the function that holds it, if one does."""
    node: int
    arguments: Arguments
    more_threads: int


def restore_either_kind(restore: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return restore(*args, **kwargs)
    except errors.NotFoundError as error:
        with FIX.report.bookkeeping():
            if len(args) == 2 and hasattr(args[0], SOURCE_MARK) and _has_other_kind(args[1], error.message):
                with ops.colocate_with(args[0]):
                    if _restore_into_copy(restore, *args):
                        return None
        raise


def _has_other_kind(state: Any, message: str) -> bool:
    """Whether the checkpoint has the other kind of interleave on the path of the stage that was missed."""
    missed = re.search(r"Iterator(::\w+(\[\d+\])?)+", message)
    # TensorFlow adds a prefetch after one kind and not after the other.
    path = missed.group().replace("::Prefetch", "") if missed else ""
    others = [
        (path[: each.start()] + _OTHER_KIND[each.group()]).encode()
        for each in re.finditer("|".join(_OTHER_KIND), path)
    ]
    # One stage at a time, because a stage's state can be as large as a shuffle buffer.
    stages = (gen_parsing_ops.serialize_tensor(stage).numpy().replace(b"::Prefetch", b"") for stage in state)
    return bool(others) and any(other in stage for stage in stages for other in others)


def _restore_into_copy(restore: Callable[..., Any], iterator: Any, state: Any) -> bool:
    source: Source = getattr(iterator, SOURCE_MARK)
    graph = dataset_graphs.to_graph(source.variant)
    if graph is None or dataset_graphs.holds_mutable_resources(graph) or _is_symbolic(graph):
        return False
    choices = list(_choices(list(_switches(graph, source))))
    if source.copy is not None:
        choices.insert(0, ())
    if not choices:
        return False
    try:
        position = gen_dataset_ops.serialize_iterator(iterator, dataset_graphs.IGNORE_EXTERNAL_STATE)
    except errors.OpError:  # It can have no checkpoint at all.
        return False
    for choice in choices:
        try:
            _start(iterator, source._replace(copy=_switched(graph, choice) if choice else None))
            restore(iterator, state)
        except errors.OpError:
            continue
        if choice:
            FIX.report.recovered(
                f"an iterator's checkpoint was written under other limits, so {len(choice)} of its "
                "interleaves changed between parallel and sequential to match it"
            )
        return True
    # A restore that fails leaves the iterator where it was.
    _start(iterator, source)
    restore(iterator, position)
    return False


def _is_symbolic(graph: Any) -> bool:
    """TensorFlow hangs after it restores a symbolic checkpoint of a parallel interleave."""
    for node in graph.node:
        if node.op == "OptionsDataset":
            from tensorflow.core.framework.dataset_options_pb2 import Options

            if getattr(Options.FromString(node.attr["serialized_options"].s), "symbolic_checkpoint", False):
                return True
    return False


def _start(iterator: Any, source: Source) -> None:
    variant = source.variant if source.copy is None else source.copy
    # The raw op is not wrapped, so the dataset is not sized again.
    gen_dataset_ops.MakeIterator(dataset=variant, iterator=iterator)
    setattr(iterator, SOURCE_MARK, source)


def _switches(graph: Any, source: Source) -> Iterator[_Switch]:
    visible = RESERVATIONS.limits().visible_cpus
    for function, scope in [(None, graph), *enumerate(graph.library.function)]:
        for index, node in enumerate(dataset_graphs.nodes_of(scope)):
            given = None
            if node.op == dataset_graphs.PARALLEL_OP:
                given = dataset_graphs.arguments_of(scope, node)
            elif node.op == dataset_graphs.SEQUENTIAL_OP and function is None:
                given = source.asked_for.get(node.attr["f"].func.name)
            if given is None:
                continue
            cycle = demand.stock_interleave(given.cycle, given.calls, 0, visible).cycle
            calls = 0 if node.op == dataset_graphs.PARALLEL_OP else min(2, cycle)
            threads = calls and 1 + calls + cycle
            yield _Switch(function, index, given._replace(cycle=cycle, prefetch=0, calls=calls), threads)


def _choices(switches: list[_Switch]) -> Iterator[tuple[_Switch, ...]]:
    """Yield the sets of switches that fit the limit, smallest first."""
    tasks = RESERVATIONS.limits(fresh=True).tasks
    free = RESERVATIONS.room(tasks).free - SPARE if tasks else float("inf")
    sets = (itertools.combinations(switches, size + 1) for size in range(len(switches)))
    for choice in itertools.islice(itertools.chain.from_iterable(sets), _MOST_ATTEMPTS):
        threads = [switch.more_threads for switch in choice]
        # While a parallel interleave is restored, it starts as many threads again.
        if not any(threads) or sum(threads) + max(threads) <= free:
            yield choice


def _switched(graph: Any, choice: tuple[_Switch, ...]) -> Any:
    copy = type(graph)()
    copy.CopyFrom(graph)
    for switch in choice:
        scope = copy if switch.function is None else copy.library.function[switch.function]
        dataset_graphs.respecify(scope, dataset_graphs.nodes_of(scope)[switch.node], switch.arguments)
    return dataset_graphs.from_graph(copy)
