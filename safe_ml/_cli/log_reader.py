"""Reads a log of any size and line ending as plain text, in constant memory."""

from __future__ import annotations

import io
import re
from typing import Any, Iterator

_CHUNK = 1 << 18
# A line without an end is cut here, and the pieces overlap by more than any message's length.
_LONGEST_LINE = 1 << 16
_OVERLAP = 1 << 10
# Colour and cursor codes, also as JSON logs and syslog spell the escape character.
_TERMINAL_CODE = re.compile(r"(?:\x1b|\\u001[bB]|#033)(?:\[[0-?]*[ -/]*[@-~]|\([0-B])")


def blocks(stream: Any) -> Iterator[str]:
    """Yield the text of a binary stream in blocks of whole lines that end in ``\\n``."""
    text = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="replace")
    unfinished = ""
    for chunk in iter(lambda: text.read(_CHUNK), ""):
        # Without its NULs, ASCII text saved as UTF-16 reads like any other.
        lines, end, unfinished = (unfinished + chunk.replace("\0", "")).rpartition("\n")
        block = lines + end
        if len(unfinished) > _LONGEST_LINE:
            block, unfinished = block + unfinished, unfinished[-_OVERLAP:]
        yield _TERMINAL_CODE.sub("", block)
    yield _TERMINAL_CODE.sub("", unfinished)
