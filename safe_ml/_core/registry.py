"""Applies and undoes fixes as their trigger modules arrive, and knows the state of each."""

from __future__ import annotations

import sys
import threading
from typing import TYPE_CHECKING, NamedTuple

from safe_ml._core import imports, report
from safe_ml._core.fix import After, During, Instead, NotNeeded
from safe_ml._core.patches import Patches

if TYPE_CHECKING:
    from types import ModuleType
    from typing import Sequence

    from safe_ml._core.fix import Fix, Hook

WAITING = "waiting"
APPLIED = "applied"
NOT_NEEDED = "not needed"
DISABLED = "disabled"
FAILED = "failed"
_NEVER_ON = "not turned on"


class FixStatus(NamedTuple):
    """Where one fix stands. `detail` gives the reason, the error, or what it waits for."""

    state: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.state} ({self.detail})" if self.detail else self.state


class _HookState:
    """One hook of one fix, and what has come of it."""

    def __init__(self, fix: Fix, hook: Hook) -> None:
        self.fix = fix
        self.hook = hook
        self.enabled = False
        self.outcome: FixStatus | None = None
        self.error: Exception | None = None
        self._patches = Patches()
        # Import hooks cannot be removed, so one serves every later enable().
        self._listening = False
        self._enabling = False
        # Never waited for: its holder may be inside an import that the waiter has locked.
        self._applying = threading.Lock()

    def enable(self) -> None:
        """Apply the hook or wait for its module. An immediate failure is left to the caller to report."""
        self.enabled = self._enabling = True
        try:
            name = self.hook.module
            if isinstance(self.hook, (After, Instead)) or name not in sys.modules:
                self._listen()
            elif isinstance(self.hook, During):
                self.outcome = FixStatus(NOT_NEEDED, f"{name} is already imported")
            else:
                self._apply(sys.modules[name])
        finally:
            self._enabling = False

    def disable(self) -> None:
        self.enabled = False
        self._patches.undo()
        self.outcome = self.error = None

    def _listen(self) -> None:
        if self._listening:
            return
        self._listening = True
        if isinstance(self.hook, After):
            imports.after_import(self.hook.module, self._on_imported)
        elif isinstance(self.hook, Instead):
            imports.instead_of_missing(self.hook.module, self._on_missing)
        else:
            imports.around_import(self.hook.module, self._apply, self._on_import_ended)

    def _on_import_ended(self, worked: bool) -> None:
        if isinstance(self.hook, During):
            self._patches.undo()

    def _on_missing(self, module: ModuleType) -> bool:
        self._apply(module)
        return self._patches.changed_anything

    def _on_imported(self, module: ModuleType) -> None:
        self._listening = False
        if self.outcome is None:
            self._apply(module)

    def _apply(self, module: ModuleType) -> None:
        if not self.enabled or not self._applying.acquire(blocking=False):
            return
        try:
            imports.check_names(module, self.hook.needs)
            imports.resolve(self.hook.target, self.fix.package)(module, self._patches)
            if not self._patches.changed_anything:
                raise NotNeeded(f"nothing in {self.hook.module} had to be changed")
        except NotNeeded as reason:
            self._patches.undo()
            self.outcome = FixStatus(NOT_NEEDED, str(reason))
        except Exception as error:
            # Raising would break the user's import, and make wrapt drop the module's other hooks.
            self._patches.undo()
            self.error = error
            self.outcome = FixStatus(FAILED, f"{type(error).__name__}: {error}")
            if not self._enabling:
                report.warn(self.failure())
        else:
            self.outcome = FixStatus(APPLIED)
        finally:
            self._applying.release()

    def failure(self) -> str:
        return f"the fix {self.fix.name} could not be applied: {type(self.error).__name__}: {self.error}"


class Registry:
    def __init__(self) -> None:
        self._fixes: dict[str, Fix] = {}
        self._hooks: dict[str, list[_HookState]] = {}
        self._why_disabled: dict[str, str] = {}

    def add(self, *fixes: Fix) -> None:
        for fix in fixes:
            self._fixes[fix.name] = fix
            self._hooks[fix.name] = [_HookState(fix, hook) for hook in fix.hooks]
            self._why_disabled[fix.name] = _NEVER_ON

    def enabled(self) -> list[str]:
        return [name for name in self._fixes if self.is_enabled(name)]

    def is_enabled(self, name: str) -> bool:
        return name not in self._why_disabled

    def turned_off(self) -> list[str]:
        """The fixes that the user has excluded or undone, as against those that were never on."""
        return [name for name, why in self._why_disabled.items() if why != _NEVER_ON]

    def enable(self, names: Sequence[str], *, strict: bool) -> None:
        for name in names:
            self._fixes[name].check_settings()
        # pop() is atomic, so of two threads only one gets to enable a fix.
        for name in [name for name in names if self._why_disabled.pop(name, None)]:
            for each in self._hooks[name]:
                each.enable()
                if each.error and not strict:
                    report.warn(each.failure())
        if strict:
            for each in (each for name in names for each in self._hooks[name]):
                if each.error:
                    raise RuntimeError(f"safe_ml: {each.failure()}") from each.error

    def disable(self, name: str, why: str) -> None:
        self._why_disabled[name] = why
        for each in reversed(self._hooks[name]):
            each.disable()
        self._fixes[name].report.clear()

    def status(self, name: str) -> FixStatus:
        if not self.is_enabled(name):
            return FixStatus(DISABLED, self._why_disabled[name])
        hooks, reporter = self._hooks[name], self._fixes[name].report
        if reporter.error:
            return FixStatus(FAILED, str(reporter.error))
        outcomes = [each.outcome for each in hooks if each.outcome]
        for state in (FAILED, APPLIED, NOT_NEEDED):
            for outcome in outcomes:
                if outcome.state == state:
                    return FixStatus(APPLIED, reporter.detail()) if state == APPLIED else outcome
        awaited = dict.fromkeys(each.hook.module.split(".")[0] for each in hooks)
        return FixStatus(WAITING, "for " + " or ".join(awaited))


REGISTRY = Registry()
