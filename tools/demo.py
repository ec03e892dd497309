"""Runs each script in examples/ stock and then under ``safe-ml run``, and prints what happened."""

import argparse
import ast
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import textwrap
from itertools import zip_longest
from pathlib import Path

from safe_ml._fixes import FIXES
from tools.big_host import big_host, can_simulate
from tools.s3_server import find_moto, s3_server

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
COLUMN = 48
SECONDS = 120
ERROR_LINE = re.compile(r"^[\w.]*(Error|Exception)\b|^Timeout|pure virtual|pthread_create\(\) failed")
# Stock MXNet does not even import here, which would hide the loader's own fault.
STOCK_NEEDS = {"mxnet-loader": "mxnet-import"}


class Unavailable(Exception):
    """What an example needs is missing on this machine."""


@contextlib.contextmanager
def stage(fix, old_python):
    """Yield the start of the command, the extra variables, and a note on the conditions."""
    if fix == "strategy-pools":
        if not old_python:
            raise Unavailable("needs TensorFlow 2.9 or older")
        yield [old_python], {}, "TensorFlow 2.9"
    elif fix == "s3-exit":
        if not find_moto():
            raise Unavailable("needs moto_server")
        with s3_server(find_moto()) as variables:
            yield [sys.executable], variables, "an S3 server on loopback"
    elif fix == "thread-budget":
        if not can_simulate():
            raise Unavailable("needs a C compiler, to simulate a large host")
        yield [*big_host(128, 400), sys.executable], {}, "128 simulated CPUs, a real limit of 400 tasks"
    else:
        yield [sys.executable], {}, ""


def outcome(command, variables):
    """Run a command. Return whether it ended well, and a summary of what it printed."""
    env = {**os.environ, "TF_CPP_MIN_LOG_LEVEL": "2", "AWS_EC2_METADATA_DISABLED": "true", **variables}
    # Files, because a pipe would stay open for as long as any orphaned worker lives.
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        child = subprocess.Popen(command, env=env, stdout=out, stderr=err, start_new_session=True)
        try:
            status = child.wait(SECONDS)
        except subprocess.TimeoutExpired:
            return False, f"still running after {SECONDS} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
        printed, complaints = (lines_of(file) for file in (out, err))
    errors = [re.sub(r"^[\w.]+\.(?=\w+:)", "", line) for line in complaints if ERROR_LINE.search(line)]
    failed = status != 0 or any("Traceback" in line for line in complaints)
    last = (errors or complaints or printed) if failed else printed
    summary = re.sub(r"^.*?\] (?=Check failed)", "", last[-1]) if last else ""
    return not failed, f"status {128 - status if status < 0 else status}: {summary}"


def lines_of(file):
    file.seek(0)
    return file.read().decode(errors="replace").strip().splitlines()


def side_by_side(left, right):
    columns = [textwrap.wrap(text, COLUMN, max_lines=4, placeholder=" ...") for text in (left, right)]
    for one, other in zip_longest(*columns, fillvalue=""):
        print(f"  {one:<{COLUMN}} | {other}".rstrip(), flush=True)


def show(fix, old_python):
    """Print one example's two outcomes, and return whether the patched run ended well."""
    script = EXAMPLES / f"{fix.replace('-', '_')}.py"
    print(f"\n{fix}: {ast.get_docstring(ast.parse(script.read_text())).splitlines()[0]}", flush=True)
    with stage(fix, old_python) as (python, variables, note):
        if note:
            print(f"  ({note})")
        patched = [*python, "-m", "safe_ml", "run", str(script)]
        if fix in STOCK_NEEDS:
            others = ",".join(each.name for each in FIXES if each.name != STOCK_NEEDS[fix])
            stock_is_fine, before = outcome(patched, dict(variables, SAFE_ML_DISABLE=others))
        else:
            stock_is_fine, before = outcome([*python, str(script)], variables)
        patched_is_fine, after = outcome(patched, variables)
    side_by_side(
        f"stock, {'fine' if stock_is_fine else 'FAILED'}",
        f"patched, {'fine' if patched_is_fine else 'FAILED'}",
    )
    side_by_side(before, after)
    return patched_is_fine


def main():
    names = [fix.name for fix in FIXES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fixes", nargs="*", metavar="FIX", help=f"any of: {', '.join(names)}")
    parser.add_argument("--old-python", help="a Python that has TensorFlow 2.9 or older")
    options = parser.parse_args()
    for unknown in set(options.fixes) - set(names):
        parser.error(f"unknown fix {unknown!r}")
    results = []
    for name in options.fixes or names:
        try:
            results.append(show(name, options.old_python))
        except Unavailable as reason:
            print(f"  not run: it {reason}")
    print(f"\n{sum(results)} of {len(results)} examples ended well when patched.")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
