"""Chooses which bytes of a storage to send.

A sample is often a small view of a tensor that holds the whole dataset. Stock moves that tensor
to shared memory once. Copying all of it for each batch would be far worse, so we copy what is viewed.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from torch.multiprocessing.reductions import SharedCache

from safe_ml._fixes.torch_loader.storages import WeakStorage

if TYPE_CHECKING:
    from safe_ml._fixes.torch_loader.pickling import Source

# That of PyTorch's allocator. Some kernels round differently at another.
ALIGNMENT = 64
# Unviewed bytes that are sent to keep stock's storage offsets: with any batch, and with a storage's first.
_ALWAYS_SPARE = 16 << 10
_ONCE_SPARE = 4 << 20
# A storage that returns in batch after batch is shared as on stock if each would copy more than
# this, or over 8 times what it views, as with a column of a matrix.
_LARGEST_REPEATED = 64 << 20
_MOST_COPIED_PER_VIEWED = 8
_REPEATED_SPARE = 256 << 10


class Extents(NamedTuple):
    size: int
    """Of the storage that the parent gets."""
    pieces: list[tuple[int, int, int]]
    """Where each piece starts in the worker's storage and in the parent's, and its length."""


def whole(size: int) -> Extents:
    return Extents(size, [(0, 0, size)])


class ExtentChooser:
    """Serves one worker, and remembers the storages that it has seen there."""

    def __init__(self) -> None:
        self._seen = SharedCache()

    def choose(self, source: Source) -> Extents | None:
        """Return what to copy, having moved the views to match, or None to share it as stock does."""
        storage, size = source.storage, source.size
        if size and (storage.is_shared() or not storage.data_ptr()):
            return None
        if size <= _ALWAYS_SPARE:
            return whole(size)
        extents = [view.extent() for view in source.views]
        viewed = sum(
            min(view.numel * view.element_size, end - start)
            for view, (start, end) in zip(source.views, extents)
        )
        if size <= min(2 * viewed, _LARGEST_REPEATED):
            return whole(size)

        repeated = self._seen.get(storage._cdata) is not None
        if not repeated:
            self._seen[storage._cdata] = WeakStorage(storage)
        if source.opaque or size <= 2 * viewed or (not repeated and size - viewed <= _ONCE_SPARE):
            chosen, shifts = whole(size), [0] * len(extents)
        else:
            chosen, shifts = _close_gaps(extents, size)
        if repeated and chosen.size > min(
            _LARGEST_REPEATED, _MOST_COPIED_PER_VIEWED * viewed + _REPEATED_SPARE
        ):
            return None
        for view, shift in zip(source.views, shifts):
            view.offset -= shift // view.element_size
        return chosen


def _close_gaps(extents: list[tuple[int, int]], size: int) -> tuple[Extents, list[int]]:
    """Move the extents together, keeping their overlaps and alignment. Also return how far each moved."""
    pieces = []
    shifts = [0] * len(extents)
    shift = covered = 0
    for index in sorted(range(len(extents)), key=extents.__getitem__):
        start, end = extents[index]
        shift += max(0, start - covered) // ALIGNMENT * ALIGNMENT
        shifts[index] = shift
        start, covered = max(start, covered), max(end, covered)
        if start < min(end, size):
            pieces.append((start, start - shift, min(end, size) - start))
    return Extents(covered - shift, pieces), shifts
