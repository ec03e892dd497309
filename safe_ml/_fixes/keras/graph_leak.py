"""keras-graph-leak: free a dropped model's graphs, and let the last ones go quietly at exit."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable

from safe_ml._core.fix import After, Fix, NotNeeded, Symptom

if TYPE_CHECKING:
    from safe_ml._core.fix import Versions
    from safe_ml._core.patches import Patches

_TRACE = "_graph_mode_decorator"


def _free_gradients(custom_gradient: Any, patches: Patches) -> None:
    from functools import partial
    from inspect import unwrap

    from safe_ml._fixes.keras.custom_gradients import trace_and_hand_over

    if "RegisterGradient" not in unwrap(getattr(custom_gradient, _TRACE)).__code__.co_names:
        raise NotNeeded("this TensorFlow keeps no custom gradient in its global registry")
    patches.wrap(custom_gradient, _TRACE, partial(trace_and_hand_over, custom_gradient))


def _guard_destructor(atomic_function: Any, patches: Patches) -> None:
    from dis import get_instructions
    from inspect import unwrap

    counts = "RUNTIME_FUNCTION_REFS"
    destructor = getattr(getattr(atomic_function, "AtomicFunction", None), "__del__", None)
    steps = list(get_instructions(unwrap(destructor))) if destructor else []
    after_load = [following for step, following in zip(steps, steps[1:]) if step.argval == counts]
    # ``is None`` compiles to a jump of its own from Python 3.11, and to a constant before.
    if not after_load or "NONE" in after_load[0].opname or after_load[0].argrepr == "None":
        raise NotNeeded("this TensorFlow's functions can be destroyed at any stage of exit")
    namespace = vars(atomic_function)

    # It uses no global, because by then Python may have emptied this module as well.
    def destroy_unless_unloaded(destroy: Callable[[Any], None], function: Any) -> None:
        if namespace.get(counts) is not None:
            destroy(function)

    patches.wrap(atomic_function.AtomicFunction, "__del__", destroy_unless_unloaded)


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
        After("tensorflow.python.ops.custom_gradient", _free_gradients),
        After("tensorflow.python.eager.polymorphic_function.atomic_function", _guard_destructor),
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
