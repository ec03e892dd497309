from typing import Any

from torch.optim import *

def __getattr__(name: str) -> Any: ...
