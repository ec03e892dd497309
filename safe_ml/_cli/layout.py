"""Text for a terminal."""

from __future__ import annotations

import os
import shutil
import sys
import textwrap

HOW_TO_APPLY = (
    "Start the job with 'safe-ml run train.py', or put 'import safe_ml.autopatch' on its first line."
)


def show(text: str) -> None:
    try:
        # Excerpts and file names are the user's own bytes, which the terminal's encoding may lack.
        print(text.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding), flush=True)
    except BrokenPipeError:
        # The reader has had enough. Python would flush again at exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def row(label: str, text: str, label_width: int = 16) -> str:
    """Return a labelled paragraph, wrapped to the terminal with a hanging indent."""
    return paragraph(text, f"  {label} ".ljust(label_width + 2))


def paragraph(text: str, lead: str = "") -> str:
    return textwrap.fill(
        text,
        width=max(50, min(100, shutil.get_terminal_size().columns)),
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_on_hyphens=False,
        break_long_words=False,
    )
