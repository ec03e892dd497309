"""Runs the scripts that docs/recipes.md gives, word for word."""

import os
import re
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, run_command

CASES = Path(__file__).with_name("cases")
# Open MPI refuses root, more ranks than cores, and a host with only loopback, unless it is told otherwise.
OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": 1,
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1,
    "OMPI_MCA_rmaps_base_oversubscribe": 1,
    "OMPI_MCA_oob_tcp_if_include": "lo",
}


def recipe(heading):
    """The first script under a heading."""
    text = (ROOT / "docs" / "recipes.md").read_text()
    return re.search(rf"^#+ {heading}\n.*?^```sh\n(.*?)^```", text, re.MULTILINE | re.DOTALL)[1]


def require(available, what):
    if not available:
        assert not os.environ.get("CI"), f"CI lacks {what}"
        pytest.skip(f"needs {what}")


def run_in(folder, command, script, program=CASES / "train.py", **env):
    """Run `command` in a folder, first on PATH, that has `script` as job.sh and `program` as train.py."""
    (folder / "job.sh").write_text(script)
    (folder / "train.py").write_text(program.read_text())
    path = os.pathsep.join([str(folder), os.path.dirname(sys.executable), os.environ["PATH"]])
    env = {"PATH": path, "PYTHONPATH": ROOT, **OPEN_MPI, **env}
    return run_command(command, env=env, cwd=folder, timeout=600)
