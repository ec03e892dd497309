"""The error for a framework that is not installed."""

from __future__ import annotations

import sys


def require(framework: str, feature: str) -> None:
    """Raise an ImportError that says what to install, unless `framework` can be found."""
    from importlib.util import find_spec

    if sys.modules.get(framework) is None and find_spec(framework) is None:
        distribution = framework.replace("_", "-")
        raise ModuleNotFoundError(
            f"{feature} needs {distribution}, which is not installed. Run: pip install {distribution}",
            name=framework,
        )
