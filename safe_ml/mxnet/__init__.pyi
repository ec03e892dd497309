from typing import Any

from mxnet import *

# Lets a submodule that has no stub here be imported all the same.
def __getattr__(name: str) -> Any: ...
