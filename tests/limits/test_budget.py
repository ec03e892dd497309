import json
import os

import pytest

from safe_ml._limits.rlimits import is_exempt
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


@simulated
@pytest.mark.skipif(os.getuid() != 0, reason="needs root, to run as a user who has no other processes")
def test_headroom_is_exactly_what_the_kernel_admits():
    script = """
        import subprocess, threading, safe_ml
        siblings = [subprocess.Popen(["cat"], stdin=subprocess.PIPE) for _ in range(3)]
        promised, started = safe_ml.thread_budget(), 0
        try:
            while True:
                threading.Thread(target=threading.Event().wait, daemon=True).start()
                started += 1
        except RuntimeError:
            print(promised.headroom, started, safe_ml.thread_budget().headroom, promised.headroom_source)
    """
    assert run(script, prefix=big_host(tasks=30)).stdout == "26 26 0 RLIMIT_NPROC of 30\n"


@simulated
def test_address_space_is_counted_in_stacks():
    found = budget(
        """
        import resource
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
        resource.setrlimit(resource.RLIMIT_STACK, (8 << 20, 8 << 20))
        """
    )
    assert 100 < found["headroom"] < 128 and found["headroom_source"] == "RLIMIT_AS of 1024 MiB"


@pytest.mark.parametrize(
    "user, uid_map, capabilities, exempt",
    [
        (0, "0 0 4294967295", "0", True),
        (1000, "0 0 4294967295", "0", False),
        (1000, "0 0 4294967295", "1000000", True),
        (0, "0 1000 1\n1 100000 65536", "1ffffffffff", False),
        (0, "", "0", True),
    ],
)
def test_who_is_exempt_from_the_task_limit(user, uid_map, capabilities, exempt):
    assert is_exempt(user, uid_map, f"Name:\tpython\nCapEff:\t{capabilities}\n") is exempt
