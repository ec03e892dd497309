"""Gives every batch random streams of its own, derived from the parent's without drawing on them.

Seeding by batch makes the numbers independent of which worker gets it, and of any redoing.
"""

from __future__ import annotations

import hashlib
import itertools
import random
from typing import Any, Callable, NamedTuple

import numpy as np

from safe_ml._fixes.mxnet_loader.arrays import LIB, mx

# The calls through which Python can run an operator or set the seed.
_OPERATOR_CALLS = (
    "MXExecutorForward",
    "MXImperativeInvoke",
    "MXImperativeInvokeEx",
    "MXInvokeCachedOp",
    "MXInvokeCachedOpEx",
    "MXNetFuncCall",
    "MXRandomSeed",
    "MXRandomSeedContext",
)
_unseeded_epochs = itertools.count()


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()


class EpochSeeds(NamedTuple):
    numpy: bytes
    python: bytes
    common: bytes

    @classmethod
    def derive(cls, epoch: int) -> EpochSeeds:
        state: Any = np.random.get_state()
        numpy = _digest((state[1].tobytes(), state[2]) if isinstance(state, tuple) else state)
        # A program that has not seeded NumPy expects no two loaders to be alike. One that has
        # expects the same numbers again after the same seed.
        common = _digest(epoch, numpy if _numpy_is_seeded(state) else next(_unseeded_epochs))
        return cls(_digest(numpy, common), _digest(random.getstate(), common), common)


def _numpy_is_seeded(state: Any) -> bool:
    generator = getattr(getattr(np.random.mtrand, "_rand", None), "_bit_generator", None)
    if generator is not None:
        return generator._seed_seq is None  # np.random.seed clears it.
    # Before NumPy 1.17, untouched system entropy has the top bit set.
    return not (state[1][0] >> 31 and state[2] == len(state[1]))


class WorkerStreams:
    """Seeds the generators of a worker process."""

    def __init__(self, forked: bool) -> None:
        self._forked = forked
        self._inherited: bytes | None = None
        self._due: tuple[EpochSeeds, int] | None = None
        # Seeding MXNet takes longer than a small batch, so it waits until an operator is about to
        # run. Cython's calls do not pass through these wrappers.
        self._seeds_lazily = "_ctypes" in mx.nd._internal.NDArrayBase.__module__
        for name in _OPERATOR_CALLS:
            if self._seeds_lazily and hasattr(LIB, name):
                setattr(LIB, name, self._seeding_first(getattr(LIB, name)))

    def seed(self, seeds: EpochSeeds, batch: int) -> None:
        number = batch.to_bytes(8, "little")
        np.random.seed(np.frombuffer(hashlib.sha256(seeds.numpy + number).digest(), np.uint32))
        random.seed(int.from_bytes(hashlib.sha256(seeds.python + number).digest(), "little"))
        self._due = seeds, batch
        if not self._seeds_lazily:
            self._seed_mxnet()

    def _seeding_first(self, call: Callable[..., int]) -> Callable[..., int]:
        def seed_and_call(*args: Any) -> int:
            self._seed_mxnet()
            return call(*args)

        return seed_and_call

    def _seed_mxnet(self) -> None:
        due, self._due = self._due, None
        if due is None:
            return
        seeds, batch = due
        if self._forked and self._inherited is None:
            # MXNet's state cannot be read, but a fork's copy of it can be drawn from.
            with mx.autograd.pause():
                self._inherited = mx.nd.random.uniform(shape=(4,), ctx=mx.cpu()).asnumpy().tobytes()
        digest = _digest("mxnet", self._inherited or seeds.numpy, seeds.common, batch)
        mx.random.seed(int.from_bytes(digest[:4], "little") >> 1)
