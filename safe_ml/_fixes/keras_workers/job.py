"""What a worker does with one of Keras's calls, and how its result is read."""

from __future__ import annotations

import ctypes
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any, Callable

from safe_ml._workers import memory, packing
from safe_ml._workers.child import Job


class CallJob(Job):
    """A request is a pickled ``(function, args)``. `read_result` gives what the call returned."""

    ends_as_in_stock_pool = True

    def __init__(self, context: Any, initializer: Callable[[], object], *, is_stream: bool = False) -> None:
        self.start_method = context.get_start_method()
        self.is_stream = is_stream
        self._initializer = initializer

    def set_up(self) -> None:
        self._initializer()

    def run(self, request: bytes) -> packing.Outgoing:
        function, args = pickle.loads(request)
        # Pickled just as multiprocessing would, so that the value arrives as it does on stock.
        return packing.Outgoing(ForkingPickler.dumps(function(*args)), {memoryview: _as_contents})


def read_result(received: memory.Received) -> object:
    return packing.unpack(received.structure, received.address, _unpickle)


def _as_contents(pickled: memoryview) -> packing.ArrayContents:
    size = len(pickled)
    return packing.ArrayContents(
        size, size, lambda target: ctypes.memmove(target, memory.address_of(pickled), size)
    )


def _unpickle(address: int, size: int) -> object:
    return pickle.loads((ctypes.c_char * size).from_address(address))
