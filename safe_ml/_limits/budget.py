"""Combines every limit into the CPUs that this process can use and the threads that it can start."""

from __future__ import annotations

from typing import Iterator, NamedTuple

from safe_ml._core import settings
from safe_ml._limits import affinity, cgroups, rlimits, schedulers

# Jobs that start together all see the same headroom, so each plans for this fraction of it.
SIBLINGS = 4


class ThreadBudget(NamedTuple):
    """What `thread_budget()` returns."""

    cpus: int
    """The CPUs that this process can keep busy."""
    cpus_source: str
    headroom: int | None
    """How many more threads it can start now, or None if nothing limits that."""
    headroom_source: str
    visible_cpus: int
    """The CPUs from which the frameworks size their pools."""


class TaskLimit(NamedTuple):
    """A limit on threads. Both counts include the threads that this process already runs."""

    ceiling: int
    """The most that can run."""
    share: int
    """The most to plan for, which leaves room for siblings and for data."""
    source: str
    remedy: str

    def headroom(self) -> int:
        return max(0, self.ceiling - rlimits.own_threads())


class Limits(NamedTuple):
    visible_cpus: int
    cpus: int
    cpus_source: str
    tasks: TaskLimit | None


def thread_budget() -> ThreadBudget:
    """Return the usable CPUs and the thread headroom of this process, each with its source.

    ``SAFE_ML_CPUS`` and ``SAFE_ML_MAX_THREADS`` override what the machine says.
    """
    visible, cpus, cpus_source, tasks = read_limits()
    if tasks is None:
        return ThreadBudget(cpus, cpus_source, None, "no limit", visible)
    return ThreadBudget(cpus, cpus_source, tasks.headroom(), tasks.source, visible)


def read_limits(root: str = "") -> Limits:
    """Read the limits afresh. `root` is a folder that stands for ``/`` when cgroups are read."""
    visible = affinity.visible_cpus()
    return Limits(visible, *_usable_cpus(visible, root), _task_limit(visible, root))


def _usable_cpus(visible: int, root: str) -> tuple[int, str]:
    override = settings.whole_number("SAFE_ML_CPUS")
    if override:
        return override, "SAFE_ML_CPUS"
    candidates = [(visible, "CPU affinity"), *cgroups.cpu_quotas(root)]
    allocated = schedulers.allocated_cpus()
    if allocated:
        candidates.append(allocated)
    return min(candidates, key=lambda candidate: candidate[0])


def _task_limit(visible: int, root: str) -> TaskLimit | None:
    override = settings.whole_number("SAFE_ML_MAX_THREADS")
    if override:
        return TaskLimit(override, override, f"SAFE_ML_MAX_THREADS of {override}", "raise or unset it")
    limits = list(_machine_task_limits(visible, root))
    return min(limits)._replace(share=min(limit.share for limit in limits)) if limits else None


def _machine_task_limits(visible: int, root: str) -> Iterator[TaskLimit]:
    own = rlimits.own_threads()

    def shared(headroom: int, source: str, remedy: str) -> TaskLimit:
        return TaskLimit(own + headroom, (own + headroom) // SIBLINGS, source, remedy)

    for headroom, source in cgroups.task_headrooms(root):
        remedy = "raise it with docker run --pids-limit, the kubelet's podPidsLimit or systemd's TasksMax"
        yield shared(headroom, source, remedy)
    tasks = rlimits.task_limit()
    if tasks is not None:
        remedy = "raise it with ulimit -u, or end some of this user's other processes"
        source = f"RLIMIT_NPROC of {tasks}"
        if not rlimits.in_host_namespace("pid"):
            source += " (an upper bound: this user's threads outside this PID namespace cannot be seen)"
        yield shared(max(0, tasks - rlimits.user_threads()), source, remedy)
    space = rlimits.soft_limit("RLIMIT_AS")
    if space is not None:
        stacks, comfortable = rlimits.threads_in_address_space(space, visible)
        remedy = "raise it with ulimit -v, or shrink the stacks with ulimit -s"
        yield TaskLimit(own + stacks, own + comfortable, f"RLIMIT_AS of {space >> 20} MiB", remedy)
    data = rlimits.soft_limit("RLIMIT_DATA")
    if data is not None:
        stacks, comfortable = rlimits.threads_in_data_segment(data)
        remedy = "raise it with ulimit -d, or shrink the stacks with ulimit -s"
        yield TaskLimit(own + stacks, own + comfortable, f"RLIMIT_DATA of {data >> 20} MiB", remedy)
