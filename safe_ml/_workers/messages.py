"""What a parent and a worker say to each other. They travel as plain tuples, which pickle faster."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from safe_ml._workers.errors import Relayed


class Request(NamedTuple):
    payload: bytes
    slot: int
    """The number of the block in which a large result is to be written."""
    unwanted_slots: list[int]
    """Those whose blocks the worker is to unmap."""


class Reply(NamedTuple):
    structure: bytes = b""
    inline: bytearray | None = None
    """The contents of the result's arrays, or None if they are in the slot's block."""
    has_new_block: bool = False
    """Whether the descriptor of a new block for the slot comes with this message."""
    error: Relayed | None = None
