"""Wraps the functions through which TensorFlow registers and looks up a callback."""

from __future__ import annotations

import atexit
from typing import TYPE_CHECKING, Any

from safe_ml._common.iterator_exit import release_iterators
from safe_ml._core.fix import NotNeeded
from safe_ml._fixes.generator_leak import callbacks

if TYPE_CHECKING:
    from safe_ml._core.patches import Patches


def apply(script_ops: Any, patches: Patches) -> None:
    if not callbacks.outlive_their_graph(script_ops):
        raise NotNeeded("this TensorFlow keeps a traced callback on the graph that calls it")
    ownership = callbacks.Ownership(script_ops, patches)
    patches.wrap(script_ops.FuncRegistry, "insert", ownership.note)
    patches.wrap(script_ops, "_internal_py_func", ownership.make_op)
    patches.set(script_ops._py_funcs._funcs, "get", ownership.look_up)
    # Registered this early, it runs after the user's own handlers, which may read an iterator.
    atexit.register(release_iterators)
    patches.on_undo(lambda: atexit.unregister(release_iterators))
