"""Runs scripts in fresh interpreters, stock or through one of the ways in."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from safe_ml._core.versions import parse_version

try:
    from importlib import metadata
except ImportError:  # Python 3.7, where pytest brings the backport.
    import importlib_metadata as metadata

ROOT = Path(__file__).resolve().parent.parent
AUTOPATCH = "import safe_ml.autopatch"


def version(framework):
    """The installed version as a tuple of numbers, or () if there is none."""
    for name in (framework, framework + "-cpu"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            return parse_version(metadata.version(name))
    return ()


def needs(framework, since=(0,), before=(9999,)):
    """A mark that skips a test, with the reason, unless a matching version is installed."""
    wanted = framework
    if since != (0,):
        wanted += " >= " + ".".join(map(str, since))
    if before != (9999,):
        wanted += " < " + ".".join(map(str, before))
    return pytest.mark.skipif(not since <= version(framework) < before, reason="needs " + wanted)


def record_proof(fix):
    """Call after a test has seen the fault on stock and its absence when patched.

    CI fails unless every fix is recorded in some environment of the matrix.
    """
    if os.environ.get("PROOF_LEDGER"):
        with open(os.environ["PROOF_LEDGER"], "a") as ledger:
            ledger.write(fix + "\n")


def environment(**extra):
    """The caller's environment, less anything that would steer a fix."""
    steering = re.compile(
        r"SAFE_ML_|TF_CONFIG|.*_THREADS$|(PJRT_)?NPROC$|RAY_ADDRESS|SLURM_|PBS_|NCPUS$|LSB_|NSLOTS$|NHOSTS$"
        r"|PE_HOSTFILE|_CONDOR_|OMPI_COMM_|MPI_LOCAL|HOROVOD_|LOCAL_WORLD_SIZE|TORCHELASTIC_"
    )
    env = {name: value for name, value in os.environ.items() if not steering.match(name)}
    env.update(AWS_EC2_METADATA_DISABLED="true", CUDA_VISIBLE_DEVICES="-1", PYTHONUNBUFFERED="")
    env.update({name: str(value) for name, value in extra.items()})
    return env


class Outcome:
    def __init__(self, status, stdout, stderr):
        self.status, self.stdout, self.stderr = status, stdout, stderr

    def __repr__(self):
        return f"status {self.status}\n--- stdout\n{self.stdout}\n--- stderr\n{self.stderr[-6000:]}"

    def assert_clean(self, status=0):
        """The script printed DONE, ended with `status`, and left no traceback."""
        noisy = "Traceback" in self.stderr or "Exception ignored" in self.stderr
        assert self.status == status and "DONE" in self.stdout and not noisy, repr(self)
        return self


def run_command(command, env=None, timeout=180, stdin="", cwd=None):
    """Run a command in a process group of its own. The status is None if it timed out."""
    # Files, because a pipe would stay open for as long as any orphan lives.
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        child = subprocess.Popen(
            [str(word) for word in command],
            env=environment(**(env or {})),
            cwd=cwd,
            stdin=subprocess.PIPE,
            stdout=out,
            stderr=err,
            start_new_session=True,
        )
        try:
            child.communicate(stdin.encode(), timeout=timeout)
            status = child.returncode
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        out.seek(0)
        err.seek(0)
        return Outcome(status, out.read().decode(errors="replace"), err.read().decode(errors="replace"))


def run(script, *args, first="", prefix=(), **options):
    """Run a script, given as a Path or as source text, with the code `first` added at its top.

    `prefix` goes before the interpreter on the command line. Other options are `run_command`'s.
    """
    source = script.read_text() if isinstance(script, Path) else textwrap.dedent(script)
    with tempfile.TemporaryDirectory() as folder:
        # A real file, so that spawned children re-import it, first line and all.
        path = Path(folder, "script.py")
        path.write_text(textwrap.dedent(first) + "\n" + source)
        return run_command([*prefix, sys.executable, path, *args], **options)
