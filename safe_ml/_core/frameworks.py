"""The frameworks that the library knows. A new one is one row."""

from __future__ import annotations

import sys
from typing import NamedTuple


class Framework(NamedTuple):
    name: str
    """What a program imports."""
    distributions: str
    """A pattern for the distributions that provide it, as their metadata folders spell them."""
    swapped_path: str | None = None
    """The import that turns on its fixes."""


FRAMEWORKS = (
    Framework(
        "tensorflow",
        r"((intel|nvidia)_)?tensorflow(_(cpu|gpu|rocm|macos|aarch64|cpu_aws|intel|avx512|directml))?"
        r"|tf_nightly(_(cpu|gpu|rocm|intel|macos))?",
        "safe_ml.tensorflow",
    ),
    Framework("tensorflow_io", r"tensorflow_io(_nightly)?", "safe_ml.tensorflow_io"),
    Framework("keras", r"keras(_nightly)?"),
    Framework("tf_keras", r"tf_keras"),
    Framework("mxnet", r"mxnet(_(cu\d+)?(mkl|native)?)?", "safe_ml.mxnet"),
    Framework("torch", r"torch", "safe_ml.torch"),
    Framework("ray", r"ray"),
    Framework("boto3", r"boto3"),
    Framework("jax", r"jax"),
    Framework("numpy", r"numpy"),
)


def behind(swapped_path: str) -> str:
    """Return the name of the framework for which a swapped import stands."""
    return next(framework.name for framework in FRAMEWORKS if framework.swapped_path == swapped_path)


def require(framework: str, feature: str) -> None:
    """Raise an ImportError that says what to install, unless `framework` can be found."""
    from importlib.util import find_spec

    if sys.modules.get(framework) is None and find_spec(framework) is None:
        distribution = framework.replace("_", "-")
        raise ModuleNotFoundError(
            f"{feature} needs {distribution}, which is not installed. Run: pip install {distribution}",
            name=framework,
        )
