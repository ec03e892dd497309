from typing import Any

from torch import *

# Lets a submodule that has no stub here be imported all the same.
def __getattr__(name: str) -> Any: ...
