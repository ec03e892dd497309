"""Finds the installed frameworks without importing them.

It reads the names of metadata folders, because Python 3.7 has no ``importlib.metadata``.
"""

from __future__ import annotations

import os
import re
import sys

from safe_ml._core.frameworks import FRAMEWORKS
from safe_ml._limits.files import read

_METADATA_FOLDER = re.compile(r"([^-]+)-(\d[^-]*?)(-py.*)?\.(dist|egg)-info")
UNKNOWN = "unknown"
# Where the frameworks' packages state their versions.
_VERSION_FILES = (
    "version.py",
    "_version.py",
    "libinfo.py",
    "src/version.py",
    "python/ops/version_ops.py",
    "tools/pip_package/setup.py",
    "__init__.py",
)
_VERSION = re.compile(r"""^_*version_*(?:: str)? = ["'](\d[^"']*)""", re.MULTILINE | re.IGNORECASE)


def installed_versions() -> dict[str, str]:
    """Return versions by import name. As with an import, the first on the path wins."""
    found: dict[str, str] = {}
    for folder in sys.path:
        try:
            entries = sorted(os.listdir(folder or "."))
        except OSError:  # The path may name archives and missing folders.
            continue
        distributions = [match.groups()[:2] for match in map(_METADATA_FOLDER.fullmatch, entries) if match]
        for framework in (each for each in FRAMEWORKS if each.name not in found):
            pattern = re.compile(framework.distributions, re.IGNORECASE)
            version = next((version for name, version in distributions if pattern.fullmatch(name)), None)
            version = version or _version_in_source(os.path.join(folder, framework.name))
            if version:
                found[framework.name] = version
    python = ".".join(map(str, sys.version_info[:3]))
    return {"python": python, **{each.name: found[each.name] for each in FRAMEWORKS if each.name in found}}


def _version_in_source(package: str) -> str | None:
    """For a package that was built from source, or that came in a distribution of another name."""
    if not os.path.isfile(os.path.join(package, "__init__.py")):
        return None
    stated = (_VERSION.search(read(os.path.join(package, name))) for name in _VERSION_FILES)
    return next((match.group(1) for match in stated if match), UNKNOWN)
