"""Finds the installed frameworks without importing them.

It reads the names of metadata folders, because Python 3.7 has no ``importlib.metadata``.
"""

from __future__ import annotations

import os
import re
import sys

from safe_ml._core.frameworks import FRAMEWORKS

_METADATA_FOLDER = re.compile(r"([^-]+)-(\d[^-]*?)(-py.*)?\.(dist|egg)-info")


def installed_versions() -> dict[str, str]:
    """Return versions by import name. As with an import, the first on the path wins."""
    found: dict[str, str] = {}
    for folder in sys.path:
        try:
            entries = sorted(os.listdir(folder or "."))
        except OSError:  # The path may name archives and missing folders.
            continue
        for metadata in filter(None, map(_METADATA_FOLDER.fullmatch, entries)):
            for framework in FRAMEWORKS:
                if re.fullmatch(framework.distributions, metadata.group(1).lower()):
                    found.setdefault(framework.name, metadata.group(2))
    python = ".".join(map(str, sys.version_info[:3]))
    return {"python": python, **{each.name: found[each.name] for each in FRAMEWORKS if each.name in found}}
