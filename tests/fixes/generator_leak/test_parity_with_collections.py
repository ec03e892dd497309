"""The pipelines of thread-budget's parity test give stock's results whenever the collector runs."""

import json
from pathlib import Path

import pytest

from tests.fixes.thread_budget import test_parity
from tests.helpers import AUTOPATCH, run
from tests.scenarios import search_path
from tools.big_host import big_host

pytestmark = [*test_parity.pytestmark, pytest.mark.slow]
batch = test_parity.batch
SCRIPT = Path(__file__).parent / "cases" / "parity_with_collections.py"


def test_collections_and_dropped_references_change_nothing(batch):
    folder, chosen, stock = batch
    env = {"PYTHONPATH": search_path(test_parity.SCRIPT)}
    # The same host as stock's, because an interleave's default order follows the CPU count.
    outcome = run(SCRIPT, folder, first=AUTOPATCH, env=env, prefix=big_host(test_parity.CPUS), timeout=400)
    assert outcome.status == 0 and "DONE" in outcome.stdout, outcome
    found = [json.loads(line[9:]) for line in outcome.stdout.splitlines() if line.startswith("PIPELINE ")]
    assert len(found) == len(chosen)
    for pipeline, (expected, _), elements in zip(chosen, stock, found):
        assert elements == expected["pass"], pipeline
    assert "Could not find callback" not in outcome.stderr and "safe_ml:" not in outcome.stderr, outcome
