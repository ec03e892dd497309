"""thread-budget: size thread pools from the limits in force, not from the CPUs in sight."""

from __future__ import annotations

from typing import TYPE_CHECKING

from safe_ml._core import settings
from safe_ml._core.fix import After, Before, Fix, Symptom

if TYPE_CHECKING:
    from safe_ml._core.fix import Versions


def _check_settings() -> None:
    settings.whole_number("SAFE_ML_CPUS")
    settings.whole_number("SAFE_ML_MAX_THREADS")


def _risk(versions: Versions) -> str | None:
    from safe_ml._fixes.thread_budget.sizes import stock_threads
    from safe_ml._limits.budget import thread_budget

    if not versions.keys() & {"tensorflow", "jax"}:
        return None
    budget = thread_budget()
    stock = stock_threads(budget.visible_cpus)
    if budget.headroom is not None and stock > budget.headroom:
        return (
            f"stock starts about {stock} threads, and the {budget.headroom_source} admits {budget.headroom}"
        )
    if budget.cpus < budget.visible_cpus:
        return f"pools sized for {budget.visible_cpus} CPUs compete for {budget.cpus}, which slows the job"
    return None


def _obstacle(versions: Versions) -> tuple[str, str] | None:
    from safe_ml._fixes.thread_budget.sizes import SMALLEST_FIT
    from safe_ml._limits.budget import read_limits

    tasks = read_limits().tasks
    if tasks and versions.keys() & {"tensorflow", "jax"} and tasks.ceiling < SMALLEST_FIT:
        problem = f"The {tasks.source} admits {tasks.ceiling} threads, and a fit needs about {SMALLEST_FIT}."
        return problem, f"To run here, {tasks.remedy}."
    return None


FIX = Fix(
    "thread-budget",
    frameworks=["tensorflow", "tensorflow_io"],
    hooks=[
        Before("numpy", ".native_pools:size_blas"),
        After("tensorflow.python.data.ops.dataset_ops", ".patch:size_pools"),
        After("tensorflow.python.client.session", ".patch:check_sessions"),
        After("tensorflow_io.python.ops", ".native_pools:size_s3_executor"),
        After("jax._src.xla_bridge", ".native_pools:size_xla"),
    ],
    cause="Thread pools are sized from the host's CPUs, whatever the task limit or CPU quota.",
    remedy="Sizes each pool from the limits in force, and keeps the order of elements.",
    affected="TensorFlow 1.15 to 2.22, JAX 0.12",
    symptoms=[
        Symptom(
            "`Thread tf_data_private_threadpool creation via pthread_create() failed`, status 134",
            r"creation via pthread_create\(\) failed",
        ),
        Symptom("`OpenBLAS blas_thread_init: pthread_create failed`", r"blas_thread_init: pthread_create"),
        Symptom("`libgomp: Thread creation failed`", r"libgomp: Thread creation failed"),
    ],
    risk=_risk,
    obstacle=_obstacle,
    check_settings=_check_settings,
)
