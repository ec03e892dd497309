"""Pickles a batch as stock does, except that its CPU storages are left out and listed."""

from __future__ import annotations

import io
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any, Sequence

import torch
from torch.multiprocessing import reductions

from safe_ml._fixes.torch_loader.storages import Storage, storage_of


class View:
    """A plain tensor, apart from its storage. The offset is in elements."""

    __slots__ = ("dtype", "element_size", "numel", "offset", "shape", "source", "stride")

    def __init__(self, tensor: Any, source: int) -> None:
        self.source = source
        self.dtype = tensor.dtype
        self.offset: int = tensor.storage_offset()
        self.shape = tuple(tensor.shape)
        self.stride: tuple[int, ...] = tensor.stride()
        self.element_size: int = tensor.element_size()
        self.numel: int = tensor.numel()

    def extent(self) -> tuple[int, int]:
        """Where its first byte lies in the storage, and where its last one ends."""
        start = self.offset * self.element_size
        if not self.numel:
            return start, start
        last = sum((length - 1) * step for length, step in zip(self.shape, self.stride))
        return start, start + (last + 1) * self.element_size


class Source:
    """A storage that a batch uses."""

    def __init__(self, storage: Any, index: int) -> None:
        self.storage = storage
        self.index = index
        self.size: int = storage.nbytes()
        self.views: list[View] = []
        # Used by something other than a plain tensor, whose offset is therefore in the pickle.
        self.opaque = False


class PickledBatch:
    def __init__(self, batch: object) -> None:
        self.sources: dict[int, Source] = {}
        self.views: list[View] = []
        buffer = io.BytesIO()
        # The queue's own protocol. Under protocol 5, a read-only NumPy array would stay read-only.
        pickler = ForkingPickler(buffer)
        reducers: Any = pickler.dispatch_table  # This pickler's own copy.
        reducers[Storage] = self._reduce_storage
        if reducers.get(torch.Tensor) is reductions.reduce_tensor:
            reducers[torch.Tensor] = self._reduce_tensor
        pickler.dump(batch)
        self.structure = buffer.getvalue()

    def _source(self, storage: Any) -> Source:
        source = self.sources.get(storage._cdata)
        if source is None:
            source = self.sources[storage._cdata] = Source(storage, len(self.sources))
        return source

    def _reduce_storage(self, storage: Any) -> Any:
        if storage.device.type != "cpu":
            return reductions.reduce_storage(storage)
        source = self._source(storage)
        source.opaque = True
        return _left_out_storage, (source.index,)

    def _reduce_tensor(self, tensor: Any) -> Any:
        unusual = tensor.requires_grad or tensor.is_quantized or tensor.is_nested
        if unusual or tensor.layout is not torch.strided or tensor.device.type != "cpu":
            return reductions.reduce_tensor(tensor)
        source = self._source(storage_of(tensor))
        view = View(tensor, source.index)
        source.views.append(view)
        self.views.append(view)
        return _left_out_tensor, (len(self.views) - 1,)

    def layouts(self) -> list[tuple[Any, ...]]:
        return [(view.source, view.dtype, view.offset, view.shape, view.stride) for view in self.views]


def _left_out_storage(index: int) -> None:
    raise pickle.UnpicklingError("a batch can only be read by unpickle()")


def _left_out_tensor(index: int) -> None:
    raise pickle.UnpicklingError("a batch can only be read by unpickle()")


def unpickle(structure: bytes, storages: Sequence[Any], layouts: Sequence[tuple[Any, ...]]) -> Any:
    tensors = [
        torch.empty(0, dtype=dtype, device="cpu").set_(storages[source], offset, shape, stride)
        for source, dtype, offset, shape, stride in layouts
    ]
    unpickler = _Unpickler(io.BytesIO(structure))
    unpickler.left_out = {_left_out_storage.__name__: storages, _left_out_tensor.__name__: tensors}
    return unpickler.load()


class _Unpickler(pickle.Unpickler):
    left_out: dict[str, Sequence[Any]]

    def find_class(self, module: str, name: str) -> Any:
        return self.left_out[name].__getitem__ if module == __name__ else super().find_class(module, name)
