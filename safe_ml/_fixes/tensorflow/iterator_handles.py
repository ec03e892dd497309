"""iterator-handles: keep iterators' string handles valid when a monitored session is recreated."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from safe_ml._core.fix import After, Fix, Symptom

if TYPE_CHECKING:
    from safe_ml._core.fix import Versions
    from safe_ml._core.patches import Patches


def _apply(monitored_session: Any, patches: Patches) -> None:
    from tensorflow.python.client.session import BaseSession

    from safe_ml._fixes.tensorflow.iterators import monitored

    patches.wrap(monitored_session._MonitoredSession, "__init__", monitored.protect_and_construct)
    patches.wrap(BaseSession, "__init__", monitored.construct_and_offer)


def _risk(versions: Versions) -> str | None:
    if "tensorflow" in versions:
        return "a MonitoredTrainingSession that recovers invalidates the iterator handles fetched before"
    return None


FIX = Fix(
    "iterator-handles",
    frameworks=["tensorflow", "tensorflow_io"],
    hooks=[After("tensorflow.python.training.monitored_session", _apply)],
    cause="A monitored session silently replaces its session, and an unnamed iterator dies with the old one.",
    remedy="Names the iterator so that it lives as long as its server, and otherwise initialises it again "
    "and translates its old handle.",
    affected="TensorFlow 1.15, and 2.5 to 2.22 through compat.v1",
    symptoms=[
        Symptom(
            "`NotFoundError: Resource localhost/_0_IteratorV2/...IteratorResourceE does not exist`",
            r"Resource \S*IteratorResource\S* does not exist",
        )
    ],
    risk=_risk,
)
