"""The CPUs that this process may run on."""

from __future__ import annotations

import os


def visible_cpus() -> int:
    """Count the CPUs from which the frameworks size their pools."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
