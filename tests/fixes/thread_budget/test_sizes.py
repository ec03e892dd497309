from hypothesis import given
from hypothesis import strategies as st

from safe_ml._fixes.thread_budget.sizes import (
    SPARE,
    Interleave,
    Room,
    computing_pool,
    fit_interleave,
    inter_op_pool,
    private_pool,
    stock_threads,
)
from safe_ml._limits.budget import Limits, TaskLimit

cpus = st.integers(2, 512)
ceilings = st.integers(1, 20_000)


def limits(visible, usable, ceiling=None):
    return Limits(visible, usable, "", ceiling and TaskLimit(ceiling, ceiling, ceiling, ceiling // 4, "", ""))


@st.composite
def rooms(draw):
    free = draw(st.integers(1, 2000))
    return Room(free, free // 4, free - draw(st.integers(0, 500)), draw(st.integers(0, 50)))


@st.composite
def interleaves(draw):
    cycle, legacy = draw(st.integers(1, 200)), draw(st.booleans())
    calls = cycle if legacy else draw(st.integers(1, cycle))
    return Interleave(
        cycle, calls, 2 * cycle, draw(st.integers(0, 2)), draw(st.none() | st.integers(1, 999)), legacy
    )


@given(cpus, cpus)
def test_a_task_limit_that_a_stock_job_fits_takes_no_computing_threads(visible, usable):
    for ceiling in (None, stock_threads(visible)):
        assert computing_pool(limits(visible, usable, ceiling), 16) == min(visible, usable)


@given(cpus, cpus, ceilings, st.integers(0, 500))
def test_computing_pools_are_usable_and_grow_with_the_limit(visible, usable, ceiling, more):
    size = computing_pool(limits(visible, usable, ceiling), 4)
    assert 1 <= size <= min(visible, usable, ceiling)
    assert size <= computing_pool(limits(visible, usable, ceiling + more), 4)


@given(cpus, cpus, st.none() | st.integers(0, 300), interleaves(), rooms())
def test_nothing_that_waits_shrinks_while_stock_would_fit(visible, usable, waiting, interleave, room):
    if visible <= room.on_stock:
        assert inter_op_pool(visible, room, runs_pipelines=False, alone=True) == visible
        assert private_pool(visible, usable, waiting, room) >= min(
            visible, visible if waiting is None else waiting + 1
        )
    if interleave.threads() <= room.on_stock:
        assert fit_interleave(interleave, room, needed_calls=2) == interleave


@given(cpus, cpus, st.none() | st.integers(0, 300), rooms())
def test_pools_fit_and_serve_waiting_calls_where_they_can(visible, usable, waiting, room):
    pool = private_pool(visible, usable, waiting, room)
    assert 1 <= pool <= min(visible, room.free)
    assert pool >= min(waiting or 0, visible, room.free // 2)
    assert (
        2 <= inter_op_pool(visible, room, runs_pipelines=True, alone=True) <= min(visible, max(2, room.free))
    )


@given(interleaves(), st.booleans(), rooms())
def test_an_interleave_keeps_its_cycle_and_fits_unless_sequential(stock, keep_calls, room):
    plan = fit_interleave(stock, room, needed_calls=stock.calls if keep_calls else 2)
    assert plan.cycle == stock.cycle
    assert 0 <= plan.calls <= stock.calls and 0 <= plan.prefetch <= stock.prefetch
    assert plan.calls == 0 or plan.threads() <= room.free
    if keep_calls and stock._replace(prefetch=0).threads() + SPARE <= room.free:
        assert plan.calls == stock.calls
