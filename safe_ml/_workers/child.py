"""The life of a worker process: it answers one request at a time until its parent has gone."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import pickle
import signal
import socket
from typing import TYPE_CHECKING, Sequence

from safe_ml._workers import channel, file_positions, memory
from safe_ml._workers.errors import Relayed
from safe_ml._workers.messages import Reply, Request
from safe_ml._workers.preemption import SigtermGuard

if TYPE_CHECKING:
    from safe_ml._workers.packing import Outgoing

# A smaller result is cheaper to send through the socket.
_SMALLEST_SHARED = 64 * 1024
_STDERR = 2


class Job:
    """What the workers of a pool do. It must pickle, unless they are forked."""

    start_method: str | None = None
    """multiprocessing's default, if None."""
    fixes: Sequence[str] = ()
    """What a worker in a fresh interpreter turns on before it imports the main module."""
    ends_as_in_stock_pool = False
    """Whether a worker ends on SystemExit, and runs the handler that it inherits on its parent's SIGTERM."""
    is_stream = False
    """Whether the samples come in sequence, not by index. See `file_positions.make_own`."""

    def before_start(self) -> None:
        """Runs in the parent, before each worker starts."""

    def set_up(self) -> None:
        """Runs once in each worker."""

    def run(self, request: bytes) -> Outgoing:
        raise NotImplementedError

    def tear_down(self) -> None:
        """Runs in each worker that ends in good order."""


def main(
    job: Job,
    end: socket.socket,
    lifeline: socket.socket,
    parent: int,
    files: list[file_positions.OpenFile] | None,
    is_alone: bool,
) -> None:
    _reset_signals()
    if not job.ends_as_in_stock_pool:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    guard = SigtermGuard(parent)
    guard.update()
    _schedule_as_batch()
    channel.make_private(end)
    channel.die_with_peer(lifeline)
    file_positions.make_own(files, job, is_stream=job.is_stream, is_alone=is_alone)
    job.set_up()
    blocks: dict[int, memory.Block] = {}
    with end, contextlib.suppress(EOFError, ConnectionError):  # How the parent says that it has finished.
        while True:
            request = Request(*pickle.loads(channel.receive(end)[0]))
            guard.update()
            _answer(job, request, end, blocks)
    job.tear_down()


def _reset_signals() -> None:
    # Ctrl-C is the parent's to handle. The programs that a dataset starts would inherit SIG_IGN.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.siginterrupt(signal.SIGINT, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    # A library's handler may turn a crash into a plain exit. Python's says where it was and keeps the signal.
    faulthandler.disable()
    for crash in (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE):
        signal.signal(crash, signal.SIG_DFL)
    faulthandler.enable(_STDERR, all_threads=False)


def _schedule_as_batch() -> None:
    """A worker keeps its share of the CPU, but on waking no longer evicts the parent that woke it."""
    with contextlib.suppress(OSError):  # Some sandboxes refuse.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _answer(job: Job, request: Request, end: socket.socket, blocks: dict[int, memory.Block]) -> None:
    payload, slot, unwanted = request
    for each in unwanted:
        blocks.pop(each, None)
    descriptor = None
    try:
        outgoing = job.run(payload)
        if outgoing.size >= _SMALLEST_SHARED and not _fits(outgoing.size, blocks.get(slot)):
            descriptor = _renew(blocks, slot, outgoing.size)
        if outgoing.size >= _SMALLEST_SHARED and slot in blocks:
            outgoing.write(blocks[slot].address)
            reply = Reply(outgoing.structure)
        else:
            inline = bytearray(outgoing.size)
            outgoing.write(memory.address_of(inline))
            reply = Reply(outgoing.structure, inline)
    except BaseException as error:
        if isinstance(error, SystemExit) and job.ends_as_in_stock_pool:
            raise
        reply = Reply(error=Relayed(error))
    if descriptor is not None:
        reply = reply._replace(has_new_block=True)
    channel.send(end, pickle.dumps(tuple(reply), pickle.HIGHEST_PROTOCOL), descriptor)
    if descriptor is not None:
        os.close(descriptor)


def _fits(size: int, block: memory.Block | None) -> bool:
    # One huge result must not set the memory used from then on.
    return block is not None and size <= block.size <= 8 * size


def _renew(blocks: dict[int, memory.Block], slot: int, size: int) -> int | None:
    """Put a new block in the slot and return its descriptor. If none can be had, leave it empty."""
    blocks.pop(slot, None)
    memory.recycle_up_to(size)
    descriptor = None
    try:
        # Room for results that vary in size. Pages cost nothing until they are written.
        descriptor = memory.create(size + size // 2)
        blocks[slot] = memory.Block(descriptor)
    except OSError:  # The socket can carry the result instead.
        if descriptor is not None:
            os.close(descriptor)
        return None
    return descriptor
