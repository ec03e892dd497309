"""The public functions that turn fixes on and off."""

from __future__ import annotations

from typing import Iterable

from safe_ml._core import settings
from safe_ml._core.registry import REGISTRY, FixStatus
from safe_ml._fixes import FIXES

_NAMES = [fix.name for fix in FIXES]
REGISTRY.add(*FIXES)
# What patch(exclude=) named, which a later autopatch or swapped import must leave off.
_excluded: set[str] = set()


def patch(
    only: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    *,
    strict: bool = False,
) -> dict[str, FixStatus]:
    """Turn fixes on, and return `status()`. Each applies once its framework is imported.

    Args:
        only: Turn on just these fixes, even if ``SAFE_ML_DISABLE`` names them.
        exclude: Leave these fixes off, and undo them if they are on.
        strict: Raise RuntimeError, instead of warning, if a fix cannot apply to a framework
            that is already imported.
    """
    excluded = settings.fix_names(exclude or (), "exclude", _NAMES)
    names = _allowed(_NAMES) if only is None else settings.fix_names(only, "only", _NAMES)
    _start_report()
    _excluded.difference_update(names)
    _excluded.update(excluded)
    for name in excluded:
        REGISTRY.disable(name, "excluded by patch()")
    REGISTRY.enable([name for name in names if name not in excluded], strict=strict)
    return status()


def unpatch() -> None:
    """Undo every fix, and cancel those still waiting. Objects already repaired stay so."""
    _excluded.clear()
    for name in reversed(_NAMES):
        REGISTRY.disable(name, "undone by unpatch()")


def status() -> dict[str, FixStatus]:
    """Return, by fix name, its ``state`` and a ``detail`` that explains it.

    The states are "waiting", "applied", "not needed", "disabled" and "failed".
    """
    return {name: REGISTRY.status(name) for name in _NAMES}


def patch_implicitly(framework: str | None = None) -> None:
    """Turn on one framework's fixes, or all, except those that the user has turned off."""
    names = [fix.name for fix in FIXES if framework is None or framework in fix.frameworks]
    _start_report()
    REGISTRY.enable([name for name in _allowed(names) if name not in _excluded], strict=False)


def _start_report() -> None:
    if settings.wants_report():
        from safe_ml import _run_report

        _run_report.start()


def _allowed(names: list[str]) -> list[str]:
    disabled = settings.disabled_fixes(_NAMES)
    for name in disabled:
        if not REGISTRY.is_enabled(name):
            REGISTRY.disable(name, "named in SAFE_ML_DISABLE")
    return [name for name in names if name not in disabled]
