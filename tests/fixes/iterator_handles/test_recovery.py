"""Each scenario of the scripts in cases/ is one test here."""

from pathlib import Path

import pytest

from tests.helpers import AUTOPATCH, needs, record_proof
from tests.scenarios import names, play_once

pytestmark = needs("tensorflow")
CASES = Path(__file__).parent / "cases"


def check(script, name, first="", **env):
    results = play_once(CASES / script, *names(CASES / script), first=first, **env)
    assert not results.error(name), results.error(name)
    assert results.status == 0 and "Exception ignored" not in results.stderr, results


@pytest.mark.parametrize("name", names(CASES / "repair.py"))
def test_repair_under_the_patch(name):
    check("repair.py", name, first=AUTOPATCH)


@pytest.mark.slow
@pytest.mark.parametrize("name", names(CASES / "repair.py"))
def test_repair_under_the_hook(name):
    check("repair.py", name, WITH_HOOK=1)


@pytest.mark.parametrize("name", names(CASES / "naming.py"))
def test_naming(name):
    check("naming.py", name, first=AUTOPATCH)


@pytest.mark.parametrize("name", names(CASES / "explicit.py"))
def test_explicit_names(name):
    check("explicit.py", name)


@pytest.mark.slow
@pytest.mark.parametrize("name", names(CASES / "cluster.py"))
def test_cluster(name):
    check("cluster.py", name, first=AUTOPATCH)
    if name.startswith("on_stock"):
        record_proof("iterator-handles")
