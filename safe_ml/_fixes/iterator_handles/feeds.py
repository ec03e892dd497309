"""Feeds as a session's internals take them: a mapping from a key for a tensor to an array."""

from __future__ import annotations

from typing import Any, Container, Dict, Mapping

import numpy as np
from tensorflow.python.framework.dtypes import np_resource

Feeds = Dict[Any, Any]

# A whole data set may be fed to an initialiser, and a second copy might not fit in memory.
_LARGEST_COPY = 64 * 2**20
# Hashing a longer string, such as an encoded image, would only waste time.
_LONGEST_HANDLE = 4096


class Key:
    """A feed key that serves both TensorFlow 1, which expects a tensor, and 2, which expects a reference."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor
        self._as_tf_output = tensor._as_tf_output

    def deref(self) -> Any:
        return self._tensor


def tensor_of(key: Any) -> Any:
    return key.deref() if hasattr(key, "deref") else key


def as_resource(handle: bytes) -> Any:
    return np.frombuffer(handle, dtype=np_resource)


def into(ops: Container[Any], feeds: Feeds) -> Feeds:
    return {key: value for key, value in feeds.items() if tensor_of(key).op in ops}


def snapshot(feeds: Feeds) -> Feeds:
    """Keep the values as they are now: the arrays are the user's, who may reuse them."""
    return {key: value.copy() if value.nbytes <= _LARGEST_COPY else value for key, value in feeds.items()}


def were_all_copied(feeds: Feeds) -> bool:
    return all(value.nbytes <= _LARGEST_COPY for value in feeds.values())


def handles_in(feeds: Feeds, known: Container[bytes]) -> list[bytes]:
    return [
        item
        for value in feeds.values()
        if value.dtype.kind == "O"
        for item in value.flat
        if isinstance(item, bytes) and len(item) <= _LONGEST_HANDLE and item in known
    ]


def redirect(feeds: Feeds, new_handles: Mapping[bytes, bytes], twins: Feeds) -> Feeds:
    """The feeds with each outdated handle replaced, and with the twins added at the end."""
    if not (new_handles or twins):
        return feeds
    changed = feeds.copy() if isinstance(feeds, dict) else dict(feeds.items())
    for key, value in feeds.items() if new_handles else ():
        if value.dtype.kind == "O":
            for index, item in enumerate(value.flat):
                if isinstance(item, bytes) and len(item) <= _LONGEST_HANDLE and item in new_handles:
                    changed[key] = value = value.copy()
                    value.flat[index] = new_handles[item]
    changed.update(twins)
    return changed
