from typing import Any

from tensorflow.compat.v1 import *

def __getattr__(name: str) -> Any: ...
