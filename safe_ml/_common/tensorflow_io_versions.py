"""Which tensorflow-io goes with which TensorFlow, from tensorflow-io's own requirements."""

from __future__ import annotations

FIRST_TENSORFLOW_WITHOUT_IO = (2, 18)
REMEDY = (
    "Install a pair that works together: tensorflow-io 0.37.1 with TensorFlow 2.16, "
    "0.36.0 with 2.15, or 0.35.0 with 2.14."
)


def cannot_load(tensorflow_io: str, tensorflow: str) -> str:
    return (
        f"tensorflow-io {tensorflow_io} cannot load beside TensorFlow {tensorflow}, so s3:// will not work."
    )
