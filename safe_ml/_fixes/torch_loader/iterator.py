"""Wrappers for the methods of PyTorch's multi-process iterator. The patch and the subclass both use them."""

from __future__ import annotations

import multiprocessing.connection
import multiprocessing.process
from typing import Any

import torch

from safe_ml._core import forks
from safe_ml._core.patches import Args, Kwargs, Original
from safe_ml._core.statuses import describe_status
from safe_ml._core.weak import WeakMembers
from safe_ml._fixes.torch_loader import FIX
from safe_ml._fixes.torch_loader.compiler import uncompiled
from safe_ml._fixes.torch_loader.context import LoaderWithContext

# A dying worker closes its sockets a moment before it can be waited for.
_SECONDS_TO_DIE = 1.0

iterators: WeakMembers[Any] = WeakMembers()


def _disown_workers() -> None:
    """A forked child would end its parent's workers when it collects their iterator, and when it exits."""
    for iterator in iterators:
        iterator._shutdown_workers = int  # A call that does nothing, and runs no Python.
        workers = getattr(iterator, "_workers", ())
        multiprocessing.process._children.difference_update(workers)  # type: ignore[attr-defined]
        if getattr(iterator, "_worker_pids_set", False):
            # PyTorch files them under the iterator's address, which a new iterator may get.
            torch._C._remove_worker_pids(id(iterator))
    iterators.clear()


forks.in_forked_child(_disown_workers)


@uncompiled
def construct(original: Original, args: Args, kwargs: Kwargs) -> None:
    # SafeTorchDataLoader comes here twice if the patch is on as well.
    if len(args) > 1 and type(args[1]) is not LoaderWithContext:
        with FIX.report.bookkeeping():
            iterators.add(args[0])
            args = (args[0], LoaderWithContext(args[1]), *args[2:])
    original(*args, **kwargs)


@uncompiled
def try_get_data(original: Original, args: Args, kwargs: Kwargs) -> Any:
    """Add to stock's errors which worker has died, and how."""
    try:
        return original(*args, **kwargs)
    except (ConnectionError, EOFError, FileNotFoundError) as error:  # From asking a worker for a descriptor.
        pids = ", ".join(str(worker.pid) for worker in _wait_for_deaths(args[0]))
        if not pids:
            raise
        message = f"DataLoader worker (pid(s) {pids}) exited unexpectedly"
        raise RuntimeError(_with_causes(message, args[0])) from error
    except RuntimeError as error:
        if str(error).endswith("exited unexpectedly"):
            error.args = (_with_causes(str(error), args[0]),)
        raise


def _wait_for_deaths(iterator: Any) -> list[Any]:
    running = [worker for worker, status in zip(iterator._workers, iterator._workers_status) if status]
    ended = multiprocessing.connection.wait([worker.sentinel for worker in running], _SECONDS_TO_DIE)
    for worker in running:
        if worker.sentinel in ended and worker in multiprocessing.active_children():
            worker.join(_SECONDS_TO_DIE)
    return [worker for worker in running if worker.exitcode is not None]


def _with_causes(message: str, iterator: Any) -> str:
    causes = [
        f"worker {number} (pid {worker.pid}) {describe_status(worker.exitcode, with_number=True)}"
        for number, worker in enumerate(iterator._workers)
        if worker.exitcode
    ]
    return f"{message}: {', '.join(causes)}" if causes else message
