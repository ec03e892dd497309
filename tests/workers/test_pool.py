from pathlib import Path

import pytest

from tests.scenarios import names, play

POOL = Path(__file__).parent / "cases" / "pool.py"


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_supervision(method):
    assert play(POOL, *names(POOL), first="", env={"START_METHOD": method}).assert_clean().stderr == ""


@pytest.mark.parametrize(
    "name",
    ["replacements_are_forked_by_the_caller", "busy_workers_end_when_their_parent_is_killed", "left_open"],
)
def test_lifetime(name):
    assert play(POOL, name, first="", env={"START_METHOD": "fork"}, timeout=60).assert_clean().stderr == ""
