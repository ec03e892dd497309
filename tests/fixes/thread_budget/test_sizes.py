from hypothesis import given
from hypothesis import strategies as st

from safe_ml._fixes.thread_budget.sizes import (
    S3_STOCK,
    Interleave,
    Room,
    fit_interleave,
    pool_sizes,
    private_pool,
    stock_threads,
)
from safe_ml._limits.budget import SIBLINGS, Limits, TaskLimit

cpus = st.integers(2, 512)
ceilings = st.integers(1, 20_000)


def limits(visible, usable, ceiling=None):
    return Limits(visible, usable, "", ceiling and TaskLimit(ceiling, ceiling // SIBLINGS, "", ""))


@st.composite
def rooms(draw):
    ceiling = draw(st.integers(1, 2000))
    return Room(draw(st.integers(1, ceiling)), ceiling, ceiling // SIBLINGS, draw(st.integers(0, 50)))


@st.composite
def interleaves(draw):
    cycle = draw(st.integers(1, 200))
    return Interleave(cycle, draw(st.integers(1, cycle)), 2 * cycle, draw(st.integers(0, 2)))


@given(cpus, st.booleans())
def test_no_limit_or_a_distant_one_leaves_stock_sizes(visible, distant):
    ceiling = SIBLINGS * max(stock_threads(visible), 4 * S3_STOCK) if distant else None
    assert pool_sizes(limits(visible, visible, ceiling)) == (*[visible] * 6, S3_STOCK)


@given(cpus, cpus, ceilings, st.integers(0, 500))
def test_sizes_are_usable_within_stock_and_grow_with_the_limit(visible, usable, ceiling, more):
    sizes = pool_sizes(limits(visible, usable, ceiling))
    assert all(1 <= size <= visible for size in sizes[:-1]) and sizes.inter_op >= 2
    assert max(sizes.blas, sizes.intra_op, sizes.data, sizes.xla) <= usable
    assert all(a <= b for a, b in zip(sizes, pool_sizes(limits(visible, usable, ceiling + more))))


@given(cpus, st.integers(256, 20_000))
def test_four_fits_planned_at_once_stay_under_the_limit(visible, ceiling):
    sizes = pool_sizes(limits(visible, visible, ceiling))
    one_fit = min(sizes.blas, 64) + sizes.intra_op + sizes.inter_op + 3 * sizes.data + 10
    assert SIBLINGS * one_fit <= ceiling


@given(cpus, st.integers(0, 300), st.booleans(), cpus, rooms())
def test_a_private_pool_fits_and_serves_waiting_calls_where_it_can(
    computing, waiting, autotuned, visible, room
):
    pool = private_pool(computing, waiting, autotuned, visible, room)
    assert 1 <= pool <= min(visible, room.free)
    assert pool >= min(waiting, visible, room.surplus())
    assert private_pool(computing, waiting, autotuned, visible, None) >= max(pool, min(waiting, visible))


@given(interleaves(), st.booleans(), rooms())
def test_an_interleave_keeps_its_cycle_and_fits_unless_sequential(stock, explicit, room):
    plan = fit_interleave(stock, explicit, room)
    assert plan.cycle == stock.cycle
    assert 0 <= plan.calls <= stock.calls and 0 <= plan.prefetch <= stock.prefetch
    assert plan.calls == 0 or plan.threads() <= room.free
    if explicit and stock._replace(prefetch=0).threads() + 16 <= room.free:
        assert plan.calls == stock.calls
