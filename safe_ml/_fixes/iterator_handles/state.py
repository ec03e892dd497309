"""What is known of a monitored session's iterators, from one plain session to the next."""

from __future__ import annotations

import threading
from typing import Any

from safe_ml._fixes.iterator_handles import FIX, graph_analysis
from safe_ml._fixes.iterator_handles.feeds import Feeds, Key
from safe_ml._fixes.iterator_handles.graph_analysis import Use

BEGINNING = "its beginning"


class IteratorState:
    """One iterator. It has several ops if the user gave them one name."""

    def __init__(self, op: Any, unused_so_far: bool) -> None:
        self.op = op
        self.ops = [op]
        self.key = Key(op.outputs[0])
        self.one_shot = op.type == "OneShotIterator"
        self.shared_name = graph_analysis.shared_name(op)
        # An initialiser that ran unseen has started the graph's own iterator, and not its twin.
        self.may_name = unused_so_far and not (self.one_shot or self.shared_name)
        self.handle = b""
        # Set once a named twin stands in for the graph's own iterator.
        self.twin_name = ""
        # An iterator whose handle the user never took is not ours to repair.
        self.wanted = self.named_by_us
        # The last initialiser and any restore since, with their feeds.
        self.history: dict[Use, tuple[Any, Feeds]] = {}
        # Stays set until a replay has succeeded, through any number of sessions.
        self.lost = False
        # Where it restarted from, until the user has been told.
        self.restarted_from = ""
        # A step failed while it may have been reading, which can cancel it.
        self.interrupted = False
        self.read_since_interruption = False

    def lose(self) -> None:
        self.lost = True
        self.interrupted = False
        self.restarted_from = BEGINNING

    @property
    def named_by_us(self) -> bool:
        return (self.twin_name or self.shared_name).startswith(graph_analysis.NAME_PREFIX)

    def __str__(self) -> str:
        given = f" (shared_name {self.shared_name!r})" if self.shared_name and not self.named_by_us else ""
        return f"iterator {self.op.name!r}{given}"


class IteratorTable:
    """The tracked iterators of one graph, found by handle or by the ops that use them."""

    def __init__(self, graph: Any, saw_every_run: bool) -> None:
        self.graph = graph
        self._saw_every_run = saw_every_run
        self.lock = threading.RLock()
        self.iterators: dict[object, IteratorState] = {}
        # Every handle that an iterator has ever had.
        self.by_handle: dict[bytes, IteratorState] = {}
        # The present handle for each outdated one.
        self.new_handles: dict[bytes, bytes] = {}
        self._uses: dict[Any, list[tuple[IteratorState, Use, Any]]] = {}
        self._version = -1

    def set_handle(self, iterator: IteratorState, handle: bytes) -> None:
        iterator.handle = handle
        self.by_handle[handle] = iterator
        self.new_handles = {old: each.handle for old, each in self.by_handle.items() if old != each.handle}

    def uses(self) -> dict[Any, list[tuple[IteratorState, Use, Any]]]:
        """For each op, what running it does to which iterator, and through which op."""
        if self._version != self.graph.version:
            with self.lock, FIX.report.bookkeeping():
                self._analyse()
        return self._uses

    def _analyse(self) -> None:
        version = self.graph.version
        for op in graph_analysis.find_iterators(self.graph):
            name = graph_analysis.shared_name(op)
            identity = (op.device, op.get_attr("container"), name) if name else op
            iterator = self.iterators.setdefault(
                identity, IteratorState(op, self._saw_every_run and self._version < 0)
            )
            if op not in iterator.ops:
                iterator.ops.append(op)
        uses: dict[Any, list[tuple[IteratorState, Use, Any]]] = {}
        for iterator in self.iterators.values():
            for use, through, triggers in graph_analysis.find_uses(iterator.ops):
                entry = (iterator, use, through)
                for op in triggers:
                    uses.setdefault(op, []).append(entry)
        self._uses, self._version = uses, version
