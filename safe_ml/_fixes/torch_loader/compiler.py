"""Keeps ``torch.compile``, around a training loop or a collate function, from tracing our code too."""

from __future__ import annotations

import functools
import sys
from typing import Any

from safe_ml._core.patches import Args, Kwargs, Original, Wrapper


def uncompiled(function: Wrapper) -> Wrapper:
    disabled: list[Wrapper] = []

    @functools.wraps(function)
    def call(original: Original, args: Args, kwargs: Kwargs) -> Any:
        # Importing the compiler takes seconds, so wait until the program has.
        if not disabled and hasattr(sys.modules.get("torch._dynamo"), "disable"):
            disabled.append(sys.modules["torch._dynamo"].disable(function))
        return (disabled[0] if disabled else function)(original, args, kwargs)

    return call
