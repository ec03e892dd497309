from typing import Any

from mxnet.gluon.data import *

def __getattr__(name: str) -> Any: ...
