"""fork-hang: end a forked child that waits for its parent's thread pools, and say why."""

from __future__ import annotations

from typing import TYPE_CHECKING

from safe_ml._core.fix import After, Fix, Risk, Symptom

if TYPE_CHECKING:
    from safe_ml._core.fix import Versions


def _risk(versions: Versions) -> Risk | None:
    if "tensorflow" in versions or "jax" in versions:
        return Risk("a child forked after TensorFlow or JAX starts can hang")
    return None


FIX = Fix(
    "fork-hang",
    frameworks=["tensorflow", "tensorflow_io"],
    hooks=[
        After(
            "tensorflow.python.client.session",
            ".patch:apply_to_tensorflow",
            [
                "BaseSession._Callable",
                "BaseSession._do_call",
                "_python_session_create_counter.get_cell",
                "tensorflow.python.eager.context:_context",
            ],
        ),
        After("jax._src.xla_bridge", ".patch:apply_to_jax", ["_backends"]),
    ],
    cause="A fork copies the runtime's thread pools but not their threads, so work given to them never runs.",
    remedy="Ends a child that can never go on, with an error that names the cause and `spawn`.",
    affected="TensorFlow 1.15 to 2.22, JAX",
    symptoms=[
        Symptom(
            "A forked `multiprocessing` child hangs in TensorFlow or JAX",
            r"was forked after (TensorFlow|JAX) had started",
        ),
        Symptom(
            "`os.fork() is incompatible with multithreaded code, and JAX is multithreaded`",
            r"os\.fork\(\) is incompatible with multithreaded code, and JAX is multithreaded",
        ),
    ],
    risk=_risk,
    next_step='Start the child with multiprocessing.get_context("spawn"), or fork before the first op.',
)
