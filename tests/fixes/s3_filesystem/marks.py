"""Which of the two file systems an environment has."""

import pytest

from tests.helpers import version

IO_LOADS = bool(version("tensorflow-io")) and version("tensorflow") < (2, 18)
OURS = version("tensorflow") >= (2, 14) and bool(version("boto3")) and not IO_LOADS

on_ours = pytest.mark.skipif(not OURS, reason="needs TensorFlow >= 2.14, boto3, and no working tensorflow-io")
on_tensorflow_io = pytest.mark.skipif(not IO_LOADS, reason="needs a tensorflow-io that loads")
