from typing import Any

from tensorflow.train import *

def __getattr__(name: str) -> Any: ...
