from typing import Any

from tensorflow import *

# Lets a submodule that has no stub here be imported all the same.
def __getattr__(name: str) -> Any: ...
