"""Follows one monitored session through its plain sessions, and releases what was named for it."""

from __future__ import annotations

import os
import weakref
from typing import Any

import tensorflow as tf
from tensorflow.python.client.session import BaseSession

from safe_ml._fixes.iterator_handles import FIX, session_wrappers
from safe_ml._fixes.iterator_handles.repair import SessionRepairer
from safe_ml._fixes.iterator_handles.server import Server
from safe_ml._fixes.iterator_handles.state import GraphMemory, IteratorTable


class Recovery:
    def __init__(self, names_iterators: bool) -> None:
        self._names_iterators = names_iterators
        self._table: IteratorTable | None = None
        self._release: Any = None
        # The session that is being created, and its repairer if it needs one.
        self._session: Any = None
        self._repairer: SessionRepairer | None = None

    @property
    def may_meet_old_handles(self) -> bool:
        return self._table is not None or bool(GraphMemory.of(tf.compat.v1.get_default_graph()).handles)

    def offer(self, session: Any) -> None:
        """Watch a session that has yet to run anything, unless the user opened it for themselves."""
        graph = self._table.graph if self._table else tf.compat.v1.get_default_graph()
        # A worker closes each session that it finds unready, and opens another. A session that is
        # opened while ours is still open is the user's own, made in init_fn for example.
        if session.graph is graph and (self._session is None or self._session._closed):
            self._watch(session, saw_every_run=True)

    def end_creation(self, session: Any) -> None:
        """Take the session that the creator has restored and initialised, or None if it failed."""
        if session is not self._session and isinstance(session, BaseSession):
            self._watch(session, saw_every_run=False)
        if self._repairer is not None:
            self._repairer.being_created = False
        self._session = self._repairer = None

    def release(self) -> None:
        if self._release is not None:
            self._release()
        self._table = self._release = None

    def _watch(self, session: Any, saw_every_run: bool) -> None:
        if self._table is None or self._table.graph is not session.graph:
            self.release()
            self._table = IteratorTable(session.graph, may_name=self._names_iterators and saw_every_run)
        self._session = session
        if not self._table.uses():
            return
        self._repairer = SessionRepairer(self._table, session, saw_every_run)
        session_wrappers.wrap_session(session, self._repairer)
        if self._release is None:
            # Also serves a session that is never closed, or whose constructor raises.
            self._release = weakref.finalize(self, _release, self._table, Server(session), os.getpid())
        # The user may keep the plain session, and read from it, after dropping the monitored one.
        session._safe_ml_recovery = self


def _release(table: IteratorTable, server: Server, owner: int) -> None:
    if os.getpid() != owner:
        return
    named = [each for each in table.iterators.values() if each.named_by_us and each.handle]
    failure = ""
    for iterator in named if server.outlives_sessions else ():
        # After one failure, each further attempt would make the user wait as long again.
        failure = failure or server.destroy(iterator.handle)
        if failure:
            FIX.report.recovered(f"{iterator} could not be released on its server: {failure}")
    for iterator in table.iterators.values():
        iterator.forget_large_feeds()
