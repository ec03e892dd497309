"""The stand-in, for spawned children of a program that was given it. They inherit its sys.path."""

import sys

import safe_ml
from safe_ml._fixes.s3_filesystem import FIX, stand_in

safe_ml.patch(only=FIX.name)
stand_in.set_names(sys.modules[__name__])

import tensorflow  # noqa: E402, F401  This registers s3://.
