from typing import Any

from tensorflow.distribute import *

def __getattr__(name: str) -> Any: ...
