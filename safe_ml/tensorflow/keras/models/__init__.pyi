from typing import Any

from tensorflow.keras.models import *

def __getattr__(name: str) -> Any: ...
