"""Combines every limit into the CPUs that this process can use and the threads that it can start."""

from __future__ import annotations

from typing import Iterator, NamedTuple

from safe_ml._core import settings
from safe_ml._limits import affinity, cgroups, rlimits, schedulers, siblings

# The threads of a Keras fit with every pool at its smallest. Each job is left at least these.
SMALLEST_JOB = 24
# More jobs may start later, so threads that only add speed are planned as if there were this many.
_LIKELY_JOBS = 4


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
    """A limit on threads. Each count includes the threads that this process already runs."""

    ceiling: int
    """The most that the kernel admits now."""
    unclaimed: int
    """The ceiling, less what other jobs are yet to start."""
    share: int
    """An equal part of the limit for each active job."""
    comfortable: int
    """The most to plan for the sake of speed, which leaves room for later jobs and for data."""
    source: str
    remedy: str
    jobs: int = 1
    active_jobs: int = 1
    """The jobs that have started their framework, or that a launcher has promised."""

    def headroom(self) -> int:
        return max(0, self.ceiling - rlimits.own_threads())


class Limits(NamedTuple):
    visible_cpus: int
    cpus: int
    cpus_source: str
    tasks: TaskLimit | None


def thread_budget() -> ThreadBudget:
    """Return the usable CPUs and the thread headroom of this process, each with its source.

    ``SAFE_ML_CPUS`` and ``SAFE_ML_MAX_THREADS`` override what the machine says. Where several jobs
    share the headroom, its source gives their number.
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
    most = settings.whole_number("SAFE_ML_MAX_THREADS")
    if most:
        return TaskLimit(most, most, most, most, f"SAFE_ML_MAX_THREADS of {most}", "raise or unset it")
    limits = [*_shared_limits(root), *_memory_limits(visible)]
    if not limits:
        return None
    return min(limits)._replace(
        unclaimed=min(limit.unclaimed for limit in limits),
        share=min(limit.share for limit in limits),
        comfortable=min(limit.comfortable for limit in limits),
    )


def _shared_limits(root: str) -> Iterator[TaskLimit]:
    own, tasks, groups = rlimits.own_threads(), rlimits.task_limit(), list(cgroups.task_headrooms(root))
    processes = list(rlimits.other_processes()) if groups or tasks is not None else []
    others = list(siblings.others(processes))
    for headroom, source in groups:
        remedy = "raise it with docker run --pids-limit, the kubelet's podPidsLimit or systemd's TasksMax"
        inside = [
            job for job in others if source in (its for _, its in cgroups.task_headrooms(root, job.pid))
        ]
        yield _divided(own + headroom, inside, source, remedy)
    if tasks is not None:
        remedy = "raise it with ulimit -u, or end some of this user's other processes"
        source = f"RLIMIT_NPROC of {tasks}"
        if not rlimits.in_host_namespace("pid"):
            source += " (an upper bound: this user's threads outside this PID namespace cannot be seen)"
        yield _divided(max(own, tasks - sum(threads for _, threads in processes)), others, source, remedy)


def _divided(ceiling: int, others: list[siblings.Sibling], source: str, remedy: str) -> TaskLimit:
    active = [job for job in others if job.planned]
    jobs, active_jobs, counted_by = 1 + len(others), 1 + len(active), "counted"
    stated, launched = settings.whole_number("SAFE_ML_JOBS"), schedulers.jobs_on_node()
    if stated:
        jobs, active_jobs, counted_by = stated, stated, "SAFE_ML_JOBS"
    elif launched:
        active_jobs = max(active_jobs, launched.value)
        if launched.value >= jobs:
            jobs, counted_by = launched
    if jobs > 1:
        source += f", shared by {jobs} jobs ({counted_by})"
    total = ceiling + sum(job.threads for job in others)
    unclaimed = ceiling - sum(max(0, job.planned - job.threads) for job in active)
    # Jobs that have not started may never do so, so they cannot have everything.
    unclaimed -= min(SMALLEST_JOB * max(0, jobs - 1 - len(active)), max(0, unclaimed) * 7 // 8)
    share = min(total // active_jobs, unclaimed)
    comfortable = min(total // jobs, unclaimed // _LIKELY_JOBS)
    return TaskLimit(ceiling, unclaimed, share, comfortable, source, remedy, jobs, active_jobs)


def _memory_limits(visible: int) -> Iterator[TaskLimit]:
    def of_stacks(counts: tuple[int, int], source: str, option: str) -> TaskLimit:
        most, comfortable = (rlimits.own_threads() + count for count in counts)
        remedy = f"raise it with ulimit {option}, or shrink the stacks with ulimit -s"
        return TaskLimit(most, most, min(most, 2 * comfortable), comfortable, source, remedy)

    space = rlimits.soft_limit("RLIMIT_AS")
    if space is not None:
        yield of_stacks(
            rlimits.threads_in_address_space(space, visible), f"RLIMIT_AS of {space >> 20} MiB", "-v"
        )
    data = rlimits.soft_limit("RLIMIT_DATA")
    if data is not None:
        yield of_stacks(rlimits.threads_in_data_segment(data), f"RLIMIT_DATA of {data >> 20} MiB", "-d")
