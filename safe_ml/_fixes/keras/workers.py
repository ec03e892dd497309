"""keras-workers: survive a killed data worker, and leave none behind after an error."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from safe_ml._core.fix import After, Fix, NotNeeded, Symptom

if TYPE_CHECKING:
    from safe_ml._core.fix import Versions
    from safe_ml._core.patches import Patches

# Keras 2 has lived in each of these packages.
_KERAS_2 = ("keras.src", "keras", "tf_keras.src", "tensorflow.python.keras")
_CALLS = ("fit", "evaluate", "predict")


def _supervise_pools(module: Any, patches: Patches) -> None:
    from safe_ml._fixes.keras import enqueuers

    if not hasattr(module, "init_pool_generator"):
        raise NotNeeded("this Keras makes no batches in a multiprocessing pool")
    enqueuers.supervise(module, patches)


def _watch_calls(module: Any, patches: Patches) -> None:
    from safe_ml._fixes.keras import enqueuers

    # Where the *_generator methods exist they may not go through the others.
    for name in (*_CALLS, *(name + "_generator" for name in _CALLS)):
        if hasattr(module.Model, name):
            patches.wrap(module.Model, name, enqueuers.stop_workers_on_error)


def _watch_adapters(module: Any, patches: Patches) -> None:
    from safe_ml._fixes.keras import enqueuers

    for name in ("GeneratorDataAdapter", "KerasSequenceAdapter", "PyDatasetAdapter"):
        enqueuers.follow_adapter(getattr(module, name, None), patches)


def _risk(versions: Versions) -> str | None:
    if versions.get("tensorflow") or versions.get("keras"):
        return "with use_multiprocessing=True, fit waits for ever for a worker that was killed"
    return None


FIX = Fix(
    "keras-workers",
    frameworks=["tensorflow", "tensorflow_io"],
    hooks=[
        After("keras.src.trainers.data_adapters.py_dataset_adapter", _supervise_pools),
        After("keras.src.trainers.data_adapters.py_dataset_adapter", _watch_adapters),
        After("keras.src.models.model", _watch_calls),
        *(
            After(f"{package}.{module}", apply)
            for package in _KERAS_2
            for module, apply in (
                ("utils.data_utils", _supervise_pools),
                ("engine.data_adapter", _watch_adapters),
                ("engine.training", _watch_calls),
                ("engine.training_v1", _watch_calls),
            )
        ),
    ],
    cause="Keras's process pool never reports a killed worker's batch, and stays up when a call raises.",
    remedy="Makes a lost batch again or raises, naming the signal, and stops the workers of a failed call.",
    affected="Keras 2 (TensorFlow 1.15 to 2.15) and Keras 3.3 to 3.16",
    symptoms=[
        Symptom("`fit`, `evaluate` or `predict` hangs with `use_multiprocessing=True`"),
        Symptom("`Keras_worker` processes stay alive after `fit` has raised"),
    ],
    risk=_risk,
)
