from typing import Any

from tensorflow.keras import *

def __getattr__(name: str) -> Any: ...
