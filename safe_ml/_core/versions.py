"""Version numbers, as tuples that compare."""

from __future__ import annotations

import re


def parse_version(version: str) -> tuple[int, ...]:
    """Return the first three numbers: ``2.16.0rc1`` gives ``(2, 16, 0)``."""
    return tuple(int(part) for part in re.findall(r"\d+", version)[:3])
