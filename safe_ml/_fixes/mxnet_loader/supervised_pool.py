"""A ``multiprocessing.Pool`` on supervised workers, for a DataLoader subclass that makes its own.

multiprocessing's code still splits the work, orders the results and runs the callbacks::

    SupervisedPool --calls--> _FrontEnd --its task thread--> _BackEnd.send --> worker
                                        <-its result thread- _BackEnd.receive <--
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import math
import multiprocessing.pool
import operator
import os
import pickle
import queue
import time
from collections import deque
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any, Callable, Iterable, Iterator, Tuple

from safe_ml._fixes.mxnet_loader import FIX, arrays, queues
from safe_ml._fixes.mxnet_loader.job import LoaderJob, pickle_for_new_interpreter
from safe_ml._fixes.mxnet_loader.seeds import EpochSeeds, SeedSource, WorkerStreams, generators_seeded_by
from safe_ml._workers.errors import Relayed
from safe_ml._workers.pool_adapter import pack_result, read_result
from safe_ml._workers.processes import ProcessPool
from safe_ml._workers.tasks import POLL_SECONDS, Task

if TYPE_CHECKING:
    from safe_ml._workers.packing import Package
    from safe_ml._workers.worker import ProcessTask

# multiprocessing's number for a call to the pool, and for a piece of that call.
_Key = Tuple[int, int]
_POOLS_MADE = "_safe_ml_pools_made"
# How soon a death is logged while nobody waits for a result.
_REPORT_SECONDS = 0.5
# For the error about a batch that was lost with its worker.
_recent_deaths: deque[str] = deque(maxlen=64)


def take_over(loader: Any, original: Callable[..., None], pool: Any, *args: Any, **kwargs: Any) -> bool:
    """Start `pool`, which is not yet initialised, as a SupervisedPool. Returns False to leave it to stock."""
    try:
        given = inspect.signature(original).bind(pool, *args, **kwargs).arguments
    except TypeError:
        return False
    count, initializer = given.get("processes"), given.get("initializer")
    if count is None:
        count = getattr(os, "process_cpu_count", os.cpu_count)() or 1
    if not hasattr(count, "__index__") or count < 1 or not (initializer is None or callable(initializer)):
        return False  # Stock raises in its own words.
    if given.get("maxtasksperchild") is not None:
        FIX.report.decided(f"{type(loader).__name__} keeps its own pool, which sets maxtasksperchild")
        return False
    start_method = (given.get("context") or multiprocessing).get_start_method()
    job = _CallJob(partial(initializer, *given.get("initargs", ())) if initializer else None)
    job.start_method = start_method
    # A loader may make a pool for each epoch.
    epoch = vars(loader).get(_POOLS_MADE, 0)
    vars(loader)[_POOLS_MADE] = epoch + 1
    back_end = _BackEnd(operator.index(count), job, SeedSource(start_method == "fork").for_epoch(epoch))
    vars(pool).update(_front_end=_FrontEnd(back_end), _back_end=back_end, _processes=count)
    pool.__class__ = SupervisedPool
    FIX.report.decided(f"the pool of {type(loader).__name__} is supervised")
    return True


class SupervisedPool(multiprocessing.pool.Pool):
    """`take_over` makes these. ``apply``, ``map`` and the like are inherited, and call the methods here."""

    _front_end: Any
    _back_end: _BackEnd
    _processes: int

    @property
    def _state(self) -> Any:
        return self._front_end._state

    @property
    def _pool(self) -> list[multiprocessing.Process]:
        return self._back_end.processes()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._front_end, name)

    def __del__(self) -> None:
        """The front end gives the warning about a pool that was left running."""

    def apply_async(self, *args: Any, **kwargs: Any) -> Any:
        return self._replacing_dead(self._front_end.apply_async(*args, **kwargs))

    def _map_async(
        self, func: Any, iterable: Any, mapper: Any, chunksize: int | None = None, *callbacks: Any
    ) -> Any:
        """Behind ``map``, ``starmap`` and their asynchronous forms."""
        items = iterable if hasattr(iterable, "__len__") else list(iterable)
        if chunksize is None:  # The front end does not know how many workers there are.
            chunksize = -(-len(items) // (4 * self._processes))
        return self._replacing_dead(self._front_end._map_async(func, items, mapper, chunksize, *callbacks))

    def imap(self, func: Any, iterable: Any, chunksize: Any = 1) -> Any:
        return self._imap(self._front_end.imap, func, iterable, chunksize)

    def imap_unordered(self, func: Any, iterable: Any, chunksize: Any = 1) -> Any:
        return self._imap(self._front_end.imap_unordered, func, iterable, chunksize)

    def _imap(self, imap: Callable[..., Any], func: Any, iterable: Any, chunksize: int) -> Any:
        if chunksize <= 1:
            return self._replacing_dead(imap(func, iterable, chunksize))
        # Given a chunk size, the front end would hide its result object inside a generator.
        chunks = self._replacing_dead(imap(partial(_map_chunk, func), _chunks(iterable, chunksize)))
        return (item for chunk in chunks for item in chunk)

    def _replacing_dead(self, result: Any) -> Any:
        """Have whoever waits for `result` replace dead workers.

        A fork from a background thread would stop MXNet's engine in the middle of a training step.
        """
        if isinstance(result, multiprocessing.pool.IMapIterator):
            return _Results(result, self._back_end)
        return _Result(result, self._back_end)

    def close(self) -> None:
        self._front_end.close()

    def terminate(self) -> None:
        self._front_end.terminate()
        self._back_end.close()

    def join(self) -> None:
        results = self._front_end._result_handler
        while self._state != multiprocessing.pool.RUN and results.is_alive():
            self._back_end.replace_dead()
            results.join(POLL_SECONDS)
        self._front_end.join()
        self._back_end.join()


def _chunks(iterable: Iterable[Any], size: int) -> Iterator[list[Any]]:
    items = iter(iterable)
    while True:
        chunk = list(itertools.islice(items, size))
        if not chunk:
            return
        yield chunk


def _map_chunk(function: Callable[[Any], Any], chunk: list[Any]) -> list[Any]:
    return [function(item) for item in chunk]


class _Result(multiprocessing.pool.ApplyResult):  # type: ignore[type-arg]
    """What ``apply_async`` and ``map_async`` return. ``get`` and ``successful`` are inherited."""

    def __init__(self, result: Any, back_end: _BackEnd) -> None:
        self._result = result
        self._back_end = back_end

    def __getattr__(self, name: str) -> Any:
        return getattr(self._result, name)

    def ready(self) -> bool:
        self._back_end.replace_dead()
        return bool(self._result.ready())

    def wait(self, timeout: float | None = None) -> None:
        for seconds in _short_waits(timeout):
            if self.ready():
                return
            self._result.wait(seconds)


class _Results:
    """What ``imap`` returns."""

    def __init__(self, results: Any, back_end: _BackEnd) -> None:
        self._results = results
        self._back_end = back_end

    def __iter__(self) -> _Results:
        return self

    def next(self, timeout: float | None = None) -> Any:
        for seconds in _short_waits(timeout):
            self._back_end.replace_dead()
            # Not next(seconds), whose TimeoutError could as well be the call's own.
            with self._results._cond:
                if self._results._items or self._results._index == self._results._length:
                    break
                self._results._cond.wait(seconds)
        return self._results.next(0)

    __next__ = next


def _short_waits(timeout: float | None) -> Iterator[float]:
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    while time.monotonic() < deadline:
        yield max(0, min(POLL_SECONDS, deadline - time.monotonic()))


class _FrontEnd(multiprocessing.pool.ThreadPool):
    """A stock pool whose two queues lead to the back end. Its one worker thread gets nothing to do."""

    _inqueue: Any

    def __init__(self, back_end: _BackEnd) -> None:
        self._back_end = back_end
        super().__init__(1)

    def _setup_queues(self) -> None:
        self._inqueue, self._outqueue = queue.SimpleQueue(), self._back_end.outcomes
        self._quick_put = partial(_send_or_finish, self._back_end, self._inqueue)
        self._quick_get = self._back_end.receive


def _send_or_finish(back_end: _BackEnd, idle_thread: queue.SimpleQueue[None], call: Any) -> None:
    if call is None:
        idle_thread.put(None)
        back_end.drain()
    else:
        back_end.send(*call)


class _BackEnd(ProcessPool):
    def __init__(self, count: int, job: _CallJob, seeds: EpochSeeds) -> None:
        super().__init__(count, job, count, _note_death)
        self.outcomes: queue.SimpleQueue[tuple[_Key, Any] | None] = queue.SimpleQueue()
        self._seeds = tuple(seeds)
        self._numbers = itertools.count()
        # The pool refers to tasks only weakly, and a call must run even if its result is dropped.
        self._unfinished: dict[_Key, ProcessTask] = {}

    def processes(self) -> list[multiprocessing.Process]:
        return [worker.process for worker in list(self._dispatcher.workers)]

    def send(self, call: int, piece: int, function: Any, args: Any, kwargs: Any) -> None:
        number = next(self._numbers)
        request = bytes(ForkingPickler.dumps((function, args, kwargs, self._seeds, number)))
        task: ProcessTask = Task(request, lambda: f"result {number} of a loader's own pool")
        task.outcome = _Forwarder(self.outcomes, (call, piece))  # type: ignore[assignment]
        self._unfinished[call, piece] = task
        self.submit(task)

    def receive(self) -> tuple[int, int, tuple[bool, object]] | None:
        """Wait for the next result, in multiprocessing's form. None is the front end's signal to stop."""
        while True:
            self._report_deaths()
            with contextlib.suppress(queue.Empty):
                item = self.outcomes.get(timeout=_REPORT_SECONDS)
                break
        if item is None:
            return None
        key, outcome = item
        del self._unfinished[key]
        return (*key, _success_and_value(outcome))

    def replace_dead(self) -> None:
        if self._dispatcher.failure:
            self.check_open()
        if self._dispatcher.backlog and len(self._dispatcher.workers) < self._count:
            self._start_workers()
        if self._dispatcher.death_messages:
            self._report_deaths()


def _note_death(message: str) -> None:
    _recent_deaths.append(message)
    FIX.report.recovered(message)


def _success_and_value(outcome: Any) -> tuple[bool, object]:
    if isinstance(outcome, (Relayed, BaseException)):
        return False, outcome.rebuild() if isinstance(outcome, Relayed) else outcome
    try:
        return True, read_result(outcome)
    except Exception as error:
        return False, error


class _Forwarder:
    """Takes the place of one task's queue, so that one thread can wait for all of them."""

    def __init__(self, outcomes: queue.SimpleQueue[Any], key: _Key) -> None:
        self._outcomes = outcomes
        self._key = key

    def put(self, outcome: object) -> None:
        self._outcomes.put((self._key, outcome))


class _CallJob(LoaderJob):
    ends_as_in_stock_pool = True

    def __init__(self, initializer: Callable[[], object] | None) -> None:
        super().__init__()
        self._initializer = initializer

    def __reduce__(self) -> Any:
        return pickle_for_new_interpreter(_CallJob, self._initializer)

    def set_up(self) -> None:
        super().set_up()
        for kind in arrays.DENSE:
            ForkingPickler.register(kind, _reduce_in_worker)
        # A seed that the user's initializer sets wins.
        self._streams = WorkerStreams(generators_seeded_by(self._initializer) if self._initializer else ())

    def run(self, request: bytes) -> Package:
        function, args, kwargs, seeds, number = pickle.loads(request)
        self._streams.seed(EpochSeeds(*seeds), number)
        return pack_result(function(*args, **kwargs))


def _reduce_in_worker(array: Any) -> Any:
    """Send a small array by value even if it is shared, since a descriptor dies with its worker."""
    if arrays.Layout.of(array).size < queues.SMALLEST_SHARED:
        return arrays.reduce_dense(array)
    return _fetch, (os.getpid(), *queues.reduce(array))


def _fetch(worker: int, rebuild: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    try:
        return rebuild(*args)
    except (ConnectionError, FileNotFoundError, EOFError) as error:
        raise RuntimeError(f"{_fate_of(worker)}, and a batch that it had finished went with it") from error


def _fate_of(worker: int) -> str:
    for seconds in _short_waits(4 * _REPORT_SECONDS):
        for message in list(_recent_deaths):
            if message.startswith(f"worker {worker} "):
                return message.partition(";")[0]
        time.sleep(seconds)
    return f"worker {worker} has ended"
