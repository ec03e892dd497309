"""The code that travels to Ray's workers.

A worker may lack safe_ml or have another release. So these functions are local, which makes Ray pickle them
by value, and they use no global of this module and only the public names of safe_ml.
"""

from __future__ import annotations

from typing import Any, Callable, Dict

Choices = Dict[str, Any]
"""What the driver has on: the fix names ``on`` and ``off``, its ``variables``, and a rising ``revision``."""


def portable_functions() -> tuple[Callable[[Choices], None], Callable[[Choices, str, bytes], object]]:
    """Return `adopt`, which repeats a driver's choices, and `load`, which does so and then unpickles."""

    def adopt(choices: Choices) -> None:
        import os

        from ray._private.worker import global_worker

        adopted = getattr(global_worker, "safe_ml_choices", None)
        if adopted and adopted["revision"] >= choices["revision"]:
            return
        global_worker.safe_ml_choices = choices

        import safe_ml

        for name, value in choices["variables"].items():
            os.environ.setdefault(name, value)  # The node's own value wins, and so does one from env_vars.
        disabled = os.environ.get("SAFE_ML_DISABLE", "")
        if disabled == choices["variables"].get("SAFE_ML_DISABLE"):
            disabled = ""  # The driver has applied this list, which patch(only=) can overrule.
        known = safe_ml.status()
        safe_ml.patch(
            only=[name for name in choices["on"] if name in known],
            exclude=[name for name in choices["off"] if name in known] + disabled.replace(",", " ").split(),
        )

    def tell_driver_once(job: str, error: Exception) -> None:
        import contextlib
        import socket
        import sys

        from ray.experimental.internal_kv import _internal_kv_put

        with contextlib.suppress(Exception):  # The task must still run.
            already_told = _internal_kv_put(f"unpatched:{job}", "", overwrite=False, namespace="safe_ml")
            if not already_told:
                print(
                    f"safe_ml: a Ray worker on {socket.gethostname()} runs without the fixes, and others may "
                    f"too: {type(error).__name__}: {error} (in {sys.executable})",
                    file=sys.stderr,
                )

    def load(choices: Choices, job: str, pickled: bytes) -> object:
        import pickle

        from ray._private.worker import WORKER_MODE, global_worker

        # Any process that gets a handle to an actor unpickles its class.
        if global_worker.mode == WORKER_MODE and global_worker.current_job_id.hex() == job:
            try:
                adopt(choices)
            except Exception as error:
                tell_driver_once(job, error)
        return pickle.loads(pickled)

    return adopt, load
