"""Wrappers for the methods of PyTorch's multi-process iterator. The patch and the subclass both use them."""

from __future__ import annotations

import atexit
import contextlib
import functools
import multiprocessing.connection
import multiprocessing.process
import multiprocessing.queues
import os
import sys
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any, Callable

import wrapt

from safe_ml._core import forks
from safe_ml._core.imports import MissingName, check_names
from safe_ml._fixes.torch_loader import FIX, queues, socket_folders
from safe_ml._workers import memory

# A dying worker closes its sockets a moment before it can be waited for.
_SECONDS_TO_DIE = 1.0
_STORAGE_CLASSES = ("UntypedStorage", "_UntypedStorage")
_NEEDS = [
    "DataLoader._get_iterator",
    "_MultiProcessingDataLoaderIter._next_data",
    "_MultiProcessingDataLoaderIter._try_get_data",
    "_MultiProcessingDataLoaderIter._shutdown_workers",
    "torch._C:_remove_worker_pids",
    "torch._C:_VariableFunctions.frombuffer",
    "torch._utils:ExceptionWrapper",
    "torch:Tensor.is_nested",
    "torch.multiprocessing.reductions:SharedCache",
    "torch._C:StorageBase._weak_ref",
    "torch._C:StorageBase._expired",
    "torch._C:StorageBase._free_weak_ref",
    "torch.multiprocessing.reductions:reduce_storage",
    "torch.multiprocessing.reductions:reduce_tensor",
    "multiprocessing.process:_children",
    "multiprocessing.queues:_ForkingPickler",
]


class _Context:
    """The loader's multiprocessing context, except that its processes send their batches our way."""

    # On the class, because an iterator may be collected after the module's names have been cleared.
    is_finalizing = sys.is_finalizing

    def __init__(self, loader: Any) -> None:
        # Not at the top: this module is imported while PyTorch's own import is under way.
        from safe_ml._fixes.torch_loader import receiver, sender

        self._real = loader.multiprocessing_context or sys.modules["torch.multiprocessing"]
        self._run_worker = sender.run_worker
        self.inbox = receiver.Inbox(loader.prefetch_factor or 0)
        self.processes: list[Any] = []
        self._folder_removers: dict[Any, Callable[[], object]] = {}
        self.inherited = False
        _contexts.add(self)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def Process(self, *, target: Any, args: tuple[Any, ...], **options: Any) -> Any:
        folder = None
        if _is_standard(target, args):
            folder = socket_folders.new_name()
            queues.poll_without_selector(args[3])
            target = functools.partial(self._run_worker, target, self.inbox.number, folder)
        else:
            FIX.report.decided("a loader with its own worker loop, queues or pickler keeps stock's transport")
        process = self._real.Process(target=target, args=args, **options)
        self.processes.append(process)
        if folder:
            self._folder_removers[process] = socket_folders.remove_at_exit(folder)
        return process

    def clean_up(self) -> None:
        self.inbox.close()
        for process in list(self._folder_removers):
            if not self.inherited and _has_ended(process):
                self._folder_removers.pop(process, lambda: None)()


def _has_ended(process: Any) -> bool:
    try:
        return process.exitcode is not None
    except ValueError:  # The program has closed it.
        return True


def _is_standard(loop: object, args: tuple[Any, ...]) -> bool:
    """Another loop may use its queues otherwise, and another queue or pickler may carry more than we can."""
    standard: Any = multiprocessing.queues
    return (
        getattr(loop, "__module__", None) == "torch.utils.data._utils.worker"
        and [type(each) for each in args[2:4]] == [standard.Queue] * 2
        and standard._ForkingPickler is ForkingPickler
    )


class _LoaderWithContext(wrapt.ObjectProxy):  # type: ignore[misc]
    """Shows the iterator another context, while the user's loader stays as it is."""

    def __init__(self, loader: Any, context: _Context) -> None:
        super().__init__(loader)
        self._self_context = context

    @property
    def multiprocessing_context(self) -> _Context:
        return self._self_context


_contexts: weakref.WeakSet[_Context] = weakref.WeakSet()


def _disown_workers() -> None:
    """After a plain ``os.fork``, multiprocessing would terminate them when this child exits."""
    for context in list(_contexts):
        context.inherited = True
        multiprocessing.process._children.difference_update(context.processes)  # type: ignore[attr-defined]


forks.in_forked_child(_disown_workers)


@atexit.register
def _empty_cache_of_shared_storages() -> None:
    """Our references keep PyTorch's modules until late at exit, when 1.12 prints an error for each entry."""
    getattr(sys.modules.get("torch.multiprocessing.reductions"), "shared_cache", {}).clear()


def check_support(dataloader: Any) -> None:
    """Raise unless PyTorch and the system have all that the fix relies on."""
    check_names(dataloader, _NEEDS)
    storage = sys.modules.get("torch.storage")
    if not any(hasattr(getattr(storage, name, None), "_new_shared") for name in _STORAGE_CLASSES):
        raise MissingName("this version has no torch.UntypedStorage._new_shared, so the fix stays out")
    try:
        os.close(memory.create(0))
    except OSError as error:
        raise OSError(f"{error}, so the fix stays out") from error


def _uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """``torch.compile`` around a whole training loop would trace our code too, here and in forked workers."""
    disabled: list[Callable[..., Any]] = []

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        # Importing the compiler takes seconds, so wait until the program has.
        if not disabled and hasattr(sys.modules.get("torch._dynamo"), "disable"):
            disabled.append(sys.modules["torch._dynamo"].disable(function))
        return (disabled[0] if disabled else function)(*args, **kwargs)

    return call


@_uncompiled
def construct(original: Callable[..., None], iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
    if "_safe_ml_context" not in vars(iterator):  # It is, if the subclass runs under the patch.
        with FIX.report.bookkeeping():
            context = _Context(loader)
            loader = _LoaderWithContext(loader, context)
            iterator._safe_ml_context = context
    original(iterator, loader, *args, **kwargs)


def shut_down_workers(original: Callable[..., None], iterator: Any) -> None:
    context = vars(iterator).get("_safe_ml_context")
    if context is None or context.is_finalizing():
        original(iterator)
        return
    try:
        if not context.inherited:
            original(iterator)
        elif vars(iterator).get("_worker_pids_set"):
            # PyTorch files them under the iterator's address, which a new iterator may get.
            sys.modules["torch._C"]._remove_worker_pids(id(iterator))
            iterator._worker_pids_set = False
    finally:
        with FIX.report.bookkeeping():
            context.clean_up()


@_uncompiled
def try_get_data(original: Callable[..., Any], iterator: Any, *args: Any, **kwargs: Any) -> Any:
    """Add to stock's errors which worker has died, and how."""
    try:
        return original(iterator, *args, **kwargs)
    except (ConnectionError, EOFError, FileNotFoundError) as error:  # From fetching a worker's descriptor.
        dead = _wait_for_deaths(iterator)
        if not dead:
            raise
        pids = ", ".join(str(worker.pid) for worker in dead)
        message = f"DataLoader worker (pid(s) {pids}) exited unexpectedly"
        raise RuntimeError(_with_causes(message, iterator)) from error
    except RuntimeError as error:
        if str(error).endswith("exited unexpectedly"):
            error.args = (_with_causes(str(error), iterator),)
        raise


def _wait_for_deaths(iterator: Any) -> list[Any]:
    running = [worker for worker, status in zip(iterator._workers, iterator._workers_status) if status]
    # Stock's handler of SIGCHLD raises here if it is the first to notice.
    with contextlib.suppress(RuntimeError):
        ended = multiprocessing.connection.wait([worker.sentinel for worker in running], _SECONDS_TO_DIE)
        for worker in running:
            if worker.sentinel in ended and worker in multiprocessing.active_children():
                worker.join(_SECONDS_TO_DIE)
    return [worker for worker in running if worker.exitcode is not None]


def _with_causes(message: str, iterator: Any) -> str:
    from safe_ml._workers.worker import describe_exit

    causes = [
        f"worker {number} (pid {worker.pid}) {describe_exit(worker.exitcode)}"
        for number, worker in enumerate(iterator._workers)
        if worker.exitcode
    ]
    return f"{message}: {', '.join(causes)}" if causes else message
