from typing import Any

from tensorflow.compat import *

def __getattr__(name: str) -> Any: ...
