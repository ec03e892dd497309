"""Gives MXNet the names that NumPy and Python have dropped."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from safe_ml._core.patches import Patches
from safe_ml._core.versions import parse_version

_ALIASES: dict[str, type] = {
    **{kind.__name__: kind for kind in (bool, complex, float, int, object, str)},
    "long": int,
    "unicode": str,
}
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


def removed_aliases() -> dict[str, type]:
    """The aliases of built-in types, such as ``np.float``, that this NumPy has removed."""
    import numpy

    # NumPy 1.24 began this list as it removed them. Asking for one would give a FutureWarning.
    if "bool" not in getattr(numpy, "__former_attrs__", ()):
        return {}
    return _ALIASES


def supply_missing(patches: Patches) -> bool:
    """Supply what MXNet's import would miss, until `patches` is undone. Says if anything was missing."""
    import numpy

    lacks_bool = "bool" in removed_aliases()
    if lacks_bool:
        # For good, because an MXNet that is loaded must keep working.
        patches.on_undo(lambda: give_private_numpy(Patches()))
        patches.set(numpy, "bool", bool)
    # The path comes first, because asking setuptools's finder imports all of setuptools.
    lacks_distutils = not (
        "distutils" in sys.modules or PathFinder.find_spec("distutils") or find_spec("distutils")
    )
    if lacks_distutils:
        _supply_distutils(patches)
    if not lacks_bool and not lacks_distutils:
        return False
    # An earlier import that failed leaves submodules behind, which would never be bound to the new package.
    for name in [name for name in list(sys.modules) if name.startswith("mxnet.")]:
        del sys.modules[name]
    return True


def give_private_numpy(patches: Patches) -> None:
    """Give the modules that use the aliases at run time a copy of NumPy's namespace that has them."""
    numpy = sys.modules.get("numpy")
    users = [(sys.modules.get(module), name) for module, name in _LATE_USERS.items()]
    users = [(module, name) for module, name in users if numpy and getattr(module, name, None) is numpy]
    if users and removed_aliases():
        copy = ModuleType("numpy")
        vars(copy).update(vars(numpy), **_ALIASES, __getattr__=lambda name: getattr(numpy, name))
        for module, name in users:
            patches.set(module, name, copy)


def _supply_distutils(patches: Patches) -> None:
    package, version = ModuleType("distutils"), ModuleType("distutils.version")
    vars(package).update(__path__=[], version=version)
    # MXNet only asks whether NumPy has reached some release.
    vars(version).update(LooseVersion=parse_version, StrictVersion=parse_version)
    for module in (package, version):
        sys.modules[module.__name__] = module
    patches.on_undo(lambda: [sys.modules.pop(module.__name__, None) for module in (package, version)])
