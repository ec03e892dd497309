"""The arithmetic: how many threads each pool gets. It reads nothing and changes nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from safe_ml._limits.budget import SMALLEST_JOB

if TYPE_CHECKING:
    from safe_ml._limits.budget import Limits

SMALLEST_FIT = SMALLEST_JOB
# The cap in the builds that NumPy's and SciPy's wheels carry.
OPENBLAS_MOST = 64
# The cap on XLA's pool for generating code, in its cpu_compiler.cc.
XLA_COMPILER_MOST = 32
# Threads that come and go outside any pool that we size.
SPARE = 8
# Where TensorFlow's autotuner starts a stage.
USUAL_CALLS = 16


def stock_threads(visible_cpus: int, keras: tuple[int, ...] = ()) -> int:
    """Estimate the peak of a stock Keras fit on interleaved TFRecord files, with validation.

    That is BLAS, intra-op and inter-op, and for each live iterator a pool and an interleave.
    """
    # Keras 3.16 still holds one epoch's validation iterator when it makes the next.
    iterators = 3 if keras >= (3, 16) else 2
    cycle = -(-visible_cpus // 3)
    iterator = visible_cpus + Interleave(cycle, cycle, 2 * cycle).threads() + 4
    return min(visible_cpus, OPENBLAS_MOST) + 2 * visible_cpus + iterators * iterator + SPARE


def computing_pool(limits: Limits, divisor: int) -> int:
    """Size a pool whose work never waits for other work, within 1/`divisor` of what is comfortable."""
    cpus, tasks = min(limits.cpus, limits.visible_cpus), limits.tasks
    if tasks is None or tasks.share * tasks.active_jobs // tasks.jobs >= stock_threads(limits.visible_cpus):
        return cpus
    return min(cpus, max(tasks.comfortable // divisor, min(2, tasks.comfortable // 4), 1))


class Room(NamedTuple):
    """What a task limit leaves for one more pool."""

    free: int
    """The most that it may take, if its work can wait for other work."""
    spare: int
    """The most that it may take for the sake of speed."""
    on_stock: int
    """What would be free now if we had shrunk nothing. While that is enough, no waiting pool shrinks."""
    iterators: int = 0

    def split(self, ways: int) -> Room:
        return Room(self.free // ways, self.spare // ways, self.on_stock // ways, self.iterators)

    def less(self, threads: int) -> Room:
        free = self.free - threads
        return Room(free, min(self.spare, free // 4), self.on_stock - threads, self.iterators)


def inter_op_pool(stock: int, room: Room, *, runs_pipelines: bool, alone: bool) -> int:
    """Any op that waits holds one of these threads, and a pool of one deadlocks on a nested call."""
    if stock <= room.on_stock:
        return stock
    part = room.free // (4 if runs_pipelines else 8 if alone else 12)
    return min(stock, max(part, min(8, room.free // 6), 2))


def private_pool(stock: int, cpus: int, waiting: int | None, room: Room) -> int:
    """Size one iterator's pool.

    Args:
        stock: Stock's size, which is never exceeded.
        cpus: The threads that can be kept busy.
        waiting: The most calls that can be blocked at once, or None if that is unknown.
        room: What is left once the iterator's other threads are counted.
    """
    if stock <= min(room.spare, room.on_stock) or (waiting is None and stock <= room.on_stock):
        return stock
    # Each further live iterator makes it likelier that there will be many.
    turn = 1 + room.iterators
    computing = max(1, min(cpus, room.spare // (4 * turn)))
    if waiting is None:
        wanted = max(2, max(room.spare, min(2 * USUAL_CALLS, room.free // 2)) // turn)
    else:
        wanted = computing + waiting
    return max(1, min(wanted, stock, max(room.on_stock, room.free * 3 // 4)))


class Interleave(NamedTuple):
    """A parallel interleave. Only `cycle` decides the order of elements; no `calls` means sequential."""

    cycle: int
    calls: int
    prefetch: int
    inner: int = 0
    """The threads of each dataset that it holds open."""
    inputs: int | None = None
    """How many datasets there are to open, if that is known."""
    legacy: bool = False
    """The op behind ``num_parallel_reads`` has no workers but one for each open dataset."""

    def open_inputs(self) -> int:
        wanted = self.cycle + self.prefetch
        return wanted if self.inputs is None else min(wanted, self.inputs)

    def workers(self) -> int:
        if not self.calls:
            return 0
        return self.open_inputs() if self.legacy else 1 + self.calls + self.cycle + self.prefetch

    def threads(self) -> int:
        return self.workers() + self.open_inputs() * self.inner

    def sequential(self) -> Interleave:
        return self._replace(calls=0, prefetch=0)


def fit_interleave(stock: Interleave, room: Room, *, needed_calls: int, margin: int = SPARE) -> Interleave:
    """Give up read-ahead first, then parallel calls, and the parallel op itself last.

    It keeps `needed_calls` if they fit at all. `margin` is what the parallel op must leave free.
    """
    # A checkpoint of the legacy op records its read-ahead, so that stays while it can.
    if stock.threads() <= max(room.spare, room.on_stock, (room.free - margin) * stock.legacy):
        return stock
    bare = stock._replace(prefetch=0, calls=stock.calls if stock.legacy else 1)
    more_calls = room.free - margin - bare.threads()
    if more_calls < 0:
        return stock.sequential()
    wanted = max(needed_calls, min((room.spare - bare.threads()) // 4, USUAL_CALLS))
    return bare._replace(calls=min(stock.calls, bare.calls + more_calls, max(wanted, bare.calls)))
