"""Runs a script of named scenarios once, and hands out each one's result."""

import functools
import json
from pathlib import Path

from tests.support import AUTOPATCH, run

CASES = Path(__file__).parent / "cases"

_RUNNER = """
def run_scenarios():
    import json, sys, traceback

    for name in sys.argv[1:]:
        try:
            result = globals()[name]()
        except Exception:
            result = traceback.format_exc()
        print("RESULT", json.dumps([name, result]), flush=True)
    print("DONE")


if __name__ == "__main__":
    run_scenarios()
"""


class Results(dict):
    def __init__(self, outcome):
        lines = outcome.stdout.splitlines()
        super().__init__(json.loads(line[7:]) for line in lines if line.startswith("RESULT "))
        self.outcome = outcome

    def __missing__(self, name):
        raise AssertionError(f"the scenario {name} did not end\n{self.outcome!r}")


@functools.lru_cache(maxsize=None)
def results(script, names, patched=True, **env):
    """What each of the script's functions `names` returns, or the traceback that it raises."""
    source = (CASES / script).read_text() + _RUNNER
    return Results(run(source, *names, first=AUTOPATCH if patched else "", env=env, timeout=400))
