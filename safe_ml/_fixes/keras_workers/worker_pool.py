"""The part of ``multiprocessing.Pool`` that Keras uses, in a pool that notices a dead worker."""

from __future__ import annotations

import collections
import contextlib
import multiprocessing
import pickle
import socket
import threading
import time
from multiprocessing import connection, util
from typing import Any, Callable

from safe_ml._fixes.keras_workers import FIX
from safe_ml._fixes.keras_workers.worker_process import LIVENESS_CHECK_S, Worker

ATTEMPTS = 3
_EXIT_GRACE_S = 2.0


class Task:
    """One batch to be made, with the interface of ``AsyncResult``."""

    def __init__(self, function: Any = None, args: tuple[Any, ...] = ()) -> None:
        self.function = function
        self.args = args
        self.attempts = 0
        self._done = threading.Event()
        self._succeeded = False
        self._value: Any = None

    def finish(self, succeeded: bool, value: Any) -> None:
        self._succeeded, self._value = succeeded, value
        self._done.set()

    def ready(self) -> bool:
        return self._done.is_set()

    def successful(self) -> bool:
        return self._succeeded

    def wait(self, timeout: float | None = None) -> None:
        self._done.wait(timeout)

    def get(self, timeout: float | None = None) -> Any:
        if not self._done.wait(timeout):
            raise multiprocessing.TimeoutError
        if not self._succeeded:
            raise self._value
        return self._value


class SupervisedPool:
    """Gives each worker one task at a time, so that it is known what a dead one was doing.

    With `repeatable`, a task is ``function(dataset id, index)`` and a lost one is done again.
    Without it the task reads a stream, whose position died with the worker, and a lost one fails.
    """

    def __init__(self, size: int, start_worker: Callable[[], Worker], *, repeatable: bool) -> None:
        if size < 1:
            raise ValueError(f"a pool needs at least 1 worker, not {size}")
        self._size = size
        self._start_worker = start_worker
        self._repeatable = repeatable
        # Only the supervisor touches these, until it has been joined.
        self._workers: dict[Worker, Task | None] = {}
        self._failure: Exception | None = None
        self._waiting: collections.deque[Task] = collections.deque()
        self._closed = self._terminated = False
        self._alarm, self._bell = socket.socketpair()
        self._bell.setblocking(False)
        # At once, as on stock: a worker has the dataset as it was when the worker was forked.
        while len(self._workers) < size and not self._failure:
            self._hire()
        self._supervisor = threading.Thread(target=self._supervise, name="safe_ml-keras-workers", daemon=True)
        # Before multiprocessing ends its children at exit, which would look like workers dying.
        self._at_exit = util.Finalize(None, self.terminate, exitpriority=15)
        self._supervisor.start()

    def apply_async(self, func: Callable[..., Any], args: tuple[Any, ...] = ()) -> Task:
        task = Task(func, args)
        self._waiting.append(task)
        self._wake_supervisor()
        return task

    def close(self) -> None:
        self._closed = True
        self._wake_supervisor()

    def terminate(self) -> None:
        """Kill the workers and wait until they are gone."""
        self._terminated = True
        self._wake_supervisor()
        # The supervisor may be waiting for one of them.
        for worker in list(self._workers):
            worker.process.kill()
        self.join()

    def join(self) -> None:
        if self._supervisor.is_alive():
            self._supervisor.join()

    def unfinished(self) -> list[Task]:
        """What a terminated pool will never do."""
        return [task for task in (*self._workers.values(), *self._waiting.copy()) if task]

    def _wake_supervisor(self) -> None:
        # The bell is full if it has been rung already, and closed if the supervisor has left.
        with contextlib.suppress(OSError):
            self._bell.send(b"!")

    def _supervise(self) -> None:
        try:
            while not self._terminated and not (self._closed and not self.unfinished()):
                try:
                    self._hand_out()
                    self._collect()
                except Exception as error:  # Such as MemoryError, which the reader has to hear of.
                    self._failure = error
                    self._waiting.extendleft(filter(None, self._workers.values()))
                    self._release_workers()
                    self._workers.clear()
        finally:
            self._release_workers()
            self._alarm.close()
            self._bell.close()
            self._at_exit.cancel()

    def _release_workers(self) -> None:
        deadline = time.monotonic() + (0 if self._terminated else _EXIT_GRACE_S)
        for worker in self._workers:
            worker.dismiss()
        for worker in self._workers:
            worker.reap(max(0, deadline - time.monotonic()))

    def _hire(self) -> None:
        try:
            self._workers[self._start_worker()] = None
        except Exception as error:
            self._failure = error

    def _hand_out(self) -> None:
        while self._waiting and not self._terminated:
            idle = next((worker for worker, task in self._workers.items() if task is None), None)
            if self._failure:
                self._waiting.popleft().finish(False, self._failure)
            elif idle:
                task = self._workers[idle] = self._waiting.popleft()
                task.attempts += 1
                idle.send(task.function, task.args)
            elif len(self._workers) < self._size:
                self._hire()
            else:
                return

    def _collect(self) -> None:
        channels = [self._alarm, *(worker.channel for worker in self._workers)]
        ready = connection.wait(channels, LIVENESS_CHECK_S)
        if self._alarm in ready:
            self._alarm.recv(4096)
        for worker, task in list(self._workers.items()):
            if worker.channel not in ready and worker.process.is_alive():
                continue
            reply = worker.receive()
            if reply is None or task is None:
                self._bury(worker, task)
                continue
            self._workers[worker] = None
            self._hand_out()  # First, so that the worker is busy while its batch is unpickled.
            try:
                task.finish(*pickle.loads(reply))
            except Exception as error:
                task.finish(False, error)

    def _bury(self, worker: Worker, task: Task | None) -> None:
        worker.reap(_EXIT_GRACE_S)
        if self._terminated:
            return
        del self._workers[worker]
        death = f"Keras data worker {worker.process.pid} {worker.fate()}"
        if not self._repeatable:
            self._failure = RuntimeError(f"safe_ml: {death}, and its place in the generator is lost")
        elif task is None:
            FIX.report.recovered(f"{death} while idle; another takes its place")
        elif task.attempts < ATTEMPTS:
            FIX.report.recovered(f"{death}; batch {task.args[-1]} is being made again")
        else:
            self._failure = RuntimeError(
                f"safe_ml: {death}; all {ATTEMPTS} workers that tried batch {task.args[-1]} have died. "
                "SIGKILL often means that memory ran out, and SIGSEGV a crash in a native library."
            )
        if task:
            self._waiting.appendleft(task)
