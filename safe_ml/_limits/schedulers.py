"""What a scheduler or a launcher says of this process."""

from __future__ import annotations

import os

from safe_ml._limits.files import Reading, number


def allocated_cpus() -> Reading | None:
    """Return the CPUs allocated to this process, if that is known."""
    cpus = number(os.environ.get("SLURM_CPUS_PER_TASK", ""))
    return Reading(cpus, "SLURM_CPUS_PER_TASK") if cpus else None
