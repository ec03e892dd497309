"""Each scenario of the scripts in cases/ is one test here."""

import pytest

from tests.iterators.scenarios import check, names
from tests.support import AUTOPATCH, needs, record_proof

pytestmark = needs("tensorflow")


@pytest.mark.parametrize("name", names("repair.py"))
def test_repair_under_the_patch(name):
    check("repair.py", name, first=AUTOPATCH)


@pytest.mark.slow
@pytest.mark.parametrize("name", names("repair.py"))
def test_repair_under_the_hook(name):
    check("repair.py", name, "hook")


@pytest.mark.parametrize("name", names("naming.py"))
def test_naming(name):
    check("naming.py", name, first=AUTOPATCH)


@pytest.mark.parametrize("name", names("explicit.py"))
def test_explicit_names(name):
    check("explicit.py", name)


@pytest.mark.slow
@pytest.mark.parametrize("name", names("cluster.py"))
def test_cluster(name):
    check("cluster.py", name, first=AUTOPATCH)
    if name.startswith("on_stock"):
        record_proof("iterator-handles")
