"""The pools outside TensorFlow's runtime: BLAS and OpenMP, XLA in JAX, and the S3 executor."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from safe_ml._fixes.thread_budget import FIX, variables
from safe_ml._fixes.thread_budget.reservations import RESERVATIONS, no_room
from safe_ml._fixes.thread_budget.sizes import S3_STOCK, pool_sizes
from safe_ml._limits import rlimits

if TYPE_CHECKING:
    from safe_ml._core.patches import Patches
    from safe_ml._limits.budget import Limits

# Each library prefers its own variables, and falls back on OMP_NUM_THREADS.
_OWN_VARIABLES = {
    "openblas": ("OPENBLAS_NUM_THREADS", "GOTO_NUM_THREADS"),
    "mkl": ("MKL_NUM_THREADS",),
    "blis": ("BLIS_NUM_THREADS",),
}
_XLA_POOLS = 5
_XLA_FIXED_THREADS = 30

IMPORT_FIRST = "Import safe_ml.autopatch on the program's first line, or start it with safe-ml run."


def size_blas(numpy: Any, patches: Patches) -> None:
    limits = variables.limits_in_force()
    size = pool_sizes(limits).blas
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        variables.check_users_value(variable, limits)
    already_loaded = hasattr(numpy, "ndarray")
    if variables.shrink("OMP_NUM_THREADS", size, limits.visible_cpus, patches) and already_loaded:
        _shrink_loaded(size, limits, patches)


def _shrink_loaded(size: int, limits: Limits, patches: Patches) -> None:
    from threadpoolctl import threadpool_info, threadpool_limits

    large = [
        library
        for library in threadpool_info()
        if (library["num_threads"] or 0) > size
        and not any(map(variables.set_by_user, _OWN_VARIABLES.get(library["internal_api"], ())))
    ]
    if not large:
        return
    limiter = threadpool_limits({library["prefix"]: size for library in large})
    patches.on_undo(limiter.unregister)
    started = sum(library["num_threads"] - 1 for library in large if library["internal_api"] == "openblas")
    if started and limits.tasks and rlimits.own_threads() > limits.tasks.share // 2:
        FIX.report.warn(
            f"too late to shrink OpenBLAS's pool: it now uses {size} threads, but the {started} that "
            f"it has started still count against the {limits.tasks.source}. {IMPORT_FIRST}"
        )


def size_xla(bridge: Any, patches: Patches) -> None:
    limits = variables.limits_in_force()
    for variable in ("PJRT_NPROC", "NPROC"):
        variables.check_users_value(variable, limits, _XLA_POOLS)
    if variables.set_by_user("NPROC"):
        return
    size = pool_sizes(limits).xla
    if not variables.shrink("PJRT_NPROC", size, limits.visible_cpus, patches):
        return
    if getattr(bridge, "_backends", None):
        FIX.report.warn(f"too late to shrink XLA's pools, because JAX has started. {IMPORT_FIRST}")
    elif hasattr(bridge, "backends"):

        def start_if_there_is_room(backends: Any) -> Any:
            tasks = None if bridge._backends else RESERVATIONS.limits(fresh=True).tasks
            needed = _XLA_FIXED_THREADS + _XLA_POOLS * size
            if tasks and tasks.headroom() < needed:
                raise no_room("JAX", needed, tasks.headroom(), tasks)
            return backends()

        patches.wrap(bridge, "backends", start_if_there_is_room)


def size_s3_executor(_: object, patches: Patches) -> None:
    limits = variables.limits_in_force()
    variables.check_users_value("S3_EXECUTOR_POOL_SIZE", limits)
    variables.shrink("S3_EXECUTOR_POOL_SIZE", pool_sizes(limits).s3, S3_STOCK, patches)
