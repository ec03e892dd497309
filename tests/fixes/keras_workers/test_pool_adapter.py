from pathlib import Path

from tests.scenarios import names, play

ADAPTER = Path(__file__).parent / "cases" / "adapter.py"


def test_it_behaves_as_a_multiprocessing_pool():
    assert play(ADAPTER, *names(ADAPTER), first="").assert_clean().stderr == ""
