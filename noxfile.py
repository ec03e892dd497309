"""The project's tasks and its version matrix. Run them through dev.py."""

import os
import shlex
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import nox

nox.options.default_venv_backend = "uv"
nox.options.envdir = ".envs"
nox.options.reuse_existing_virtualenvs = True
nox.options.error_on_missing_interpreters = True
nox.options.sessions = ["test"]

ENVS = Path(".envs").resolve()


class Env(NamedTuple):
    python: str
    packages: str
    tests: str = ""
    """pytest's arguments in the matrix."""


def under_tests(names):
    """Each name is under tests/ or tests/fixes/."""
    return " ".join(
        f"tests/{name}" if Path("tests", name.partition("::")[0]).exists() else f"tests/fixes/{name}"
        for name in names.split()
    )


KERAS = "keras_workers keras_graph_leak generator_leak"
QUICK = " -m 'not slow'"
MATRIX = {
    # The README's test command runs this environment's other tests.
    "main": Env(
        "3.11",
        "tensorflow-cpu==2.16.2 tensorflow-io==0.37.1 mxnet==1.9.1 numpy<2 ipython",
        under_tests("s3_exit strategy_pools mxnet_loader mxnet_import")
        + " tests/fixes/thread_budget/test_thread_budget.py::test_s3_executor_fits"
        + " -m slow",
    ),
    "tf1.15": Env(
        "3.7",
        "tensorflow==1.15.5 keras==2.2.4 protobuf<3.21",
        under_tests(f"core/test_ways_in.py strategy_pools thread_budget iterator_handles {KERAS}"),
    ),
    "tf2.5": Env(
        "3.8",
        "tensorflow-cpu==2.5.3 protobuf<3.21",
        under_tests(f"core strategy_pools thread_budget iterator_handles {KERAS}") + QUICK,
    ),
    "tf2.9": Env("3.9", "tensorflow-cpu==2.9.3 numpy<2", under_tests("core/test_ways_in.py strategy_pools")),
    "tf2.14": Env(
        "3.10", "tensorflow-cpu==2.14.1 tensorflow-io==0.35.0 numpy<2", under_tests("core s3_exit") + QUICK
    ),
    "tf2.15": Env(
        "3.10",
        "tensorflow-cpu==2.15.0.post1",
        under_tests(f"thread_budget {KERAS} test_transparency.py"),
    ),
    "tf2.18": Env(
        "3.12",
        "tensorflow-cpu==2.18.1 tensorflow-io==0.37.1",
        under_tests(f"s3_exit {KERAS}") + QUICK,
    ),
    "newest": Env("3.13", "tensorflow-cpu jax"),
    "mxnet1.2": Env(
        "3.7",
        "mxnet==1.2.0",
        under_tests("core/test_ways_in.py mxnet_loader mxnet_import test_transparency.py"),
    ),
    "mxnet-py3.12": Env("3.12", "mxnet", under_tests("mxnet_import")),
    "bare-py3.7": Env("3.7", ""),
    "bare": Env("3.13", ""),
}
TEST_TOOLS = "pytest pytest-xdist hypothesis"


def environment(session, name, env=None):
    """Create or update one environment, with this checkout installed in it. Return its Python."""
    env = env or MATRIX[name]._replace(packages=f"{MATRIX[name].packages} {TEST_TOOLS} --editable .")
    folder = ENVS / f"env-{name}"
    if not folder.exists():
        session.run("uv", "venv", "--quiet", "--python", env.python, folder)
    session.run(
        "uv", "pip", "install", "--quiet", "--compile-bytecode", "--python", folder, *env.packages.split()
    )
    return folder / "bin" / "python"


def use_moto(session):
    python = environment(session, "moto", Env("3.11", "moto[server]"))
    session.env["MOTO_SERVER"] = str(python.with_name("moto_server"))


def run_tests(session, name, arguments):
    use_moto(session)
    workers = str(min(4, os.cpu_count() or 1))
    command = [environment(session, name), "-m", "pytest", "-q", "-n", workers, "--dist", "worksteal"]
    session.run(*command, *(session.posargs or shlex.split(arguments)))


@nox.session(python=False)
def demo(session):
    """Run each example stock and then patched, and print the outcomes side by side."""
    use_moto(session)
    python = environment(session, "main")
    try:
        old = ["--old-python", environment(session, "tf2.9")]
    except nox.command.CommandFailed:
        session.warn("TensorFlow 2.9 on Python 3.9 could not be set up, so Errno 9 cannot be shown.")
        old = []
    session.run(python, "-m", "tools.demo", *old, *session.posargs)


@nox.session(python=False)
def test(session):
    """Run all but the slow tests, on TensorFlow 2.16, tensorflow-io and MXNet."""
    run_tests(session, "main", QUICK)


@nox.session(python=False)
@nox.parametrize("name", list(MATRIX), ids=list(MATRIX))
def matrix(session, name):
    """Run the tests that matter on one set of versions."""
    run_tests(session, name, MATRIX[name].tests)


@nox.session(python=False)
def bench(session):
    """Run every benchmark, and print ratios to stock."""
    pythons = [
        f"--python={name}={environment(session, name)}" for name in ("main", "tf2.15", "tf2.18", "newest")
    ]
    session.run(ENVS / "env-main/bin/python", "benchmarks/run_all.py", *pythons, *session.posargs)


@nox.session(python="3.11")
def lint(session):
    """Run ruff on all code, and strict mypy on the source."""
    session.install("ruff", "mypy")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")


@nox.session(python=False)
def package(session):
    """Install a wheel, and then from a git URL, and use each outside the checkout."""
    checkout = Path.cwd()
    with tempfile.TemporaryDirectory() as folder:
        session.run("uv", "build", "--quiet", "--out-dir", folder)
        (wheel,) = Path(folder).glob("*.whl")
        check = shutil.copy(checkout / "tools" / "check_install.py", folder)
        with session.chdir(folder):
            for index, source in enumerate([wheel, f"git+{checkout.as_uri()}"]):
                venv = Path(folder, f"venv{index}")
                session.run("uv", "venv", "--quiet", "--python", "3.11", venv)
                session.run(
                    "uv", "pip", "install", "--quiet", "--python", venv, source, "mypy", "types-tensorflow"
                )
                session.run(venv / "bin" / "python", check)


@nox.session(python=False)
def proofs(session):
    """Check that the tests run so far proved every fix, on stock and patched, somewhere."""
    proved = set(Path(os.environ["PROOF_LEDGER"]).read_text().split())
    listing = session.run(
        environment(session, "bare"), "-c", "import safe_ml; print(*safe_ml.status())", silent=True
    )
    unproved = set(listing.split()) - proved
    if unproved:
        session.error(f"no test proved: {', '.join(sorted(unproved))}")
