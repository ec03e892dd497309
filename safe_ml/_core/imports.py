"""Callbacks around other modules' imports."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from typing import Any, Callable, Iterable

    from safe_ml._core.fix import Fix

    Bracket = tuple[Callable[[ModuleType], None], Callable[[bool], None]]


class MissingName(Exception):
    """A framework lacks a private name that a fix relies on."""


def resolve(target: str, package: str | None = None) -> Any:
    """Import and return what ``"module:attribute.attribute"`` names. The module may be relative."""
    module, _, path = target.partition(":")
    return _attribute(import_module(module, package), path)


def on_first_call(fix: Fix, target: str) -> Callable[..., Any]:
    """Load a fix's wrapper `target` on its first call. If it does not load, stock's function serves."""
    loaded = None

    def call(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal loaded
        if loaded is None:
            with fix.report.bookkeeping():
                loaded = resolve(target, fix.package)
        return loaded(original, *args, **kwargs) if loaded else original(*args, **kwargs)

    return call


def check_names(module: ModuleType, names: Iterable[str]) -> None:
    """Raise MissingName unless each name exists: in `module`, or in the one named before a colon."""
    for name in names:
        try:
            resolve(name) if ":" in name else _attribute(module, name)
        except (AttributeError, ImportError) as error:
            where = name.replace(":", ".") if ":" in name else f"{module.__name__}.{name}"
            raise MissingName(f"this version has no {where}, so the fix stays out") from error


def _attribute(owner: Any, path: str) -> Any:
    for name in path.split("."):
        owner = getattr(owner, name)
    return owner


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
    if name_was_known or "." in name:
        wrapt.register_post_import_hook(on_hook, name)
    else:
        # On wrapt 1.12 a hook on a package would hide its location from importlib.util.find_spec.
        pending = [finish]
        around_import(name, lambda _: None, lambda worked: pending.pop()() if worked and pending else None)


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


def around_import(name: str, begin: Callable[[ModuleType], None], end: Callable[[bool], None]) -> None:
    """Call `begin` before each execution of the module `name`, and `end` after it, with whether it worked.

    wrapt has no hook that runs before a module does.
    """
    _FINDER.brackets.setdefault(name, []).append((begin, end))
    _FINDER.install()


def instead_of_missing(name: str, fill: Callable[[ModuleType], bool]) -> None:
    """If `name` is missing and its import would end the program, let `fill` make it or return False."""
    _FINDER.brackets.setdefault(name, [])
    _FINDER.stand_ins[name] = _StandInLoader(fill)
    _FINDER.install()


class _Finder:
    def __init__(self) -> None:
        self.brackets: dict[str, list[Bracket]] = {}
        self.stand_ins: dict[str, _StandInLoader] = {}
        # Python holds its global import lock around find_spec, so this needs no lock.
        self._searching: set[str] = set()

    def install(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self.brackets or name in self._searching or name in sys.modules:
            return None
        from importlib.util import find_spec

        self._searching.add(name)
        try:
            spec = find_spec(name)
        finally:
            self._searching.discard(name)
        if spec is None and name in self.stand_ins:
            from safe_ml._core.fatal_import import would_end_program

            if would_end_program(name, sys._getframe(1)):
                return ModuleSpec(name, self.stand_ins[name])  # type: ignore[arg-type]
        if spec is not None and spec.loader is not None and self.brackets[name]:
            spec.loader = _BracketLoader(spec.loader, self.brackets[name])  # type: ignore[assignment]
        return spec


_FINDER = _Finder()


class _StandInLoader:
    def __init__(self, fill: Callable[[ModuleType], bool]) -> None:
        self._fill = fill

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if not self._fill(module):
            raise ModuleNotFoundError(f"No module named {module.__name__!r}", name=module.__name__)


class _BracketLoader:
    """Has the methods of the loader that it wraps, and no others, since Python chooses by those."""

    def __init__(self, loader: Any, brackets: list[Bracket]) -> None:
        self._loader = loader
        self._brackets = brackets

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(object.__getattribute__(self, "_loader"), name)
        # When another library has hooked the module, wrapt 1.12 and 1.13 load it with load_module.
        return {"exec_module": self._execute, "load_module": self._load}.get(name, attribute)

    def _execute(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._bracket(module, self._loader.exec_module, module)

    def _load(self, name: str) -> Any:
        return self._bracket(ModuleType(name), self._loader.load_module, name)

    def _bracket(self, module: ModuleType, load: Callable[[Any], Any], argument: object) -> Any:
        brackets, worked = self._brackets.copy(), False
        for begin, _ in reversed(brackets):
            begin(module)
        try:
            loaded = load(argument)
            worked = True
        finally:
            for _, end in brackets:
                end(worked)
        return loaded
