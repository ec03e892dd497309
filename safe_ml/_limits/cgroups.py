"""The CPU, task and memory limits of this process's control groups, v1 and v2, ancestors included."""

from __future__ import annotations

import posixpath
import re
from typing import Iterator, NamedTuple

from safe_ml._limits.files import Reading, number, read


class PidsMax(NamedTuple):
    most: int
    headroom: int
    folder: str


def cpu_quotas(root: str = "") -> Iterator[Reading]:
    """Yield each quota, in CPUs rounded up. `root` is a folder that stands for ``/``."""
    for folder in _folders("cpu", root):
        quota, _, period = read(f"{root}{folder}/cpu.max").partition(" ")
        file = "cpu.max"
        if not quota:
            file = "cpu.cfs_quota_us"
            quota, period = read(f"{root}{folder}/{file}"), read(f"{root}{folder}/cpu.cfs_period_us")
        time, per = number(quota), number(period)
        if time and per:
            yield Reading(-(-time // per), f"cgroup CPU quota in {folder}/{file}")


def task_limits(root: str = "", process: int | str = "self") -> Iterator[PidsMax]:
    """Yield each ``pids.max`` over a process."""
    for folder in _folders("pids", root, process):
        most = number(read(f"{root}{folder}/pids.max"))
        if most is not None:
            current = number(read(f"{root}{folder}/pids.current")) or 0
            yield PidsMax(most, max(0, most - current), folder)


def memory_limits(root: str = "") -> Iterator[Reading]:
    """Yield each limit, in bytes."""
    for folder in _folders("memory", root):
        for file in ("memory.max", "memory.limit_in_bytes"):
            size = number(read(f"{root}{folder}/{file}"))
            if size:
                yield Reading(size, f"cgroup {file} in {folder}")


def oom_file(root: str = "", process: int | str = "self") -> str | None:
    """Return the nearest file that counts the kills for memory in a process's cgroup, for `oom_kills`."""
    names = ("memory.events", "memory.oom_control")
    files = (f"{root}{folder}/{name}" for folder in _folders("memory", root, process) for name in names)
    return next((file for file in files if oom_kills(file) is not None), None)


def oom_kills(file: str) -> int | None:
    found = re.search(r"^oom_kill ([0-9]{1,20})$", read(file), re.MULTILINE)
    return int(found[1]) if found else None


def _folders(controller: str, root: str, process: int | str = "self") -> Iterator[str]:
    """Yield a process's cgroup folders for a controller, from the leaf up to the mount point."""
    groups = _memberships(read(f"{root}/proc/{process}/cgroup"))
    # A controller bound to a v1 hierarchy is absent from v2, whose entry has an empty name.
    hierarchy = controller if controller in groups else ""
    if hierarchy not in groups:
        return
    for mounted, mount_point in _mounts(read(f"{root}/proc/self/mountinfo"), hierarchy):
        steps = _steps_below(mounted, groups[hierarchy])
        if steps is not None:
            for depth in range(len(steps), -1, -1):
                yield posixpath.join(mount_point, *steps[:depth])


def _memberships(text: str) -> dict[str, str]:
    groups = {}
    for line in text.split("\n"):
        fields = line.split(":", 2)
        if len(fields) == 3:
            groups.update(dict.fromkeys(fields[1].split(","), fields[2]))
    return groups


def _mounts(mountinfo: str, hierarchy: str) -> Iterator[tuple[str, str]]:
    """Yield the cgroup at the top of each mount of a hierarchy, and where it is mounted."""
    for line in mountinfo.split("\n"):
        if " - cgroup" not in line:
            continue
        mount, _, filesystem = line.partition(" - ")
        places, details = mount.split(" ")[3:5], filesystem.split(" ")
        if len(places) < 2 or len(details) < 3:
            continue
        if details[0] == "cgroup2" if not hierarchy else hierarchy in details[2].split(","):
            yield _unescape(places[0]), _unescape(places[1])


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-3][0-7]{2})", lambda octal: chr(int(octal.group(1), 8)), path)


def _steps_below(mounted: str, group: str) -> list[str] | None:
    """Return the path from a mount's top to the group, or None if the mount does not hold it."""
    top, steps = ([step for step in path.split("/") if step] for path in (mounted, group))
    if steps[: len(top)] == top and ".." not in steps[len(top) :]:
        return steps[len(top) :]
    # With a cgroup namespace of its own, a container may see its group as "/" and the mount's
    # top under the host's name for it.
    return [] if not steps and ".." not in top else None
