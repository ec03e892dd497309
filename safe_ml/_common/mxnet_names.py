"""Gives MXNet, for the length of its import, the names that NumPy and Python have dropped."""

from __future__ import annotations

import builtins
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from safe_ml._core.patches import Patches
from safe_ml._core.versions import parse_version

# MXNet's modules that use NumPy's old aliases after the import, and their name for NumPy.
_LATE_USERS = {
    "mxnet.ndarray.numpy._op": "_np",
    "mxnet.numpy.multiarray": "_np",
    "mxnet.symbol.numpy._symbol": "_np",
    "mxnet.test_utils": "np",
}


def import_mxnet() -> Any:
    """Import MXNet, whether or not any fix is on."""
    patches = Patches()
    try:
        if "mxnet" not in sys.modules:
            supply_missing(patches)
        return import_module("mxnet")
    finally:
        patches.undo()


def supply_missing(patches: Patches) -> bool:
    """Supply what MXNet's import would miss, until `patches` is undone. Says if anything was missing."""
    import numpy

    # NumPy lists them here. Asking for one would raise a FutureWarning.
    dropped = getattr(numpy, "__former_attrs__", ())
    aliases = {name: getattr(builtins, name) for name in ("bool", "int") if name in dropped}
    if "bool" in aliases:
        patches.on_undo(lambda: _give_own_view(numpy, aliases))
        patches.set(numpy, "bool", bool)
    # The path comes first, because asking setuptools's finder imports all of setuptools.
    lacks_distutils = not (
        "distutils" in sys.modules or PathFinder.find_spec("distutils") or find_spec("distutils")
    )
    if lacks_distutils:
        _supply_distutils(patches)
    if "bool" not in aliases and not lacks_distutils:
        return False
    # An earlier import that failed leaves submodules behind, which would never be bound to the new package.
    for name in [name for name in list(sys.modules) if name.startswith("mxnet.")]:
        del sys.modules[name]
    return True


def _give_own_view(numpy: ModuleType, aliases: dict[str, Any]) -> None:
    """Boolean indexing in ``mx.np``, for one, looks up ``numpy.bool`` each time."""
    view = ModuleType(numpy.__name__)
    vars(view).update(vars(numpy), **aliases, __getattr__=lambda name: getattr(numpy, name))
    for module, name in _LATE_USERS.items():
        if getattr(sys.modules.get(module), name, None) is numpy:
            setattr(sys.modules[module], name, view)


def _supply_distutils(patches: Patches) -> None:
    package, version = ModuleType("distutils"), ModuleType("distutils.version")
    vars(package).update(__path__=[], version=version)
    # MXNet only asks whether NumPy has reached some release.
    vars(version).update(LooseVersion=parse_version, StrictVersion=parse_version)
    for module in (package, version):
        sys.modules[module.__name__] = module
    patches.on_undo(lambda: [sys.modules.pop(module.__name__, None) for module in (package, version)])
