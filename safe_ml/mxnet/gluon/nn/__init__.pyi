from typing import Any

from mxnet.gluon.nn import *

def __getattr__(name: str) -> Any: ...
