"""The cgroup readers, on fixture trees."""

import math
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safe_ml._limits import cgroups
from safe_ml._limits.budget import measure_task_limit, read_limits

V2_MOUNT = "30 25 0:26 {top} {at} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1_MOUNT = "31 25 0:27 {top} {at} rw - cgroup cgroup rw,{controllers}\n"


def tree(root, files):
    for name, text in files.items():
        path = Path(root, name.lstrip("/"))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return str(root)


def values(readings):
    return sorted(reading.value for reading in readings)


def task_headrooms(root):
    return sorted(limit.headroom for limit in cgroups.task_limits(root))


levels = st.lists(
    st.fixed_dictionaries(
        {
            "name": st.text("ab .:-\\", min_size=1, max_size=5).map("g{}".format),
            "quota": st.none() | st.integers(1000, 10**7),
            "most": st.none() | st.integers(0, 5000),
            "current": st.integers(0, 5000),
        }
    ),
    min_size=1,
    max_size=4,
)


@given(levels, st.booleans(), st.sampled_from(["/sys/fs/cgroup", "/odd place"]), st.data())
def test_every_visible_ancestor_counts(levels, v2, mount_point, data):
    names = [level["name"] for level in levels]
    # A container's mount may start below the root, which hides the levels above it.
    hidden = data.draw(st.integers(1, len(levels)))
    group = "/" + "/".join(names)
    top, at = (
        path.replace("\\", "\\134").replace(" ", "\\040")
        for path in ("/" + "/".join(names[:hidden]), mount_point)
    )
    files = {
        "proc/self/cgroup": f"0::{group}\n" if v2 else f"3:cpuacct,cpu,pids:{group}\n2:cpuset:/\n0::/\n",
        "proc/self/mountinfo": (V2_MOUNT if v2 else V1_MOUNT).format(
            top=top, at=at, controllers="cpuacct,cpu,pids"
        ),
    }
    seen = levels[hidden - 1 :]
    for depth, level in enumerate(seen):
        folder = "/".join([mount_point, *names[hidden : hidden + depth]])
        files[f"{folder}/pids.max"] = "max\n" if level["most"] is None else f"{level['most']}\n"
        files[f"{folder}/pids.current"] = f"{level['current']}\n"
        if v2:
            files[f"{folder}/cpu.max"] = f"{level['quota'] or 'max'} 100000\n"
        else:
            files[f"{folder}/cpu.cfs_quota_us"] = f"{level['quota'] or -1}\n"
            files[f"{folder}/cpu.cfs_period_us"] = "100000\n"
    with tempfile.TemporaryDirectory() as root:
        tree(root, files)
        quotas, headrooms = values(cgroups.cpu_quotas(root)), task_headrooms(root)
    assert quotas == sorted(math.ceil(level["quota"] / 100000) for level in seen if level["quota"])
    assert headrooms == sorted(
        max(0, each["most"] - each["current"]) for each in seen if each["most"] is not None
    )


SOUND = {
    "proc/self/cgroup": "0::/job\n",
    "proc/self/mountinfo": V2_MOUNT.format(top="/", at="/cg"),
    "cg/job/cpu.max": "50000 100000\n",
    "cg/job/pids.max": "max\n",
    "cg/pids.max": "100\n",
    "cg/pids.current": "60\n",
}
odd = st.binary(max_size=40) | st.text("0123456789 -:/\n\0.²maxcgroup", max_size=40)


@given(st.dictionaries(st.sampled_from(sorted(SOUND)), odd, min_size=1))
def test_odd_files_never_raise(damage):
    with tempfile.TemporaryDirectory() as root:
        tree(root, {**SOUND, **damage})
        assert all(value >= 1 for value in values(cgroups.cpu_quotas(root)))
        assert all(value >= 0 for value in task_headrooms(root))


@pytest.mark.parametrize("text", ["", "max", "0 100000", "100000 0", "-1 100000", "lots 100000", "100000"])
def test_an_odd_quota_is_no_limit(tmp_path, text):
    assert not values(cgroups.cpu_quotas(tree(tmp_path, {**SOUND, "cg/job/cpu.max": text})))


def test_a_mount_of_another_group_is_ignored(tmp_path):
    files = {**SOUND, "proc/self/mountinfo": V2_MOUNT.format(top="/other", at="/cg")}
    assert not task_headrooms(tree(tmp_path, files))


def test_the_budget_names_the_tightest_cgroup(tmp_path, monkeypatch):
    for variable in ("SAFE_ML_CPUS", "SAFE_ML_MAX_THREADS", "SLURM_CPUS_PER_TASK"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr("safe_ml._limits.affinity.visible_cpus", lambda: 128)
    root = tree(tmp_path, SOUND)
    limits, tasks = read_limits(root), measure_task_limit(root)
    assert (limits.cpus, limits.cpus_source) == (1, "cgroup CPU quota in /cg/job/cpu.max")
    assert (tasks.headroom(), tasks.source) == (40, "cgroup pids.max of 100 in /cg")


@pytest.mark.parametrize("v2", [True, False])
def test_memory_limits(tmp_path, v2):
    file = "memory.max" if v2 else "memory.limit_in_bytes"
    files = {
        "proc/self/cgroup": "0::/job/step\n" if v2 else "4:memory:/job/step\n",
        "proc/self/mountinfo": (V2_MOUNT if v2 else V1_MOUNT).format(top="/", at="/cg", controllers="memory"),
        f"cg/job/{file}": "4096\n",
        f"cg/job/step/{file}": "max\n",
    }
    assert list(cgroups.memory_limits(tree(tmp_path, files))) == [(4096, f"cgroup {file} in /cg/job")]


def test_task_limits(tmp_path):
    assert list(cgroups.task_limits(tree(tmp_path, SOUND))) == [(100, 40, "/cg")]


@pytest.mark.parametrize("v2", [True, False])
def test_kills_for_memory_are_read_from_the_nearest_group_that_counts_them(tmp_path, v2):
    file = "memory.events" if v2 else "memory.oom_control"
    files = {
        "proc/7/cgroup": "0::/job/step\n" if v2 else "4:memory:/job/step\n",
        "proc/self/mountinfo": (V2_MOUNT if v2 else V1_MOUNT).format(top="/", at="/cg", controllers="memory"),
        f"cg/job/{file}": "oom_kill_disable 0\noom 5\noom_kill 2\noom_group_kill 0\n",
        f"cg/{file}": "oom_kill 9\n",
    }
    root = tree(tmp_path, files)
    assert cgroups.oom_kills(cgroups.oom_file(root, 7)) == 2
    assert cgroups.oom_file(root, 8) is None


def test_only_jobs_in_the_limited_group_share_its_limit(tmp_path):
    files = {**SOUND, "proc/7/cgroup": "0::/other\n", "proc/8/cgroup": "0::/../elsewhere\n"}
    root = tree(tmp_path, files)
    assert list(cgroups.task_limits(root, 7)) == list(cgroups.task_limits(root)) != []
    assert not list(cgroups.task_limits(root, 8))
