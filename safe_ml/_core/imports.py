"""Callbacks around other modules' imports."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any, Callable


def is_being_imported(name: str) -> bool:
    """Whether the module `name`, which must be in ``sys.modules``, is still executing."""
    return bool(getattr(sys.modules[name].__spec__, "_initializing", False))


def after_import(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Call back once the module `name` has been executed to its end, at once if it has."""
    import wrapt

    def on_hook(module: ModuleType) -> None:
        spec = getattr(module, "__spec__", None)
        if name_was_known and getattr(spec, "_initializing", False):
            _when_initialized(spec, finish)
        else:
            _unwrap_loader(module)
            finish()

    def finish() -> None:
        # Read it again: a module may replace itself, and is gone if its import failed.
        module = sys.modules.get(name)
        if module is not None:
            callback(module)

    name_was_known = name in sys.modules
    wrapt.register_post_import_hook(on_hook, name)


def _when_initialized(spec: Any, callback: Callable[[], None]) -> None:
    """Wait for an import in progress, whose loader it is too late to wrap."""
    plain: Any = type(spec)

    def on_set(self: Any, attribute: str, value: object) -> None:
        plain.__setattr__(self, attribute, value)
        if attribute == "_initializing" and not value:
            object.__setattr__(self, "__class__", plain)
            callback()

    spec.__class__ = type(plain.__name__, (plain,), {"__setattr__": on_set})


def _unwrap_loader(module: ModuleType) -> None:
    """wrapt 1.14 leaves its own loader on the module, which breaks ``pkgutil.get_data``."""
    for holder, attribute in ((module, "__loader__"), (getattr(module, "__spec__", None), "loader")):
        loader: Any = getattr(holder, attribute, None)
        if type(loader).__name__ == "_ImportHookChainedLoader" and "loader" in vars(loader):
            setattr(holder, attribute, loader.loader)


def around_import(name: str, begin: Callable[[ModuleType], None], end: Callable[[], None]) -> None:
    """Call `begin` before each execution of the module `name`, and `end` after it, even if it fails.

    wrapt has no hook that runs before a module does.
    """
    sys.meta_path.insert(0, _BracketFinder(name, begin, end))


class _BracketFinder:
    def __init__(self, name: str, begin: Callable[[ModuleType], None], end: Callable[[], None]) -> None:
        self._name = name
        self.begin = begin
        self.end = end
        # Python holds its global import lock around find_spec, so a flag is enough.
        self._searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._searching or name in sys.modules:
            return None
        from importlib.util import find_spec

        self._searching = True
        try:
            spec = find_spec(name)
        finally:
            self._searching = False
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _BracketLoader(spec.loader, self)  # type: ignore[assignment]
        return spec


class _BracketLoader:
    def __init__(self, loader: Any, finder: _BracketFinder) -> None:
        self._loader = loader
        self._finder = finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._finder.begin(module)
        try:
            self._loader.exec_module(module)
        finally:
            self._finder.end()
