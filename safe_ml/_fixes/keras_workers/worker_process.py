"""One worker process and its private channel.

``multiprocessing.Pool``'s workers share two locked pipes, so one that is killed while it holds a
lock, or halfway through a message, blocks all the others. Here nothing is shared.
"""

from __future__ import annotations

import contextlib
import pickle
import signal
import socket
import struct
from multiprocessing import pool, util
from multiprocessing.reduction import ForkingPickler
from typing import Any, Callable

# A process forked at the wrong moment can hold a dead worker's channel open, so end of file is not
# the only sign of death that is looked for.
LIVENESS_CHECK_S = 0.25
_LENGTH = struct.Struct("!Q")


class Worker:
    def __init__(self, context: Any, initializer: Callable[..., None], initargs: tuple[Any, ...]) -> None:
        self.channel, far_end = socket.socketpair()
        # With no copy of this end in any child, workers see end of file when the parent dies.
        util.register_after_fork(self.channel, socket.socket.close)
        self.process = context.Process(target=_serve, args=(far_end, initializer, initargs), daemon=True)
        self.process.name = self.process.name.replace("Process", "PoolWorker")
        with far_end:
            try:
                self.process.start()
            except BaseException:
                self.channel.close()
                raise
        self.channel.settimeout(LIVENESS_CHECK_S)

    def send(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        # If the worker is dead, receive() says so.
        with contextlib.suppress(OSError):
            _send(self.channel, ForkingPickler.dumps((function, args)))

    def receive(self) -> bytearray | None:
        """The pickle of ``(succeeded, value or error)``, or None if the worker died first."""
        return _receive(self.channel, self.process.is_alive)

    def dismiss(self) -> None:
        """Ask the worker to exit, which it does once it is idle."""
        with self.channel, contextlib.suppress(OSError):
            self.channel.shutdown(socket.SHUT_RDWR)

    def reap(self, grace_s: float) -> None:
        self.dismiss()
        self.process.join(grace_s)
        # Not SIGTERM, which would run a handler that the worker has inherited from the trainer.
        self.process.kill()
        self.process.join()

    def fate(self) -> str:
        status = self.process.exitcode
        if status is None or status >= 0:
            return f"exited with status {status}"
        try:
            return f"was killed by {signal.Signals(-status).name}"
        except ValueError:
            return f"was killed by signal {-status}"


def _serve(channel: socket.socket, initializer: Callable[..., None], initargs: tuple[Any, ...]) -> None:
    channel.settimeout(None)  # The user may have set a default for all sockets.
    initializer(*initargs)
    while True:
        request = _receive(channel, lambda: True)
        if request is None:
            return
        reply = _answer(*pickle.loads(request))
        try:
            _send(channel, reply)
        except ConnectionError:
            return
        del reply  # Or two batches would be in memory at once.


def _answer(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    # These two are what Pool uses, so errors reach the user as they do on stock.
    with_traceback, unpicklable = vars(pool)["ExceptionWithTraceback"], vars(pool)["MaybeEncodingError"]
    try:
        outcome = (True, function(*args))
    except Exception as error:
        outcome = (False, with_traceback(error, error.__traceback__))
    try:
        return ForkingPickler.dumps(outcome)
    except Exception as error:
        return ForkingPickler.dumps((False, unpicklable(error, outcome[1])))


def _send(channel: socket.socket, message: Any) -> None:
    channel.sendall(_LENGTH.pack(len(message)))
    channel.sendall(message)


def _receive(channel: socket.socket, sender_lives: Callable[[], bool]) -> bytearray | None:
    header = _read(channel, _LENGTH.size, sender_lives)
    return header and _read(channel, _LENGTH.unpack(header)[0], sender_lives)


def _read(channel: socket.socket, size: int, sender_lives: Callable[[], bool]) -> bytearray | None:
    buffer = bytearray(size)
    unfilled = memoryview(buffer)
    while unfilled:
        try:
            count = channel.recv_into(unfilled)
        except socket.timeout:
            if sender_lives():
                continue
            return None
        except ConnectionError:
            return None
        if not count:
            return None
        unfilled = unfilled[count:]
    return buffer
