"""Chooses which bytes of a storage to send.

A sample is often a small view of a tensor that holds the whole dataset. Stock moves that tensor
to shared memory once. Copying all of it for each batch would be far worse, so we copy what is viewed.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from safe_ml._fixes.torch_loader.repeats import Repeats

if TYPE_CHECKING:
    from safe_ml._fixes.torch_loader.pickling import Source

# That of PyTorch's allocator. Some kernels round differently at another.
ALIGNMENT = 64
# Unviewed bytes that are sent to keep stock's storage offsets: with any batch, and with a storage's first.
_ALWAYS_SPARE = 16 << 10
_ONCE_SPARE = 4 << 20
# Copying a storage that returns is wasteful if it takes this many bytes, and either half of the
# storage or many times what is viewed, as with a column of a matrix.
_SMALLEST_WASTEFUL = 256 << 10
_MOST_COPIED_PER_VIEWED = 8
# So much, mostly unviewed, is taken for a dataset's own tensor at first sight, which saves a second copy.
_SURELY_REPEATED = 64 << 20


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
        self._repeats = Repeats()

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
        mostly_viewed = size <= 2 * viewed
        repeated = self._repeats.note(storage)
        if source.opaque or mostly_viewed or (not repeated and size - viewed <= _ONCE_SPARE):
            chosen, shifts = whole(size), [0] * len(extents)
        else:
            chosen, shifts = _close_gaps(extents, size)
        wasteful = chosen.size >= max(_SMALLEST_WASTEFUL, min(size // 2, _MOST_COPIED_PER_VIEWED * viewed))
        returns = repeated or (chosen.size > _SURELY_REPEATED and not mostly_viewed)
        if wasteful and returns and self._repeats.should_share(storage, chosen.size):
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
