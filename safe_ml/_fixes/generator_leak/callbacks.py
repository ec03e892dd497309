"""Who owns the Python callbacks of ``py_function``, ``numpy_function`` and ``from_generator``.

An op names its callback by a token, which TensorFlow looks up in a weak registry. Stock keeps the
callback alive on the process-wide graph. Here it belongs to the function graph that holds the op,
and `holders` extends that to whatever else can come to run the op.
"""

from __future__ import annotations

import gc
import inspect
import threading
from typing import TYPE_CHECKING, Any, Callable

from safe_ml._common import iterator_exit
from safe_ml._core.patches import Patches
from safe_ml._fixes.generator_leak import FIX, holders

if TYPE_CHECKING:
    Registered = list[tuple[str, Any]]

_STOCK_LIST = "_py_funcs_used_in_graph"


def outlive_their_graph(script_ops: Any) -> bool:
    names = inspect.unwrap(script_ops._internal_py_func).__code__.co_names
    return _STOCK_LIST in names and "FuncGraph" in names


class Ownership:
    """Moves each new callback from where stock puts it to its rightful owner."""

    def __init__(self, script_ops: Any, patches: Patches) -> None:
        self._script_ops = script_ops
        self._patches = patches
        self._local = threading.local()
        self._lock = threading.Lock()
        self._following: bool | None = None
        self._stock_look_up = script_ops._py_funcs._funcs.get
        self._finalizers: set[str] = set()

    def look_up(self, token: str, default: Any = None) -> Any:
        """The collector clears the registry's weak references, and only then destroys iterators."""
        callback = self._stock_look_up(token)
        if callback is not None:
            return callback
        if token in self._finalizers:
            # An iterator's destructor wants to release a generator that is going anyway.
            return lambda iterator_id: iterator_id
        if _collector_is_running():
            # The doomed iterator is still prefetching. Returning too few values fails the op, as
            # the usual exception would, but is reported only to a reader, and there is none.
            return lambda *_: []
        return default

    def note(self, insert: Callable[[Any, Any], str], registry: Any, func: Any) -> str:
        token = insert(registry, func)
        registered = getattr(self._local, "registered", None)
        if registered is not None:
            registered.append((token, func))
        return token

    def make_op(self, make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        script_ops = self._script_ops
        graph = script_ops.ops.get_default_graph()
        eager = script_ops.context.executing_eagerly()
        if not self._can_own(graph, eager):
            return make(*args, **kwargs)
        registered: Registered = []
        # An eager callback runs inside `make`, and may itself come here.
        enclosing = getattr(self._local, "registered", None)
        self._local.registered = registered
        try:
            return make(*args, **kwargs)
        finally:
            self._local.registered = enclosing
            # Only the first is this op's: any other was registered by the callback as it ran.
            for token, callback in registered[:1]:
                if eager:
                    self._keep_for_gradient(token, callback)
                else:
                    holders.give_to_graph(graph, token, callback)
                    self._watch_finalizer(token, callback)
                _take_from_stock(graph, callback)

    def _can_own(self, graph: Any, eager: bool) -> bool:
        script_ops = self._script_ops
        if eager:
            # An asynchronous op has not run by the time that its call returns.
            return not script_ops.context.is_async()
        # A session can run any op of a TensorFlow 1 graph for as long as that graph lives.
        return (
            isinstance(graph, script_ops.func_graph.FuncGraph)
            and script_ops.ops.executing_eagerly_outside_functions()
            and self._follow_holders()
        )

    def _follow_holders(self) -> bool:
        """Patch tf.data at the first need: it is still loading when this fix is applied."""
        with self._lock:
            if self._following is None:
                patches = Patches()
                self._patches.on_undo(patches.undo)
                try:
                    holders.follow(patches)
                    self._following = True
                except (AttributeError, ImportError) as error:
                    patches.undo()
                    self._following = False
                    FIX.report.failed(error)
            return self._following

    def _keep_for_gradient(self, token: str, callback: Any) -> None:
        """Tracing the gradient of a call that a tape recorded looks its callback up again."""
        recorded = self._script_ops.tape_cache.get(token.encode())
        if recorded and hasattr(callback, "set_support_graph_mode_gradient"):
            holders.keep(recorded[0], callback)

    def _watch_finalizer(self, token: str, callback: Any) -> None:
        function = inspect.unwrap(callback)
        if getattr(function, "__name__", None) != "finalize_py_func":
            return
        iterator_exit.watch_generator(inspect.getclosurevars(function).nonlocals.get("generator_state"))
        self._finalizers.add(token)


def _collector_is_running() -> bool:
    """A collection that is asked for during another does nothing, and is not counted."""
    before = gc.get_stats()[0]["collections"]
    gc.collect(0)
    return bool(gc.get_stats()[0]["collections"] == before)


def _take_from_stock(graph: Any, callback: Any) -> None:
    while graph is not None:
        kept = getattr(graph, _STOCK_LIST, [])
        # It is at or near the end, of a list that may be long.
        if any(each is callback for each in reversed(kept)):
            kept.remove(callback)
            return
        graph = getattr(graph, "outer_graph", None)
