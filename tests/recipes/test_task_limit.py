"""Ranks that start together divide a task limit, with nothing set by the user."""

import shutil

import pytest

from tests.helpers import ROOT, needs
from tests.recipes.manual import recipe, require, run_in
from tools.big_host import big_host
from tools.ray_sandbox import can_isolate, private_network

pytestmark = [pytest.mark.slow, needs("tensorflow", since=(2, 5))]


def test_the_mpirun_recipe_trains_where_stock_aborts(tmp_path):
    require(can_isolate() and shutil.which("mpirun.mpich"), "unshare, ip and mpirun.mpich")
    script = recipe("mpirun").replace("mpirun", "mpirun.mpich")

    def train(**env):
        command = [*private_network(), *big_host(128, tasks=300), "bash", "job.sh"]
        return run_in(tmp_path, command, script, program=ROOT / "examples" / "thread_budget.py", **env)

    stock = train(SAFE_ML_DISABLE="all")
    assert stock.status != 0 and "pthread_create" in stock.stderr, stock
    patched = train()
    assert patched.status == 0 and patched.stdout.count("trained for") == 4, patched
