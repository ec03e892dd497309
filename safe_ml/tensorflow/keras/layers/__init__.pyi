from typing import Any

from tensorflow.keras.layers import *

def __getattr__(name: str) -> Any: ...
