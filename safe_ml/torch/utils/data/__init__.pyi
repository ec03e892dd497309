from typing import Any

from torch.utils.data import *

def __getattr__(name: str) -> Any: ...
