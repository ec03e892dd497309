"""Runs the functions of the scripts in cases/ by name, each group in a fresh interpreter."""

import ast
import os
from pathlib import Path

from tests.support import AUTOPATCH, needs, run, version

CASES = Path(__file__).parent / "cases"
# Stock as far as the loader goes: without this much, MXNet would not import at all.
STOCK = "import safe_ml; safe_ml.patch(only='mxnet-import')"
EXPLICIT = "from safe_ml import SafeDataLoader; import os; os.environ['LOADER'] = 'explicit'"
SWAPPED = "from safe_ml.mxnet.gluon.data import DataLoader"

MODERN = version("mxnet") >= (1, 9)
needs_modern = needs("mxnet", since=(1, 9))


def names(script):
    """The scenarios of a script that this MXNet can run."""
    found = []
    for node in ast.parse((CASES / script).read_text()).body:
        marks = [getattr(mark, "id", "") for mark in getattr(node, "decorator_list", [])]
        if "scenario" in marks or (MODERN and "modern_scenario" in marks):
            found.append(node.name)
    return found


def search_path():
    return os.pathsep.join(filter(None, [str(CASES), os.environ.get("PYTHONPATH")]))


def play(script, *scenarios, first=AUTOPATCH, start="fork", **options):
    env = {"PYTHONPATH": search_path(), "START_METHOD": start}
    return run(CASES / script, *scenarios, first=first, env=env, **options)
