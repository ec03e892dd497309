"""TensorFlow's intra-op and inter-op pools.

They are sized through their variables, which every runtime in the process reads, and which
``tf.config.threading`` and a session's config both override.
"""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any, Callable

from safe_ml._fixes.thread_budget import FIX, nested_calls, variables
from safe_ml._fixes.thread_budget.native_pools import IMPORT_FIRST
from safe_ml._fixes.thread_budget.reservations import RESERVATIONS, no_room, warn_if_too_large
from safe_ml._fixes.thread_budget.sizes import pool_sizes
from safe_ml._limits.files import number

if TYPE_CHECKING:
    from safe_ml._core.patches import Patches

_INTRA, _INTER = "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"
# What the runtime starts besides the two pools, in order to run a first function.
_HELPER_THREADS = 3


def size_pools(_: object, patches: Patches) -> None:
    limits = variables.limits_in_force()
    sizes = pool_sizes(limits)
    from safe_ml._fixes.thread_budget import api

    if api.IS_SUPPORTED:
        from safe_ml._fixes.thread_budget import iterators

        iterators.install(patches)
    inter_op = sizes.inter_op if api.HAS_PRIVATE_POOLS else sizes.inter_op_with_data
    shrunk = [
        pool
        for pool, variable, size in (("intra-op", _INTRA, sizes.intra_op), ("inter-op", _INTER, inter_op))
        if variables.shrink(variable, size, limits.visible_cpus, patches)
    ]
    context = sys.modules["tensorflow.python.eager.context"]
    if shrunk and (getattr(context.context_safe(), "_context_handle", None) or _sessions_made()):
        FIX.report.warn(
            f"too late to shrink TensorFlow's {' and '.join(shrunk)} threads, because its runtime has "
            f"started. {IMPORT_FIRST}"
        )

    def new_eager_runtime(create: Callable[..., Any], *args: Any) -> Any:
        config = context.context()
        _check_room(config.intra_op_parallelism_threads, config.inter_op_parallelism_threads)
        is_users = config.inter_op_parallelism_threads or variables.set_by_user(_INTER)
        if is_users or "inter-op" not in shrunk or not nested_calls.IS_POSSIBLE:
            return create(*args)
        guard = nested_calls.NestedCalls(inter_op)
        patches.wrap(sys.modules["tensorflow.python.eager.def_function"].Function, "__call__", guard.call)
        with guard.noting_new_threads():
            return create(*args)

    # Context.ensure_initialized would be the natural place, but every eager op calls it.
    if hasattr(context, "pywrap_tfe"):
        patches.wrap(context.pywrap_tfe, "TFE_NewContext", new_eager_runtime)


def check_sessions(session: Any, patches: Patches) -> None:
    def new_session(
        construct: Any, self: Any, target: Any = "", graph: Any = None, config: Any = None
    ) -> None:
        if not target and not _sessions_made():
            _check_room(
                *(getattr(config, f"{pool}_op_parallelism_threads", 0) for pool in ("intra", "inter"))
            )
        construct(self, target, graph, config)

    if variables.limits_in_force().tasks:
        patches.wrap(session.BaseSession, "__init__", new_session)


def _sessions_made() -> bool:
    counter = getattr(
        sys.modules.get("tensorflow.python.client.session"), "_python_session_create_counter", None
    )
    return bool(counter and counter.get_cell().value())


def _check_room(intra_op: int | None, inter_op: int | None) -> None:
    """Raise before the pools are started if ours cannot fit, and warn if the user's cannot."""
    limits = RESERVATIONS.limits(fresh=True)
    if not limits.tasks:
        return
    needed, explicit = _HELPER_THREADS, []
    for pool, variable, configured in (("intra", _INTRA, intra_op), ("inter", _INTER, inter_op)):
        size = configured or number(os.environ.get(variable, "")) or limits.visible_cpus
        needed += max(0, size)
        if configured or variables.set_by_user(variable):
            explicit.append(f"{f'{pool}_op_parallelism_threads' if configured else variable}={size}")
    free = limits.tasks.headroom()
    if explicit:
        warn_if_too_large(f"TensorFlow with {' and '.join(explicit)}", needed, free, limits.tasks)
    elif needed > free:
        raise no_room("TensorFlow", needed, free, limits.tasks)
