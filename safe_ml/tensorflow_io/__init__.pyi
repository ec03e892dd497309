from typing import Any

from tensorflow_io import *

# Lets a submodule that has no stub here be imported all the same.
def __getattr__(name: str) -> Any: ...
