"""Follows one monitored session through its plain sessions, and releases what was named for it."""

from __future__ import annotations

import os
import weakref
from typing import Any

import tensorflow as tf
from tensorflow.python.client.session import BaseSession

from safe_ml._core import report
from safe_ml._fixes.tensorflow.iterators import routes
from safe_ml._fixes.tensorflow.iterators.server import Server
from safe_ml._fixes.tensorflow.iterators.tracked import Ledger
from safe_ml._fixes.tensorflow.iterators.watcher import Watcher


class Recovery:
    def __init__(self) -> None:
        self._ledger: Ledger | None = None
        self._release: Any = None
        # The session that is being created, and its watcher if it needs one.
        self._session: Any = None
        self._watcher: Watcher | None = None

    @property
    def has_begun(self) -> bool:
        return self._ledger is not None

    def offer(self, session: Any) -> None:
        """Watch a session that has yet to run anything, unless it is a plain one of the user's."""
        graph = self._ledger.graph if self._ledger else tf.compat.v1.get_default_graph()
        # A worker closes each session that it finds unready. One that init_fn opens has a live elder.
        if session.graph is graph and (self._session is None or self._session._closed):
            self._watch(session, from_birth=True)

    def end_creation(self, session: Any) -> None:
        """Take the session that the creator has restored and initialised, or None if it failed."""
        if session is not self._session and isinstance(session, BaseSession):
            self._watch(session, from_birth=False)
        if self._watcher is not None:
            self._watcher.being_created = False
        self._session = self._watcher = None

    def release(self) -> None:
        if self._release is not None:
            self._release()
        self._ledger = self._release = None

    def _watch(self, session: Any, from_birth: bool) -> None:
        if self._ledger is None or self._ledger.graph is not session.graph:
            self.release()
            self._ledger = Ledger(session.graph, from_birth)
        self._session = session
        if not self._ledger.uses():
            return
        self._watcher = Watcher(self._ledger, session, from_birth)
        routes.divert(session, self._watcher)
        if self._release is None:
            # Also serves a session that is never closed, or whose constructor raises.
            self._release = weakref.finalize(self, _release, self._ledger, Server(session), os.getpid())
        # The user may keep the plain session, and read from it, after dropping the monitored one.
        session._safe_ml_recovery = self


def _release(ledger: Ledger, server: Server, owner: int) -> None:
    if os.getpid() != owner:
        return
    named = [each for each in ledger.iterators.values() if each.named_by_us and each.handle]
    failure = ""
    for iterator in named if server.outlives_sessions else ():
        # After one failure, each further attempt would make the user wait as long again.
        failure = failure or server.destroy(iterator.handle)
        if failure:
            report.log(f"{iterator} could not be released on its server: {failure}")
    for iterator in ledger.iterators.values():
        iterator.history.clear()
