from typing import Any

from torch.utils import *

def __getattr__(name: str) -> Any: ...
