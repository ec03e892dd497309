import json

import pytest

from tests.helpers import run
from tools.big_host import big_host, can_simulate

SHOW = "import json, safe_ml; print(json.dumps(safe_ml.thread_budget()._asdict()))"
simulated = pytest.mark.skipif(not can_simulate(), reason="needs Linux and a C compiler")


def budget(first="", tasks=0, **env):
    outcome = run(SHOW, first=first, prefix=big_host(tasks=tasks), env=env)
    assert outcome.status == 0, outcome
    return json.loads(outcome.stdout)


@simulated
@pytest.mark.parametrize(
    "env, cpus, source",
    [
        ({"SLURM_CPUS_PER_TASK": 1}, 1, "SLURM_CPUS_PER_TASK"),
        ({"SLURM_CPUS_PER_TASK": 1, "SAFE_ML_CPUS": 6}, 6, "SAFE_ML_CPUS"),
    ],
)
def test_cpus_and_their_source(env, cpus, source):
    found = budget(**env)
    assert (found["cpus"], found["cpus_source"], found["visible_cpus"]) == (cpus, source, 128)


@simulated
def test_an_odd_slurm_value_is_no_limit():
    assert budget(SLURM_CPUS_PER_TASK="4(x2)")["cpus"] == budget()["cpus"]


@simulated
def test_max_threads_overrides_the_machine():
    found = budget(tasks=50, SAFE_ML_MAX_THREADS=300)
    assert (found["headroom"], found["headroom_source"]) == (299, "SAFE_ML_MAX_THREADS of 300")
