"""Composed tf.data pipelines give stock's elements, order and errors under every kind of limit.

For a longer run, set PARITY_PIPELINES=300.
"""

import json
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.helpers import AUTOPATCH, needs, run
from tools.big_host import big_host, can_simulate

pytestmark = [
    pytest.mark.skipif(not can_simulate(), reason="needs Linux and a C compiler"),
    needs("tensorflow", since=(2, 5)),
]

SCRIPT = Path(__file__).parent / "cases" / "parity.py"
COUNT = int(os.environ.get("PARITY_PIPELINES", "20"))
# Stock's runtime and one iterator need 4 threads for each CPU.
CPUS, TOO_FEW_FOR_STOCK, ENOUGH_FOR_STOCK = 24, 90, 200
QUOTA = {"SLURM_CPUS_PER_TASK": 2}

calls = st.sampled_from([-1, 3, 2, None])
sources = st.one_of(
    st.tuples(st.just("meeting"), st.integers(3, 5)),
    st.tuples(st.just("range"), st.sampled_from([9, 5, 1, 0])),
    st.tuples(st.just("range"), st.integers(4, 12)),
    st.tuples(st.just("generator"), st.integers(1, 5)),
)


def stages(inner):
    return st.one_of(
        inner,
        st.tuples(st.just("map"), inner, calls),
        st.tuples(st.just("errors"), inner, calls, st.booleans()),
        st.tuples(st.just("shuffle"), inner),
        st.tuples(st.just("prefetch"), inner, st.sampled_from([-1, 2])),
    )


def interleaves(inner):
    holders = st.sampled_from(["nested", "captured", "elements"])
    return st.tuples(holders, inner, st.sampled_from([None, 1, 2, 3]), st.integers(1, 2), calls)


once = stages(interleaves(stages(sources)))
pipelines = st.one_of(once, stages(interleaves(once)), stages(stages(sources)))


@pytest.fixture(scope="module")
def batch():
    """A folder with the pipelines and stock's checkpoints, the pipelines, and stock's results."""
    drawn = []

    # Hypothesis starts with its simplest cases, which are much alike.
    @settings(max_examples=5 * COUNT, phases=[Phase.generate])
    @given(pipelines)
    def draw(pipeline):
        drawn.append(pipeline)

    draw()
    chosen = drawn[::5]
    # Not tmp_path, which the simulated host's user may not enter.
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        Path(folder, "pipelines.json").write_text(json.dumps(chosen))
        yield folder, chosen, results_of(folder, "")


def results_of(folder, first, tasks=0, env=None):
    outcome = run(
        SCRIPT, folder, first=first, prefix=big_host(CPUS, tasks), env=env, timeout=200 + 10 * COUNT
    )
    assert outcome.status == 0 and "DONE" in outcome.stdout, outcome
    return [json.loads(line[9:]) for line in outcome.stdout.splitlines() if line.startswith("PIPELINE ")]


@pytest.mark.parametrize(
    "first, tasks, env",
    [
        pytest.param("", 0, QUOTA, id="stock under a CPU limit", marks=pytest.mark.slow),
        pytest.param(AUTOPATCH, 0, {}, id="no limit", marks=pytest.mark.slow),
        pytest.param(AUTOPATCH, 0, QUOTA, id="CPU limit", marks=pytest.mark.slow),
        pytest.param(AUTOPATCH, ENOUGH_FOR_STOCK, {}, id="task limit", marks=pytest.mark.slow),
        pytest.param(AUTOPATCH, TOO_FEW_FOR_STOCK, QUOTA, id="tight task limit"),
    ],
)
def test_results_equal_stocks(batch, first, tasks, env):
    folder, chosen, stock = batch
    found = results_of(folder, first, tasks, env)
    assert len(found) == len(stock) == len(chosen)
    for pipeline, (expected, _), (results, said) in zip(chosen, stock, found):
        assert all(tasks and "interleave" in message for message in said), (pipeline, said)
        if any("runs sequentially" in message for message in said):
            # The two exceptions that the warning names.
            if "errors" in str(pipeline):
                continue
            results, expected = results["pass"], expected["pass"]
        assert results == expected, pipeline
    assert sum(not said for _, said in found) > len(found) // 2
