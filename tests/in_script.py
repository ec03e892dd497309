"""Helpers for the scripts that tests run. It imports neither pytest nor a framework."""

import contextlib
import gc
import json
import multiprocessing
import os
import sys
import time
import traceback

RESULT = "RESULT "


def scenario(function):
    """Marks a function for `scenarios.names` to find."""
    return function


def main(around=contextlib.nullcontext):
    """Call the script's functions that the arguments name, each inside ``with around():``."""
    functions, failed = sys._getframe(1).f_globals, False
    assert sys.argv[1:], "name a scenario"
    if "START_METHOD" in os.environ:
        multiprocessing.set_start_method(os.environ["START_METHOD"])
    for name in sys.argv[1:]:
        value, error = None, ""
        try:
            with around():
                value = functions[name]()
        except Exception:
            error, failed = traceback.format_exc(), True
            print(error, file=sys.stderr)
        print(RESULT + json.dumps([name, value, error]), flush=True)
        gc.collect()
    if failed:
        sys.exit(1)
    print("DONE")


def same(got, expected):
    assert got == expected, f"{got!r} is not {expected!r}"


@contextlib.contextmanager
def raises(kind, *phrases):
    caught = []
    try:
        yield caught
    except kind as error:
        assert all(phrase in str(error) for phrase in phrases), repr(error)
        caught.append(error)
    else:
        raise AssertionError(f"{kind.__name__} was not raised")


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
