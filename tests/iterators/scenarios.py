"""Runs all the scenarios of a script in one process, so that each can be reported as a test."""

import functools
import json
import os
import re
from pathlib import Path

from tests.support import run

CASES = Path(__file__).parent / "cases"


def names(script):
    return re.findall(r"^@scenario\ndef (\w+)", (CASES / script).read_text(), re.MULTILINE)


def run_case(script, *args, first=""):
    path = os.pathsep.join(filter(None, [str(CASES), os.environ.get("PYTHONPATH")]))
    return run(CASES / script, *args, first=first, env={"PYTHONPATH": path}, timeout=400)


_run_once = functools.lru_cache(maxsize=None)(run_case)


def check(script, name, *args, first=""):
    outcome = _run_once(script, *args, first=first)
    verdicts = dict(json.loads(line) for line in outcome.stdout.splitlines() if line.startswith('["'))
    assert verdicts.get(name) == "passed", verdicts.get(name, repr(outcome))
    assert outcome.status == 0 and "Exception ignored" not in outcome.stderr, repr(outcome)
    return outcome
