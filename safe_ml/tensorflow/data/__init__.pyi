from typing import Any

from tensorflow.data import *

def __getattr__(name: str) -> Any: ...
