"""Finds the installed frameworks without importing them.

It reads the names of metadata folders, because Python 3.7 has no ``importlib.metadata``.
"""

from __future__ import annotations

import os
import re
import sys

# Each import name, and the distributions that provide it.
_DISTRIBUTIONS = {
    "tensorflow": r"(intel_)?tensorflow(_(cpu|gpu|rocm|macos|aarch64|cpu_aws|intel))?|tf_nightly(_[cg]pu)?",
    "tensorflow_io": r"tensorflow_io(_nightly)?",
    "keras": r"keras(_nightly)?",
    "tf_keras": r"tf_keras",
    "mxnet": r"mxnet(_(cu\d+)?(mkl|native)?)?",
    "jax": r"jax",
    "numpy": r"numpy",
}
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
            for name, distributions in _DISTRIBUTIONS.items():
                if re.fullmatch(distributions, metadata.group(1).lower()):
                    found.setdefault(name, metadata.group(2))
    python = ".".join(map(str, sys.version_info[:3]))
    return {"python": python, **{name: found[name] for name in _DISTRIBUTIONS if name in found}}


def as_numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:3])
