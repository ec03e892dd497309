"""Changes to other people's code, recorded so that they can be undone."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any, Callable, Dict, Tuple

from safe_ml._core.interrupts import ignoring

Original = Callable[..., Any]
Args = Tuple[Any, ...]
Kwargs = Dict[str, Any]
# The caller's arguments stay packed, so that no keyword of theirs can collide with a name of ours.
Wrapper = Callable[[Original, Args, Kwargs], Any]

_ABSENT = object()
# Each wrapper that has been undone while another lay on top of it, and what it wraps.
_retired: dict[int, tuple[object, object]] = {}


class Patches:
    """The changes that one hook has made."""

    def __init__(self) -> None:
        self._undo_steps: list[Callable[[], object]] = []

    @property
    def changed_anything(self) -> bool:
        return bool(self._undo_steps)

    def on_undo(self, step: Callable[[], object]) -> None:
        self._undo_steps.append(step)

    def undo(self) -> None:
        while self._undo_steps:
            self._undo_steps.pop()()

    def set(self, owner: Any, name: str, value: object) -> None:
        """Set an attribute. Undoing leaves it alone if someone else has since replaced it."""
        previous = vars(owner).get(name, _ABSENT)
        self.on_undo(lambda: _restore(owner, name, value, previous))
        setattr(owner, name, value)

    def wrap(self, owner: Any, name: str, around: Wrapper) -> None:
        """Replace a function, method or property, in place, by ``around(original, args, kwargs)``.

        A method's instance is ``args[0]``. The replacement keeps the original's name, docstring and
        signature, and pickles.
        """
        from inspect import getattr_static, signature

        found = getattr_static(owner, name)
        previous = vars(owner).get(name, _ABSENT)
        original, as_attribute = _function_in(found)
        active = True

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            # Others may hold a reference to this wrapper, or have wrapped it in turn.
            return around(original, args, kwargs) if active else original(*args, **kwargs)

        # getfullargspec, which TensorFlow relies on, does not follow __wrapped__.
        with ignoring(ValueError):  # Extension functions may have no signature.
            wrapper.__signature__ = signature(original)  # type: ignore[attr-defined]
        # pickle finds a function by where it says that it lives, and the original may live elsewhere.
        if isinstance(owner, ModuleType):
            wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
        elif previous is _ABSENT and isinstance(owner, type):
            wrapper.__module__, wrapper.__qualname__ = owner.__module__, f"{owner.__qualname__}.{name}"
        replacement = as_attribute(wrapper)

        def retire() -> None:
            nonlocal active
            active = False
            if not _restore(owner, name, replacement, previous):
                _retired[id(replacement)] = (replacement, previous)

        self.on_undo(retire)  # First, in case a signal's handler raises between the two.
        setattr(owner, name, replacement)


def argument(args: Args, kwargs: Kwargs, position: int, name: str, default: Any = None) -> Any:
    """Return one argument of a wrapped call, whichever way it was passed."""
    return args[position] if position < len(args) else kwargs.get(name, default)


def _function_in(attribute: Any) -> tuple[Any, Callable[[Any], object]]:
    """Return the function, and what makes another function an attribute of the same kind."""
    if isinstance(attribute, property):
        return attribute.fget, attribute.getter
    if isinstance(attribute, (staticmethod, classmethod)):
        return attribute.__func__, type(attribute)
    return attribute, lambda function: function


def _restore(owner: Any, name: str, ours: object, previous: object) -> bool:
    # Not vars(), which on Python 3.7 turns a dead proxy's ReferenceError into a TypeError.
    if owner.__dict__.get(name, _ABSENT) is not ours:
        return False
    while id(previous) in _retired:
        previous = _retired.pop(id(previous))[1]
    if previous is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, previous)
    return True
