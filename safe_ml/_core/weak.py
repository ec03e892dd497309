"""A weak collection that runs no code when a member dies.

The standard library's weak sets and dictionaries run a Python callback then. A pending signal's handler would
run inside it, and Python drops what such a callback raises.
"""

from __future__ import annotations

import weakref
from typing import Generic, Iterator, TypeVar

_Member = TypeVar("_Member")
# Dead references are cleared out each time that the collection doubles, but not below this size.
_FEWEST_TO_PRUNE = 32


def drop_dead(references: dict[int, weakref.ref[_Member]]) -> None:
    """Other threads may change the dictionary meanwhile."""
    for key, reference in references.copy().items():
        if reference() is None:
            references.pop(key, None)


class WeakMembers(Generic[_Member]):
    """Holds objects weakly, by identity. Any thread may add or iterate, and it takes no lock."""

    def __init__(self) -> None:
        # Keyed by the reference's own id, which unlike the member's is not reused while the entry lasts.
        self._references: dict[int, weakref.ref[_Member]] = {}
        self._prune_at = _FEWEST_TO_PRUNE

    def add(self, member: _Member) -> None:
        if len(self._references) >= self._prune_at:
            drop_dead(self._references)
            self._prune_at = max(_FEWEST_TO_PRUNE, 2 * len(self._references))
        reference = weakref.ref(member)  # Python gives the same one again for the same member.
        self._references[id(reference)] = reference

    def clear(self) -> None:
        self._references.clear()

    def __iter__(self) -> Iterator[_Member]:
        members = [reference() for reference in self._references.copy().values()]
        return iter([member for member in members if member is not None])
