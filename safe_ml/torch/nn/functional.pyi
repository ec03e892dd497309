from typing import Any

from torch.nn.functional import *

def __getattr__(name: str) -> Any: ...
