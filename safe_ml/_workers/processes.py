"""A pool of processes that replaces the dead and leaves nothing behind."""

from __future__ import annotations

import threading
from multiprocessing.util import Finalize
from typing import TYPE_CHECKING, Callable

from safe_ml._workers.dispatcher import Dispatcher
from safe_ml._workers.memory import Received
from safe_ml._workers.tasks import POLL_SECONDS, Pool
from safe_ml._workers.worker import Worker

if TYPE_CHECKING:
    from safe_ml._workers.child import Job
    from safe_ml._workers.worker import ProcessTask


class ProcessPool(Pool[bytes, Received]):
    """Gives each task's request to `job` in a worker.

    Args:
        depth: How many tasks are usually outstanding, which bounds the memory kept for reuse.
        on_death: Told, on a caller's thread, of each death that the pool makes good.
    """

    def __init__(self, count: int, job: Job, depth: int, on_death: Callable[[str], object]) -> None:
        super().__init__()
        self._count = count
        self._job = job
        self._kept_slots = depth // count + 1
        self._on_death = on_death
        self._lock = threading.Lock()
        # Until it drains it has no reference to the job, which may refer to this pool's owner.
        self._dispatcher = Dispatcher()
        # Unlike weakref.finalize, this runs before multiprocessing's own clean-up, and in its children.
        self._stop = Finalize(self, self._dispatcher.stop, exitpriority=15)
        try:
            self._start_workers()
            self._dispatcher.start()
        except BaseException:
            self.close()
            raise

    def submit(self, task: ProcessTask) -> None:
        self.check_open()
        self._dispatcher.submit(task)

    def poll(self, task: ProcessTask, seconds: float = POLL_SECONDS) -> Received | BaseException:
        # Only for waiting work, or workers that die as they start would be replaced for ever.
        if self._dispatcher.backlog and len(self._dispatcher.workers) < self._count:
            self.check_open()
            self._start_workers()
        try:
            return super().poll(task, seconds)
        finally:
            self._report_deaths()

    def drain(self) -> None:
        """Let the workers end once the tasks submitted so far are done. Submit no more."""
        self._dispatcher.drain(self)

    def join(self) -> None:
        """Wait until a drained or closed pool's workers have gone."""
        while not self._dispatcher.join(POLL_SECONDS):
            if self._dispatcher.backlog:
                self._start_workers()

    def close_when_idle(self, seconds: float) -> None:
        """Drop the tasks that have not begun, and wait so long for the workers to finish theirs and end."""
        self.closed = True
        for reference in self._dispatcher.backlog.copy():
            task = reference()
            if task:
                task.abandoned = True
        self.drain()
        self._dispatcher.join(seconds)

    def close(self) -> None:
        super().close()
        self._stop()

    def check_open(self) -> None:
        super().check_open()
        if self._dispatcher.failure:
            raise RuntimeError("the workers could not be supervised") from self._dispatcher.failure
        if not self._stop.still_active():
            raise RuntimeError("the workers have been stopped, because Python is exiting")

    def _report_deaths(self) -> None:
        with self._lock:
            while self._dispatcher.death_messages:
                self._on_death(self._dispatcher.death_messages.popleft())

    def _start_workers(self) -> None:
        # A fork from the dispatcher's thread could catch the caller in the middle of a native library.
        with self._lock:
            while len(self._dispatcher.workers) < self._count and not self._dispatcher.stopping:
                worker = Worker(self._job, self._kept_slots, is_alone=self._count == 1)
                self._dispatcher.add(worker)
                if self._dispatcher.stopping:  # Another thread has stopped it, and may have missed this one.
                    worker.reap(0)

    def _abandon(self, task: ProcessTask) -> None:
        task.abandoned = True
        for worker in list(self._dispatcher.workers):
            if worker.is_doing(task):
                worker.process.kill()
