"""What the benchmarks share: fresh interpreters, alternating rounds, and one way to print a ratio."""

import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

# The benchmarks are run as scripts, and use the checkout's tools/.
sys.path.append(str(Path(__file__).resolve().parent.parent))


def measure(script, *args, prefix=(), env=None):
    """Run a script in a fresh interpreter, and return the JSON on the last line that it prints."""
    command = [*prefix, sys.executable, str(script), *map(str, args)]
    variables = dict(os.environ, TF_CPP_MIN_LOG_LEVEL="2", AWS_EC2_METADATA_DISABLED="true", **(env or {}))
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=900)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} ended with status {done.returncode}:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def compare(variants, rounds=3):
    """Return each variant's median of each figure.

    `variants` maps a name to a function that returns a dict of numbers. They take turns, so that
    a drift in the machine's speed falls on all alike.
    """
    results = {name: [] for name in variants}
    for turn in range(rounds):
        for name in list(variants)[:: -1 if turn % 2 else 1]:
            results[name].append(variants[name]())
    return {
        name: {figure: statistics.median(run[figure] for run in runs) for figure in runs[0]}
        for name, runs in results.items()
    }


def paired_times(seconds, duration):
    """Return the times of a short job, patched and stock, from pairs of runs in this process.

    `seconds(patched)` times one run. The two take turns for `duration`, so that noise falls on both.
    """
    seconds(False), seconds(True)  # Warms up.
    pairs, deadline = [], time.monotonic() + duration
    while len(pairs) < 10 or time.monotonic() < deadline:
        order = (True, False) if len(pairs) % 2 else (False, True)
        pairs.append({patched: seconds(patched) for patched in order})
    stock = statistics.median(pair[False] for pair in pairs)
    return stock * statistics.median(pair[True] / pair[False] for pair in pairs), stock


def mib_with_workers():
    """The memory of this process and its workers, with shared pages counted once."""
    total = 0
    for pid in ["self", *(child.pid for child in multiprocessing.active_children())]:
        with open(f"/proc/{pid}/smaps_rollup") as lines:
            total += next(int(line.split()[1]) for line in lines if line.startswith("Pss:"))
    return total / 1024


def report(label, value, baseline, unit, against="stock", target=""):
    """Print one figure beside its baseline from the same run."""
    goal = f"  (target: {target})" if target else ""
    ratio = f"{value / baseline:6.3f}x"
    print(f"  {label:<52} {ratio} {against}  [{value:.4g} against {baseline:.4g} {unit}]{goal}", flush=True)
