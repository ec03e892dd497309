"""The parent's side of one worker process: starting it, talking to it and ending it."""

from __future__ import annotations

import itertools
import multiprocessing
import operator
import os
import pickle
import signal
import socket
import sys
import threading
import time
import weakref
from collections import deque
from typing import TYPE_CHECKING, Any, Sequence

from safe_ml._core import forks
from safe_ml._core.interrupts import ignoring
from safe_ml._core.statuses import describe_status
from safe_ml._workers import channel, child, file_positions
from safe_ml._workers.errors import Relayed
from safe_ml._workers.memory import Block, Received
from safe_ml._workers.messages import Reply, Request

if TYPE_CHECKING:
    from safe_ml._workers.tasks import Task

    ProcessTask = Task[bytes, Received]

# A fork in the middle of another worker's start would inherit that worker's sockets.
_starting = threading.RLock()
_numbers = itertools.count(1)


def _reset_in_child() -> None:
    global _starting
    _starting = threading.RLock()


forks.in_forked_child(_reset_in_child)


class Worker:
    """Each result lands in a numbered slot, whose block both sides keep mapped and use again."""

    def __init__(self, job: child.Job, kept_slots: int, *, is_alone: bool) -> None:
        # Holds one task at most. Unlike an attribute, it can be emptied atomically.
        self._task: list[weakref.ref[ProcessTask]] = []
        self._kept_slots = kept_slots
        self._blocks: dict[int, Block] = {}
        self._free: deque[int] = deque()
        # The slots whose results are out. A finalizer on a result could lose a signal's exception.
        self._lent: dict[int, weakref.ref[Received]] = {}
        self._slot_numbers = itertools.count()
        with _starting:
            job.before_start()
            self.end, far_end = channel.private_pair()
            self._lifeline, far_lifeline = channel.private_pair()
            context: Any = multiprocessing.get_context(job.start_method)
            forking = context.get_start_method() == "fork"
            files = file_positions.note() if forking else None
            args = (job, far_end, far_lifeline, os.getpid(), files, is_alone)
            self.process: multiprocessing.Process = context.Process(
                target=child.main, args=args, name=_Name(job.fixes), daemon=True
            )
            with channel.passing_to_child(far_end, far_lifeline):
                _start_with_sigint_blocked(self.process, forking)

    @property
    def is_busy(self) -> bool:
        return bool(self._task)

    def is_doing(self, task: ProcessTask) -> bool:
        return weakref.ref(task) in self._task

    def take_task(self) -> ProcessTask | None:
        """Make the worker forget its task, and return that. Of two threads that ask, only one gets it."""
        try:
            return self._task.pop()()
        except IndexError:
            return None

    def send(self, task: ProcessTask) -> None:
        self._task.append(weakref.ref(task))
        for slot in [slot for slot, received in self._lent.items() if received() is None]:
            del self._lent[slot]
            self._free.append(slot)
        unwanted: list[int] = []
        usable: list[int] = []
        while self._free:
            slot = self._free.pop()
            block = self._blocks.get(slot)
            if block and not block.inherited and len(usable) <= self._kept_slots:
                usable.append(slot)
            else:
                self._blocks.pop(slot, None)
                unwanted.append(slot)
        self._slot = usable.pop(0) if usable else next(self._slot_numbers)
        self._free.extend(reversed(usable))
        request = Request(task.request, self._slot, unwanted)
        channel.send(self.end, pickle.dumps(tuple(request), pickle.HIGHEST_PROTOCOL))

    def receive(self) -> Received | Relayed | OSError:
        message, descriptor = channel.receive(self.end)
        reply, slot = Reply(*pickle.loads(message)), self._slot
        if reply.has_new_block:
            self._blocks.pop(slot, None)
            try:
                self._blocks[slot] = _map_and_close(descriptor)
            except OSError as error:
                self._free.append(slot)
                return error
        if reply.error is None and reply.inline is None:
            received = Received(reply.structure, self._blocks[slot])
            self._lent[slot] = weakref.ref(received)
            return received
        self._free.append(slot)
        return reply.error or Received(reply.structure, reply.inline or bytearray())

    def hang_up(self) -> None:
        """Make an idle worker exit, and interrupt any exchange with it. Any thread may call this."""
        with ignoring(OSError):  # It is closed already.
            self.end.shutdown(socket.SHUT_RDWR)

    def reap(self, grace: float) -> str:
        """End the process, by force after `grace` seconds, and say how it ended."""
        self.process.join(grace)
        if self.process.exitcode is None:
            self.process.kill()
            self.process.join()
        self.end.close()
        self._lifeline.close()
        self._blocks.clear()
        if self.process.exitcode is None:
            time.sleep(0.05)  # Another thread has reaped it, and is about to record its status.
        return f"worker {self.process.pid} {describe_status(self.process.exitcode, with_number=True)}"


def _map_and_close(descriptor: int | None) -> Block:
    if descriptor is None:
        raise OSError("could not receive shared memory from a worker: this process has too many open files")
    try:
        return Block(descriptor)
    finally:
        os.close(descriptor)


def _start_with_sigint_blocked(process: multiprocessing.Process, forking: bool) -> None:
    """Keep Ctrl-C from a forked child until it has set its handlers. Unlike those, a mask works anywhere."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT] if forking else [])
    try:
        process.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class _Name(str):
    """A process name that prepares a fresh interpreter as it is unpickled there.

    The name is the only thing of ours that such a child reads before it imports the main module,
    which may need a fix for its own imports.
    """

    _fixes: list[str]

    def __new__(cls, fixes: Sequence[str]) -> _Name:
        name = super().__new__(cls, f"safe_ml-worker-{next(_numbers)}")
        name._fixes = list(fixes)
        return name

    def __reduce__(self) -> Any:
        if multiprocessing.context.get_spawning_popen() is None:
            return str, (str(self),)
        return operator.getitem, ((_Prologue(self._fixes), str(self)), 1)


class _Prologue:
    def __init__(self, fixes: list[str]) -> None:
        self._fixes = fixes

    def __reduce__(self) -> Any:
        # Source text, because safe_ml may not be importable until the child has the parent's path.
        source = (
            "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); sys.path[:] = path; "
            "import safe_ml; safe_ml.patch(only=fixes)"
        )
        return exec, (source, {"path": sys.path, "fixes": self._fixes})
