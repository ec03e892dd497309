"""The arithmetic: how many threads each pool gets. It reads nothing and changes nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from safe_ml._limits.budget import Limits

S3_STOCK = 25
# The threads of a Keras fit with every pool at its smallest.
SMALLEST_FIT = 24
# Threads that come and go outside any pool that we size.
SPARE = 8
_OPENBLAS_MOST = 64


def stock_threads(visible_cpus: int) -> int:
    """Estimate the peak of a stock Keras fit: BLAS, intra-op, inter-op and three iterators."""
    return min(visible_cpus, _OPENBLAS_MOST) + 5 * visible_cpus + 10


class PoolSizes(NamedTuple):
    """A size of `visible_cpus` (`S3_STOCK` for S3) means that the pool stays as stock has it."""

    blas: int
    intra_op: int
    inter_op: int
    inter_op_with_data: int
    """For TensorFlow 2.5 and older, which run input pipelines on the inter-op pool."""
    data: int
    xla: int
    s3: int


def pool_sizes(limits: Limits) -> PoolSizes:
    visible = limits.visible_cpus
    cpus = min(limits.cpus, visible)
    share = limits.tasks.share if limits.tasks else None

    def part(wanted: int, divisor: int, least: int = 2) -> int:
        if share is None or share >= stock_threads(visible):
            return wanted
        return min(wanted, max(share // divisor, min(least, share // 4), 1))

    return PoolSizes(
        blas=part(cpus, 16),
        intra_op=part(cpus, 4),
        # A single inter-op thread deadlocks, and more than there are CPUs slow a fit.
        inter_op=max(2, part(cpus, 8, least=3)),
        inter_op_with_data=max(2, part(visible, 3, least=4)),
        data=part(cpus, 10),
        # XLA starts about five pools of this size.
        xla=part(cpus, 8),
        s3=S3_STOCK if share is None else min(S3_STOCK, max(1, share // 4)),
    )


class Room(NamedTuple):
    """What a task limit leaves for one more iterator."""

    free: int
    ceiling: int
    share: int
    iterators: int

    def split(self, ways: int) -> Room:
        return Room(self.free // ways, self.ceiling // ways, self.share // ways, self.iterators)

    def surplus(self) -> int:
        """What is free beyond a reserve for later iterators, which grows when there are several."""
        return self.free - min(self.ceiling // 2, SPARE + self.iterators * self.ceiling // 4)


def private_pool(computing: int, waiting: int, autotuned: bool, visible: int, room: Room | None) -> int:
    """Size one iterator's pool.

    Args:
        computing: The threads that can be kept busy.
        waiting: The calls, asked for by number, that may be blocked at once.
        autotuned: Whether TensorFlow picks the number of some blocking calls by itself.
        visible: Stock's size, which is never exceeded.
        room: What is left under the task limit, if there is one.
    """
    wanted = visible if autotuned else min(visible, computing + waiting)
    if room is None:
        return wanted
    least = 2 if room.free > max(SPARE, room.ceiling // 3) else 1
    asked_for = min(waiting + 1, room.surplus())
    optional = min(room.surplus() // 2, room.share // 2)
    return min(wanted, max(least, asked_for, optional))


class Interleave(NamedTuple):
    """A parallel interleave. Only `cycle` decides the order of elements; no `calls` means sequential."""

    cycle: int
    calls: int
    prefetch: int
    inner: int = 0
    """The background threads of each dataset that it holds open."""

    def threads(self) -> int:
        own = 1 + self.cycle + self.calls + self.prefetch if self.calls else 0
        return own + (self.cycle + self.prefetch) * self.inner


def fit_interleave(stock: Interleave, calls_are_explicit: bool, room: Room) -> Interleave:
    """Give up read-ahead first, then parallel calls, and the parallel op itself last.

    The sequential op yields the same order, but its iterator checkpoints differ from stock's.
    """
    bare = stock._replace(prefetch=0)
    fixed = bare.threads() - bare.calls
    allowance = min(room.surplus() // 2, max(room.share, bare.threads()))
    if not stock.calls or stock.threads() <= allowance:
        return stock
    most_calls = room.free - 2 * SPARE - fixed
    if most_calls < 1:
        return bare._replace(calls=0)
    calls = min(stock.calls, most_calls, stock.calls if calls_are_explicit else max(2, allowance - fixed))
    prefetch = max(0, allowance - fixed - calls) // (1 + stock.inner)
    return stock._replace(calls=calls, prefetch=min(stock.prefetch, prefetch))
