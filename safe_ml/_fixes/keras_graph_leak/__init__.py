"""keras-graph-leak: free a dropped model's graphs, and let the last ones go quietly at exit."""

from __future__ import annotations

from typing import TYPE_CHECKING

from safe_ml._core.fix import After, Fix, Symptom

if TYPE_CHECKING:
    from safe_ml._core.fix import Versions


def _risk(versions: Versions) -> str | None:
    tensorflow = versions.get("tensorflow", ())
    if (2, 9) <= tensorflow < (2, 22):
        return "every model that is fitted and dropped leaves its graphs in memory"
    if tensorflow >= (2,):
        return "a dropped model that uses a custom gradient, as swish does, leaves its graphs in memory"
    return None


FIX = Fix(
    "keras-graph-leak",
    frameworks=["tensorflow", "tensorflow_io"],
    hooks=[
        After(
            "tensorflow.python.ops.custom_gradient",
            ".patch:free_gradients",
            ["_graph_mode_decorator", "nest", "ops._gradient_registry._registry"],
        ),
        After("tensorflow.python.eager.polymorphic_function.atomic_function", ".patch:guard_destructor"),
    ],
    cause="Each traced custom gradient stays in a global registry, where it holds its whole graph.",
    remedy="Makes the graph own its custom gradients, so that both go with the model.",
    affected="TensorFlow 2.9 to 2.18; 2.5 and 2.22 only with swish or another custom gradient",
    symptoms=[
        Symptom("Memory grows with each model that is built and fitted, despite `clear_session()`"),
        Symptom(
            "`Exception ignored in: <function AtomicFunction.__del__` ... "
            "`TypeError: 'NoneType' object is not subscriptable`",
            r"TypeError: 'NoneType' object is not subscriptable",
            near=r"AtomicFunction\.__del__",
        ),
    ],
    risk=_risk,
)
