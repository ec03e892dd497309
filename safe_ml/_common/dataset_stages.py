"""Walks a tf.data pipeline from its last stage to its sources."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator


def stages(dataset: Any) -> Iterator[Any]:
    """Each stage once. Datasets that are made inside a function, as in ``interleave``, are not seen."""
    pending, seen = [dataset], {}
    while pending:
        stage = pending.pop()
        if id(stage) not in seen:
            seen[id(stage)] = stage
            yield stage
            with contextlib.suppress(AttributeError, NotImplementedError):  # Not every dataset lists them.
                # The adapter's own list passes over the stage that it wraps.
                is_adapter = type(stage).__name__ == "DatasetV1Adapter"
                pending.extend([stage._dataset] if is_adapter else stage._inputs())
