"""Combines every limit into the CPUs that this process can use and the threads that it can start.

Three words count threads:

- The **limit** is what the kernel admits for this process, once other processes have taken theirs.
- The **headroom** is the limit, less the threads that this process runs. Both change from moment to moment.
- The **share** is the limit as it was set, divided by the stated or launched number of jobs. It is steady.
"""

from __future__ import annotations

from typing import Callable, Iterator, NamedTuple, Sequence

from safe_ml._core import settings
from safe_ml._limits import affinity, cgroups, rlimits, schedulers, siblings
from safe_ml._limits.files import Reading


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


class Limits(NamedTuple):
    """What holds whatever else is running."""

    visible_cpus: int
    cpus: int
    cpus_source: str
    share: Reading | None


class TaskLimit(NamedTuple):
    """One limit on threads, as it stands now."""

    limit: int
    share: int
    source: str
    remedy: str
    covers: Callable[[int], bool] | None = None
    """Whether it covers another process, given its id. None for a limit that each process has to itself."""
    siblings: Sequence[siblings.Sibling] = ()

    def headroom(self) -> int:
        return max(0, self.limit - rlimits.own_threads())


def thread_budget() -> ThreadBudget:
    """Return the usable CPUs and the thread headroom of this process, each with its source.

    ``SAFE_ML_CPUS`` and ``SAFE_ML_MAX_THREADS`` override what the machine says. Where several jobs
    share the headroom, its source gives their number.
    """
    (visible, cpus, cpus_source, _), tasks = read_limits(), measure_task_limit()
    if tasks is None:
        return ThreadBudget(cpus, cpus_source, None, "no limit", visible)
    return ThreadBudget(cpus, cpus_source, tasks.headroom(), tasks.source, visible)


def read_limits(root: str = "") -> Limits:
    """Read the limits without a look at other processes. `root` stands for ``/`` when cgroups are read."""
    visible = affinity.visible_cpus()
    shares = [Reading(each.share, _shared(each).source) for each in _task_limits(root, others=0)]
    return Limits(visible, *_usable_cpus(visible, root), min(shares, default=None))


def measure_task_limit(root: str = "") -> TaskLimit | None:
    """Return the limit with the least headroom. This walks ``/proc``."""
    if not any(_task_limits(root, others=0)):
        return None
    processes = list(rlimits.other_processes())
    limits = _task_limits(root, others=sum(threads for _, threads in processes))
    tightest = min(limits, key=lambda each: each.limit, default=None)
    if tightest is None or tightest.covers is None:
        return tightest
    jobs = [job for job in siblings.among(processes) if tightest.covers(job.pid)]
    return _shared(tightest._replace(siblings=jobs))


def stated_jobs() -> Reading | None:
    """Return how many jobs the user or a launcher says that this node runs."""
    stated = settings.whole_number("SAFE_ML_JOBS")
    return Reading(stated, "SAFE_ML_JOBS") if stated else schedulers.jobs_on_node()


def _usable_cpus(visible: int, root: str) -> Reading:
    stated = settings.stated_cpus()
    if stated:
        return Reading(stated, "SAFE_ML_CPUS")
    # Nothing holds a process to a scheduler's variables, and they often describe something else.
    allocated = schedulers.allocated_cpus() if settings.follows_scheduler() else None
    candidates = [Reading(visible, "CPU affinity"), *cgroups.cpu_quotas(root), allocated]
    return min(filter(None, candidates), key=lambda candidate: candidate.value)


def _shared(limit: TaskLimit) -> TaskLimit:
    """Add the number of jobs to the limit's source."""
    jobs = stated_jobs() or Reading(1 + len(limit.siblings), "counted")
    if limit.covers is None or jobs.value == 1:
        return limit
    return limit._replace(source=f"{limit.source}, shared by {jobs.value} jobs ({jobs.source})")


def _task_limits(root: str, others: int) -> Iterator[TaskLimit]:
    """`others` is the number of threads in this user's other processes."""
    most = settings.whole_number("SAFE_ML_MAX_THREADS")
    if most:
        yield TaskLimit(most, most, f"SAFE_ML_MAX_THREADS of {most}", "raise or unset it")
        return
    own, (jobs, _) = rlimits.own_threads(), stated_jobs() or (1, "")
    for most, headroom, folder in cgroups.task_limits(root):
        remedy = "raise it with docker run --pids-limit, the kubelet's podPidsLimit or systemd's TasksMax"
        source = f"cgroup pids.max of {most} in {folder}"
        yield TaskLimit(own + headroom, most // jobs, source, remedy, _is_in_cgroup(root, folder))
    most = rlimits.task_limit()
    if most is not None:
        remedy = "raise it with ulimit -u, or end some of this user's other processes"
        source = f"RLIMIT_NPROC of {most}"
        if not rlimits.in_host_namespace("pid"):
            source += " (an upper bound: this user's threads outside this PID namespace cannot be seen)"
        yield TaskLimit(max(own, most - others), most // jobs, source, remedy, lambda _: True)
    for name, option, count in (
        ("RLIMIT_AS", "-v", rlimits.threads_in_address_space),
        ("RLIMIT_DATA", "-d", rlimits.threads_in_data_segment),
    ):
        size = rlimits.soft_limit(name)
        if size is not None:
            share, headroom = count(size)
            remedy = f"raise it with ulimit {option}, or shrink the stacks with ulimit -s"
            yield TaskLimit(own + headroom, share, f"{name} of {size >> 20} MiB", remedy)


def _is_in_cgroup(root: str, folder: str) -> Callable[[int], bool]:
    return lambda pid: any(each.folder == folder for each in cgroups.task_limits(root, pid))
