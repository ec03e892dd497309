"""Gives every batch random streams of its own, derived from the parent's generators without drawing on them.

Seeding by batch makes the numbers independent of which worker gets the batch, and of any second attempt.

A stream derives from the parent's generator of the same kind, so it repeats from run to run if that one
was seeded. Within a run it may repeat only where stock's does: in forked workers, which inherit the
state of NumPy's and MXNet's generators. Python gives `random` a new state in every child.
"""

from __future__ import annotations

import hashlib
import itertools
import os
import random
from typing import Any, Callable, Collection, Iterator, NamedTuple

import numpy as np

from safe_ml._fixes.mxnet_loader import FIX
from safe_ml._fixes.mxnet_loader.arrays import LIB, mx

_SEED_CALLS = ("MXRandomSeed", "MXRandomSeedContext")
# The calls through which Python can run an operator.
_OPERATOR_CALLS = (
    "MXExecutorForward",
    "MXImperativeInvoke",
    "MXImperativeInvokeEx",
    "MXInvokeCachedOp",
    "MXInvokeCachedOpEx",
    "MXNetFuncCall",
)
# The position of a Mersenne Twister that has not been drawn from since it was seeded.
_JUST_SEEDED = 624
# Keeps the table of `_NeverTwice` under a megabyte.
_MOST_STATES_COUNTED = 4096


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()


class _NeverTwice:
    """Makes a new seed from a state each time, and the same ones in every run.

    Each state has its own count, so a run that resumes with ``seed(epoch)`` gets that epoch's numbers.
    """

    def __init__(self) -> None:
        self._uses: dict[bytes, Iterator[int]] = {}
        self._times_emptied = 0

    def __call__(self, *state: object) -> bytes:
        if len(self._uses) >= _MOST_STATES_COUNTED:
            self._times_emptied += 1
            self._uses.clear()
        key = _digest(self._times_emptied, *state)
        return _digest(key, next(self._uses.setdefault(key, itertools.count())))


_never_twice = _NeverTwice()
# The arguments of the last mx.random.seed that the patch saw, and a count of the epochs since.
_last_mxnet_seed: tuple[object, Iterator[int]] | None = None


def note_mxnet_seed(seed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """MXNet's state cannot be read, so the seed has to be noted as it is set."""
    global _last_mxnet_seed
    result = seed(*args, **kwargs)
    _last_mxnet_seed = (args, kwargs), itertools.count()
    return result


def _mxnet_is_seeded() -> bool:
    # ctypes keeps each function that has been looked up, so this also knows of a seed set before the patch.
    return any(name in vars(LIB) for name in _SEED_CALLS)


def _numpy_state() -> Any:
    state: Any = np.random.get_state()
    return (state[1].tobytes(), *state[2:]) if isinstance(state, tuple) else repr(state)


def _numpy_is_seeded(*, if_unknown: bool) -> bool:
    generator = getattr(getattr(np.random.mtrand, "_rand", None), "_bit_generator", None)
    if generator is not None:
        return getattr(generator, "_seed_seq", None) is None  # np.random.seed clears it.
    # Before NumPy 1.17, system entropy has the top bit set, until the first draw.
    state: Any = np.random.get_state()
    return not state[1][0] >> 31 if state[2] == _JUST_SEEDED else if_unknown


class EpochSeeds(NamedTuple):
    numpy: bytes
    python: bytes
    mxnet: bytes
    use_inherited_mxnet: bool
    """Whether the MXNet state that a worker got from its fork is a part of the seed."""


class SeedSource:
    """Made in the parent as a loader's workers start, which is when stock's inherit their states."""

    def __init__(self, forked: bool) -> None:
        self._inherited_numpy = None
        self._inherits_mxnet = self._numpy_surely_seeded = False
        with FIX.report.bookkeeping():
            self._numpy_surely_seeded = _numpy_is_seeded(if_unknown=False)
            if forked and _numpy_is_seeded(if_unknown=True):
                self._inherited_numpy = _digest(_numpy_state())
            self._inherits_mxnet = forked and _mxnet_is_seeded()

    def for_epoch(self, epoch: int) -> EpochSeeds:
        with FIX.report.bookkeeping():
            numpy = self._for_numpy(epoch)
            python = _never_twice("random", random.getstate())
            return EpochSeeds(numpy, python, self._for_mxnet(epoch, numpy), self._inherits_mxnet)
        return EpochSeeds(os.urandom(32), os.urandom(32), os.urandom(32), False)

    def _for_numpy(self, epoch: int) -> bytes:
        if self._inherited_numpy:
            return _digest(self._inherited_numpy, _numpy_state(), epoch)
        return _never_twice("numpy", _numpy_state())

    def _for_mxnet(self, epoch: int, numpy_seed: bytes) -> bytes:
        if not _mxnet_is_seeded():
            return os.urandom(32)
        if _last_mxnet_seed:
            arguments, epochs_since = _last_mxnet_seed
            if self._inherits_mxnet:
                return _digest(arguments, next(epochs_since), epoch)
            return _never_twice("mxnet", arguments)
        # The seed was set without the patch, so we know neither its value nor whether it was set again.
        # A program that seeds MXNet usually seeds NumPy at the same place, so NumPy's stands in.
        if self._inherits_mxnet and not self._numpy_surely_seeded:
            return _never_twice("mxnet")
        return numpy_seed


def generators_seeded_by(initializer: Callable[[], object]) -> set[str]:
    """Call a worker's initializer, and name the generators that it seeded."""
    np.random.rand()  # Or the seed that the parent had just set would change nothing.
    numpy, python = _numpy_state(), random.getstate()
    for name in _SEED_CALLS:
        vars(LIB).pop(name, None)  # For `_mxnet_is_seeded`. ctypes will look it up again.
    initializer()
    seeded = {
        "numpy": _numpy_state() != numpy and _numpy_state()[1] == _JUST_SEEDED,
        "python": random.getstate() != python and random.getstate()[1][-1] == _JUST_SEEDED,
        "mxnet": _mxnet_is_seeded(),
    }
    return {name for name in seeded if seeded[name]}


class WorkerStreams:
    """Seeds the generators of a worker process, except those named in `leave`."""

    def __init__(self, leave: Collection[str] = ()) -> None:
        self._leave = leave
        self._inherited_mxnet: bytes | None = None
        self._mxnet_due: tuple[EpochSeeds, int] | None = None
        # Seeding MXNet takes longer than a small batch, so it waits until an operator is about to
        # run. Cython's calls do not pass through these wrappers.
        self._seeds_lazily = "_ctypes" in mx.nd._internal.NDArrayBase.__module__
        for name in (*_OPERATOR_CALLS, *_SEED_CALLS):
            if self._seeds_lazily and hasattr(LIB, name):
                setattr(LIB, name, self._seeding_first(getattr(LIB, name)))

    def seed(self, seeds: EpochSeeds, batch: int) -> None:
        number = batch.to_bytes(8, "little")
        if "numpy" not in self._leave:
            np.random.seed(np.frombuffer(hashlib.sha256(seeds.numpy + number).digest(), np.uint32))
        if "python" not in self._leave:
            random.seed(int.from_bytes(hashlib.sha256(seeds.python + number).digest(), "little"))
        if "mxnet" not in self._leave:
            self._mxnet_due = seeds, batch
        if not self._seeds_lazily:
            self._seed_mxnet()

    def _seeding_first(self, call: Callable[..., int]) -> Callable[..., int]:
        def seed_and_call(*args: Any) -> int:
            self._seed_mxnet()
            return call(*args)

        return seed_and_call

    def _seed_mxnet(self) -> None:
        due, self._mxnet_due = self._mxnet_due, None
        if due is None:
            return
        seeds, batch = due
        if seeds.use_inherited_mxnet and self._inherited_mxnet is None:
            # MXNet's state cannot be read, but a fork's copy of it can be drawn from.
            with mx.autograd.pause():
                self._inherited_mxnet = mx.nd.random.uniform(shape=(4,), ctx=mx.cpu()).asnumpy().tobytes()
        digest = _digest("mxnet", self._inherited_mxnet, seeds.mxnet, batch)
        mx.random.seed(int.from_bytes(digest[:4], "little") >> 1)
