"""The calls from TensorFlow that are in progress: on which threads, and how to cut them short."""

from __future__ import annotations

import contextlib
import socket
import sys
import threading
import time
import traceback
from typing import Any, Callable, Collection, Iterable, TypeVar

from safe_ml._core import forks
from safe_ml._fixes.s3_filesystem.status import CANCELLED, Failure

_Item = TypeVar("_Item")

# What a call does. A local one always runs to its end, and one that reads is cancelled at exit.
LOCAL, READS, WRITES = range(3)
# boto3's own transfers use 10. Fewer, since this library's users are often short of threads.
_PARALLEL_REQUESTS = 4
_QUIET_S = 0.05
_PATIENCE_S = 2.0


class Calls:
    def __init__(self) -> None:
        # The thread and the kind of each call, by the id of its arguments.
        self.active: dict[int, tuple[int, int]] = {}
        self.started = 0
        self.exiting_thread: int | None = None
        self._cancelled: set[int] = set()
        forks.in_forked_child(self.active.clear)
        forks.in_forked_child(self._cancelled.clear)

    def on_this_thread(self) -> bool:
        this = threading.get_ident()
        return any(thread == this for thread, _ in self.active.copy().values())

    def check_cancelled(self, **_: object) -> None:
        """Raise if this thread's request is no longer wanted."""
        this = threading.get_ident()
        if this in self._cancelled:
            raise Failure(CANCELLED, "another part of the transfer failed")
        if self.exiting_thread and this in self._needless_readers():
            raise Failure(CANCELLED, "the program is exiting")

    def begin_exit(self) -> None:
        self.exiting_thread = threading.get_ident()
        _break_connections(self._needless_readers())

    def _needless_readers(self) -> set[int]:
        readers = {thread for thread, kind in self.active.copy().values() if kind == READS}
        # A py_function is left to finish, since TensorFlow would log its error.
        return {
            thread
            for thread in readers
            if thread != self.exiting_thread and not _outermost_module(thread).endswith(".script_ops")
        }

    def stop_if_daemon(self) -> None:
        """Hold a daemon thread here for good. Python would end it inside C++ code, which aborts."""
        # Inside another call it would keep the exit waiting.
        if _outermost_module(threading.get_ident()) == "threading" and not self.on_this_thread():
            threading.Event().wait()

    def wait_until_quiet(self) -> None:
        deadline = time.monotonic() + _PATIENCE_S
        seen = None
        while self.active or (seen != self.started and time.monotonic() < deadline):
            seen = self.started
            time.sleep(_QUIET_S)

    def in_parallel(self, work: Callable[[_Item], object], items: Collection[_Item]) -> None:
        """Do each item, on this thread and a few more if they can start. None outlives the call."""
        remaining = list(items)[::-1]
        errors: list[Exception] = []

        def take() -> Iterable[_Item]:
            with contextlib.suppress(IndexError):
                while not errors:
                    yield remaining.pop()

        def assist() -> None:
            key: list[Any] = []
            self.active[id(key)] = (threading.get_ident(), WRITES)
            try:
                for item in take():
                    work(item)
            except Exception as error:
                errors.append(error)
            finally:
                del self.active[id(key)]

        helpers: list[threading.Thread] = []
        try:
            # There is a limit on threads, or the interpreter is exiting.
            with contextlib.suppress(RuntimeError):
                while len(helpers) + 1 < min(_PARALLEL_REQUESTS, len(items)) and not sys.is_finalizing():
                    helper = threading.Thread(target=assist, name="safe_ml s3", daemon=True)
                    helper.start()
                    helpers.append(helper)
            for item in take():
                work(item)
            for helper in helpers:
                helper.join()
        except BaseException:
            remaining.clear()
            self._cancel(helpers)
            raise
        if errors:
            raise errors[0]

    def _cancel(self, helpers: list[threading.Thread]) -> None:
        threads = {helper.ident for helper in helpers if helper.ident and helper.is_alive()}
        self._cancelled |= threads
        try:
            for helper in helpers:
                while helper.is_alive():
                    _break_connections([helper.ident or 0])
                    helper.join(_QUIET_S)
        finally:
            self._cancelled -= threads


def _outermost_module(thread: int) -> str:
    top = sys._current_frames().get(thread)
    frames = [frame for frame, _ in traceback.walk_stack(top)] if top else []
    return str(frames[-1].f_globals.get("__name__")) if frames else ""


def _break_connections(threads: Iterable[int]) -> None:
    """Wake threads that wait for a server. boto3 has no way to cancel a request."""
    tops = sys._current_frames()
    for top in (tops[thread] for thread in threads if thread in tops):
        for frame, _ in traceback.walk_stack(top):
            module = frame.f_globals.get("__name__", "")
            if module.startswith(__package__):
                break
            if module.split(".")[0] in ("socket", "ssl", "http", "urllib3", "botocore"):
                owner = frame.f_locals.get("self")
                found = (getattr(owner, "_sock", None), getattr(owner, "sock", None))
                for each in (*found, frame.f_locals.get("sock")):
                    if isinstance(each, socket.socket):
                        with contextlib.suppress(OSError):
                            socket.socket.shutdown(each, socket.SHUT_RDWR)


CALLS = Calls()
