"""Prepares a worker process, and then runs stock's loop in it."""

from __future__ import annotations

import os
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

from torch._utils import ExceptionWrapper
from torch.utils.data import _DatasetKind
from torch.utils.data._utils import collate
from torch.utils.data._utils import worker as stock_worker

from safe_ml._core.interrupts import reraise_interrupt
from safe_ml._core.patches import Patches
from safe_ml._fixes.torch_loader import queues, transport
from safe_ml._fixes.torch_loader.blocks import Blocks
from safe_ml._fixes.torch_loader.compiler import uncompiled
from safe_ml._fixes.torch_loader.storages import Storage
from safe_ml._workers import channel, file_positions
from safe_ml._workers.preemption import SigtermGuard

if TYPE_CHECKING:
    import socket

_TORCHDATA_LOOP = "torchdata.stateful_dataloader.worker"
KNOWN_LOOPS = ("torch.utils.data._utils.worker", _TORCHDATA_LOOP)


class Setup(NamedTuple):
    """What a worker gets from the trainer. It has no sockets if the trainer cannot spare them."""

    trainer: int
    files: list[file_positions.OpenFile] | None
    key: int = -1
    end: socket.socket | None = None
    lifeline: socket.socket | None = None


def run(loop: Callable[..., None], setup: Setup, *args: Any) -> None:
    kind, dataset, index_queue, result_queue, _, _, collate_fn = args[:7]
    worker_id, worker_count = args[10:12]
    if setup.lifeline:
        channel.die_with_peer(setup.lifeline)
        if os.getppid() != setup.trainer:
            # Stock's loop ends with its parent, which is a fork server, and dies of the job's SIGTERM.
            Patches().set(stock_worker.ManagerWatchdog, "is_alive", lambda _: True)
    transport.close_inherited_channels()
    is_stream = kind == _DatasetKind.Iterable
    file_positions.make_own(
        setup.files, (dataset, collate_fn), is_stream=is_stream, is_alone=worker_count == 1
    )

    blocks = Blocks()
    Patches().wrap(Storage, "_new_shared", uncompiled(blocks.new_shared))
    collate_tensors = uncompiled(blocks.collate_tensors)
    collators = getattr(collate, "default_collate_fn_map", {})
    for sample_type, collator in collators.items():
        if collator is collate.collate_tensor_fn:
            collators[sample_type] = lambda *args, **kwargs: collate_tensors(
                collate.collate_tensor_fn, args, kwargs
            )

    sender = transport.Sender(setup.key, setup.end, blocks.unsent)
    queues.ResultWriter(result_queue, partial(_dumps_or_error, sender, worker_id, loop.__module__))

    guard = SigtermGuard(setup.trainer, partial(os._exit, 0))  # As PyTorch's own handler does.
    stock_get = index_queue.get

    def get_index(*args: Any, **kwargs: Any) -> Any:
        guard.update()
        blocks.release_unused()
        return stock_get(*args, **kwargs)

    index_queue.get = get_index
    queues.poll_without_selector(index_queue)
    loop(*args)


def _dumps_or_error(sender: transport.Sender, worker_id: int, loop_module: str, item: Any) -> memoryview:
    """Stock drops a result that cannot be pickled, and the trainer waits for it for ever."""
    try:
        return sender.dumps(item)
    except Exception as error:
        reraise_interrupt(error)
        failure = ExceptionWrapper(where=f"in DataLoader worker process {worker_id} while sending a batch")
    index, result = item
    is_torchdata = loop_module == _TORCHDATA_LOOP
    batch = result[0] if is_torchdata and isinstance(index, int) else result
    if isinstance(batch, ExceptionWrapper):  # Only its class can be at fault.
        failure.exc_type, failure.exc_msg, failure.where = RuntimeError, batch.exc_msg, batch.where
    if is_torchdata:  # It sends the worker's state with each batch, and by itself at the start.
        failure = (failure, worker_id, None) if isinstance(index, int) else type(result)(worker_id, failure)
    return sender.dumps((index, failure))
