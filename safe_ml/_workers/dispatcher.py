"""The thread that hands tasks to idle workers and collects their results while the caller computes."""

from __future__ import annotations

import contextlib
import select
import socket
import threading
import time
from collections import deque
from typing import TYPE_CHECKING

from safe_ml._workers import channel

if TYPE_CHECKING:
    import weakref

    from safe_ml._workers.tasks import Task
    from safe_ml._workers.worker import Worker

ATTEMPTS = 3
# How long a worker that is idle, or dying, gets to flush its output and exit by itself.
_GRACE = 0.5


class Dispatcher:
    """Other threads only append, read and ring. With no lock, a finalizer can stop it from anywhere."""

    def __init__(self) -> None:
        self.workers: list[Worker] = []
        self.backlog: deque[weakref.ref[Task]] = deque()
        self.obituaries: deque[str] = deque()
        self.failure: BaseException | None = None
        self._stopping = False
        self._bell, self._ear = channel.private_pair()
        self._thread = threading.Thread(target=self._run, name="safe_ml-dispatcher", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def ring(self) -> None:
        with contextlib.suppress(OSError):  # It has been rung enough, or has stopped.
            self._bell.send(b"!", socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def stop(self) -> None:
        self._stopping = True
        for worker in list(self.workers):
            worker.hang_up()
        self.ring()
        if self._thread.ident is None:
            self._dismiss()
        elif self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self) -> None:
        try:
            while not self._stopping:
                self._hand_out()
                self._collect()
        except BaseException as error:
            self.failure = error
        finally:
            self._dismiss()

    def _hand_out(self) -> None:
        for worker in list(self.workers):
            while worker.task is None and self.backlog:
                reference = self.backlog.popleft()
                request = getattr(reference(), "request", None)
                if request is not None:
                    worker.task = reference
                    with contextlib.suppress(ConnectionError):  # Collecting will find it dead.
                        worker.send(request)

    def _collect(self) -> None:
        by_descriptor = {worker.end.fileno(): worker for worker in list(self.workers)}
        poller = select.poll()
        for descriptor in (self._ear.fileno(), *by_descriptor):
            poller.register(descriptor, select.POLLIN)
        for descriptor, _ in poller.poll():
            if self._stopping:
                return
            if descriptor in by_descriptor:
                self._hear(by_descriptor[descriptor])
            else:
                self._ear.recv(4096)

    def _hear(self, worker: Worker) -> None:
        try:
            outcome = worker.receive()
        except (EOFError, ConnectionError):
            if not self._stopping:
                self._bury(worker)
            return
        task = worker.task and worker.task()
        worker.task = None
        if task:
            task.outcome.put(outcome)

    def _bury(self, worker: Worker) -> None:
        fate = worker.reap(_GRACE)
        self.workers.remove(worker)
        task = worker.task and worker.task()
        if not (worker.task and task and task.request is not None):
            self.obituaries.append(f"{fate}; another takes its place")
            return
        task.deaths += 1
        fate += f" while making {task.describe()}"
        if task.deaths < ATTEMPTS:
            self.obituaries.append(f"{fate}; another takes its place and the work is redone")
            self.backlog.appendleft(worker.task)
        else:
            task.outcome.put(
                RuntimeError(f"{fate}; giving up, as each of {ATTEMPTS} attempts lost its worker")
            )

    def _dismiss(self) -> None:
        workers, self.workers = self.workers, []
        for worker in workers:
            worker.hang_up()
        deadline = time.monotonic() + _GRACE
        for worker in workers:
            worker.reap(0 if worker.task else max(0, deadline - time.monotonic()))
        self._bell.close()
        self._ear.close()
