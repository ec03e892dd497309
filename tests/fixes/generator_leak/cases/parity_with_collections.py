"""Plays the parity test's pipelines, keeping no reference that is not needed and collecting at random.

argv: the folder with pipelines.json. Collections fall between stages, between elements, and inside
callbacks, on TensorFlow's own threads.
"""

import collections
import contextlib
import gc
import json
import random
import sys
import tempfile
from pathlib import Path
from unittest import mock

from tensorflow.python.ops import script_ops

# Importing the parity script plays the pipelines in the folder that it is given, so it is given none.
with tempfile.TemporaryDirectory() as empty, mock.patch("sys.argv", ["", empty]):
    Path(empty, "pipelines.json").write_text("[]")
    with contextlib.redirect_stdout(None):
        import parity

gc.collect()
gc.freeze()  # Collections need not visit all of TensorFlow each time.
chance = random.Random(0)
stock_build, stock_outcome = parity.build, parity.outcome
look_up = script_ops._py_funcs._funcs.get
collected = collections.Counter()


def maybe_collect(place, odds):
    if chance.random() < odds:
        collected[place] += 1
        gc.collect()


def build(*description):
    data = stock_build(*description)
    maybe_collect("stage", 0.7)
    return data


def read_with_collections(iterable):
    iterator = iter(iterable)
    if iterator is not iterable and "meeting" not in str(description):
        # A second, half-read iterator is left in a cycle, for whichever thread collects next.
        cycle = [iter(iterable)]
        cycle.append(cycle)
        stock_outcome(lambda: [next(cycle[0], 0)])
        cycle = None
    del iterable
    for element in iterator:
        maybe_collect("element", 0.1)
        yield element


def collect_and_look_up(*args):
    maybe_collect("callback", 0.1)
    return look_up(*args)


parity.kept = collections.deque(maxlen=0)
parity.build = build
parity.outcome = lambda action: stock_outcome(lambda: read_with_collections(action()))
script_ops._py_funcs._funcs.get = collect_and_look_up

with open(sys.argv[1] + "/pipelines.json") as file:
    for description in json.load(file):
        # Checkpoints are left out: saving one keeps every callback, which would hide an early free.
        print("PIPELINE", json.dumps(parity.outcome(lambda: build(*description))), flush=True)  # noqa: B023
assert set(collected) == {"stage", "element", "callback"}, collected
print("DONE")
