from typing import Any

from torch.nn import *

def __getattr__(name: str) -> Any: ...
