"""Reading kernel files, where an unreadable or odd one means "no limit"."""

from __future__ import annotations

import os
from typing import NamedTuple


class Reading(NamedTuple):
    value: int
    source: str


def read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except (OSError, ValueError):
        return ""


def number(text: str) -> int | None:
    """Return the whole number that `text` is, or None for anything else, such as "max" or "-1"."""
    text = text.strip()
    return int(text) if text.isascii() and text.isdigit() and len(text) <= 20 else None
