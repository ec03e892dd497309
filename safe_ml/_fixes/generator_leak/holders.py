"""Keeps a traced callback alive wherever its op can travel.

TensorFlow's runtime copies functions into graphs, datasets and iterators, and Python cannot see
those copies. Each route is followed exactly where that is possible. Where it is not, callbacks are
kept for longer, at worst for ever, as on stock.
"""

from __future__ import annotations

import sys
import traceback
import weakref
from typing import TYPE_CHECKING, Any, Callable

from safe_ml._common import iterator_exit

if TYPE_CHECKING:
    from safe_ml._core.patches import Patches

_KEPT = "_safe_ml_kept"
_CALLBACKS = "_safe_ml_callbacks"
# The functions that pass a dataset on as a bare tensor, as bytes or to a service.
_EXPORTERS = {"to_variant", "_as_serialized_graph", "_register_dataset", "distributed_save"}

_traced: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_immortal: dict[int, Any] = {}


def keep(owner: Any, *values: Any) -> None:
    """Keep `values` alive for as long as `owner` lives."""
    kept = getattr(owner, _KEPT, None)
    if kept is None:
        kept = {}
        setattr(owner, _KEPT, kept)
    kept.update((id(value), value) for value in values)


def give_to_graph(graph: Any, token: str, callback: Any) -> None:
    _traced[token] = callback
    _share({id(callback): callback}, graph)


def follow(patches: Patches) -> None:
    from tensorflow.python.data.ops import dataset_ops, iterator_ops, multi_device_iterator_ops
    from tensorflow.python.eager import context
    from tensorflow.python.framework import ops
    from tensorflow.python.util import nest

    dataset_class = dataset_ops.DatasetV2
    read_variant = dataset_class._variant_tensor

    def read_and_capture(dataset: Any) -> Any:
        variant = read_variant.fget(dataset)
        if sys._getframe(1).f_code.co_name in _EXPORTERS:
            _keep_all_for_ever()
        elif not context.executing_eagerly() and isinstance(variant, ops.EagerTensor):
            keep(ops.get_default_graph(), dataset)
        return variant

    def rebuild_dataset(construct: Callable[..., None], dataset: Any, *args: Any, **kwargs: Any) -> None:
        construct(dataset, *args, **kwargs)
        # Nothing says where a bare variant came from, so it may call any callback that exists.
        if context.executing_eagerly():
            keep(dataset, *_alive())

    def make_iterator(construct: Callable[..., None], iterator: Any, *args: Any, **kwargs: Any) -> None:
        construct(iterator, *args, **kwargs)
        if _traced and context.executing_eagerly():
            _tie_to_iterator(iterator, args[0] if args else kwargs.get("dataset"))

    def make_element(convert: Callable[..., Any], spec: Any, value: Any) -> Any:
        if context.executing_eagerly():
            container = _under_construction(dataset_class)
            if container is None:
                _keep_all_for_ever()
            else:
                keep(container, *nest.flatten(value))
        return convert(spec, value)

    patches.on_undo(_keep_all_for_ever)
    patches.wrap(ops.Graph, "_add_function", _add_function)
    patches.wrap(ops.Graph, "_as_graph_def", _export_graph)
    patches.set(dataset_class, "_variant_tensor", read_variant.getter(read_and_capture))
    patches.wrap(dataset_ops._VariantDataset, "__init__", rebuild_dataset)
    patches.wrap(dataset_ops.DatasetSpec, "_to_tensor_list", make_element)
    patches.wrap(iterator_ops.OwnedIterator, "__init__", make_iterator)
    patches.wrap(multi_device_iterator_ops.OwnedMultiDeviceIterator, "__init__", make_iterator)


def _alive() -> list[Any]:
    # Unlike values(), this is safe while other threads trace.
    callbacks = [reference() for reference in _traced.valuerefs()]
    return [callback for callback in callbacks if callback is not None]


def _keep_all_for_ever() -> None:
    _immortal.update((id(callback), callback) for callback in _alive())


def _callbacks_of(graph: Any) -> dict[int, Any]:
    return getattr(graph, _CALLBACKS, {})


def _share(callbacks: dict[int, Any], graph: Any) -> None:
    if callbacks:
        held = _callbacks_of(graph)
        held.update(callbacks)
        setattr(graph, _CALLBACKS, held)


def _add_function(add: Callable[[Any, Any], None], graph: Any, function: Any) -> None:
    add(graph, function)
    # Where `graph` is a property, reading it may build one.
    body = function._cached_graph if hasattr(function, "_cached_graph") else getattr(function, "graph", None)
    _share(_callbacks_of(body), graph)


def _export_graph(export: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
    # A saved or frozen copy has the tokens, and this process may load it at any time.
    _immortal.update(_callbacks_of(graph))
    return export(graph, *args, **kwargs)


def _under_construction(dataset_class: type) -> Any:
    """The dataset, such as that of ``from_tensor_slices``, whose constructor is running."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), dataset_class):
            return frame.f_locals["self"]
    return None


def _tie_to_iterator(iterator: Any, dataset: Any) -> None:
    # The handle, because a function that captures an iterator holds nothing else of it.
    handle = getattr(iterator, "_multi_device_iterator_resource", None)
    if handle is None:
        handle = iterator._iterator_resource
    if dataset is not None:
        # Not with keep(): looking for an attribute that a tensor lacks is slow, and this handle is new.
        setattr(handle, _KEPT, {id(dataset): dataset})
    elif not hasattr(handle, _KEPT):
        keep(handle, *_alive())
    iterator_exit.watch_iterator(iterator)
