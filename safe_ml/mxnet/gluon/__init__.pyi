from typing import Any

from mxnet.gluon import *

def __getattr__(name: str) -> Any: ...
