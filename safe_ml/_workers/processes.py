"""A pool of processes that replaces the dead and leaves nothing behind."""

from __future__ import annotations

import threading
import weakref
from multiprocessing.util import Finalize
from typing import TYPE_CHECKING, Any, Callable, Sequence

from safe_ml._workers.dispatcher import Dispatcher
from safe_ml._workers.errors import Relayed
from safe_ml._workers.tasks import Pool, Task
from safe_ml._workers.worker import Worker

if TYPE_CHECKING:
    from safe_ml._workers.child import Job


class ProcessPool(Pool):
    """Gives each task's request, which is bytes, to `job` in a worker. The outcome is a `Parcel`.

    Args:
        depth: How many tasks are usually outstanding, which bounds the memory kept for reuse.
        on_death: Told, on the caller's thread, of each death that the pool makes good.
        fixes: What a worker in a fresh interpreter turns on before it imports the main module.
    """

    def __init__(
        self, count: int, job: Job, depth: int, on_death: Callable[[str], object], fixes: Sequence[str] = ()
    ) -> None:
        super().__init__()
        self._count = count
        self._on_death = on_death
        self._worker_arguments = (job, fixes, depth // count + 1)
        self._maintaining = threading.Lock()
        # It never refers to the job, so a job that refers to this pool's owner can still be collected.
        self._dispatcher = Dispatcher()
        # Unlike weakref.finalize, this runs before multiprocessing's own clean-up, and in its children.
        self._stop = Finalize(self, self._dispatcher.stop, exitpriority=15)
        try:
            self._start_workers()
            self._dispatcher.start()
        except BaseException:
            self.close()
            raise

    def submit(self, task: Task) -> None:
        self.check_open()
        self._dispatcher.submit(task)

    def wait(self, task: Task, timeout: float | None) -> Any:
        self.check_open()
        self._start_workers()
        outcome = super().wait(task, timeout)
        self._log_deaths()
        return outcome.rebuild() if isinstance(outcome, Relayed) else outcome

    def close(self) -> None:
        super().close()
        self._stop()

    def check_open(self) -> None:
        super().check_open()
        if self._dispatcher.failure:
            raise RuntimeError("the workers could not be supervised") from self._dispatcher.failure
        if not self._stop.still_active():
            raise RuntimeError("the workers have been stopped, because Python is exiting")

    def _maintain(self) -> None:
        self._log_deaths()
        # Only for waiting work, or workers that die as they start would be replaced for ever.
        if self._dispatcher.backlog:
            self._start_workers()

    def _log_deaths(self) -> None:
        with self._maintaining:
            while self._dispatcher.death_messages:
                self._on_death(self._dispatcher.death_messages.popleft())

    def _start_workers(self) -> None:
        # A fork from the dispatcher's thread could catch the caller in the middle of a native library.
        with self._maintaining:
            for _ in range(self._count - len(self._dispatcher.workers)):
                worker = Worker(*self._worker_arguments)
                self._dispatcher.add(worker)
                if self._closed:  # By another thread, which may have missed this worker.
                    worker.reap(0)
                    return

    def _abandon(self, task: Task) -> None:
        task.request = None
        for worker in list(self._dispatcher.workers):
            if worker.task == weakref.ref(task):
                worker.process.kill()
