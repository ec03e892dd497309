"""Two shortcuts for multiprocessing's queues, whose own costs exceed those of a small batch."""

from __future__ import annotations

import math
import pickle
from select import PIPE_BUF, POLLIN, POLLOUT, poll
from typing import Any

# Less the length that goes before each message.
_LARGEST_ATOMIC = PIPE_BUF - 4
# Another worker holds the lock for one short write, unless the pipe is full.
_SECONDS_FOR_LOCK = 0.05


def _ready(connection: Any, event: int, timeout: float | None) -> bool:
    poller = poll()
    poller.register(connection.fileno(), event)
    return bool(poller.poll(None if timeout is None else max(0, math.ceil(timeout * 1000))))


def poll_without_selector(queue: Any) -> None:
    """Save the selector that each ``get`` with a timeout would build."""
    reader = queue._reader
    queue._poll = lambda timeout=0.0: _ready(reader, POLLIN, timeout)


def put(queue: Any, item: object) -> None:
    """Write to the pipe at once if that cannot block, and otherwise leave it to the queue's thread.

    Once that thread has started it gets every item, which keeps them in order. `item` must suit plain
    ``pickle``, and may be pickled twice.
    """
    if queue._thread is None:
        message = pickle.dumps(item)
        if len(message) <= _LARGEST_ATOMIC and queue._wlock.acquire(True, _SECONDS_FOR_LOCK):
            try:
                if _ready(queue._writer, POLLOUT, 0) and queue._sem.acquire(False):
                    queue._writer.send_bytes(message)
                    return
            finally:
                queue._wlock.release()
    queue.put(item)
