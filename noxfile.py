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
    """What the matrix runs there: names under tests/ or tests/fixes/. Empty means all."""
    options: str = ""
    """Further arguments for pytest."""
    with_pip: str = ""
    """What pip installs first. Unlike uv it follows pip's configuration, which may offer a CPU build."""


QUICK, SLOW = "-m 'not slow'", "-m slow"
KERAS = "keras_workers keras_graph_leak generator_leak"
ORDERS = "core/test_patch_orders.py"
MATRIX = {
    # The README's test command runs this environment's other tests.
    "main": Env(
        "3.11",
        "tensorflow-cpu==2.16.2 tensorflow-io==0.37.1 keras<3.16 boto3 mxnet==1.9.1 numpy<2 ipython",
        "s3_exit s3_filesystem strategy_pools thread_budget mxnet_loader mxnet_import",
        SLOW,
    ),
    "tf1.15": Env(
        "3.7",
        "tensorflow==1.15.5 keras==2.2.4 protobuf<3.21",
        f"core strategy_pools thread_budget iterator_handles {KERAS} fork_hang heap_trim",
    ),
    "tf2.3": Env("3.8", "tensorflow-cpu==2.3.4 protobuf<3.21", "thread_budget", QUICK),
    "tf2.4": Env("3.7", "tensorflow-cpu==2.4.4 protobuf<3.21", "thread_budget", QUICK),
    "tf2.5": Env(
        "3.8",
        "tensorflow-cpu==2.5.3 protobuf<3.21",
        f"core strategy_pools thread_budget iterator_handles {KERAS}",
        QUICK,
    ),
    "tf2.9": Env("3.9", "tensorflow-cpu==2.9.3 numpy<2", "core/test_ways_in.py strategy_pools"),
    "tf2.14": Env("3.10", "tensorflow-cpu==2.14.1 tensorflow-io==0.35.0 numpy<2", "core s3_exit", QUICK),
    "tf2.15": Env(
        "3.10", "tensorflow-cpu==2.15.0.post1", f"thread_budget/test_parity.py {KERAS} test_transparency.py"
    ),
    "tf2.18": Env(
        "3.12", "tensorflow-cpu==2.18.1 tensorflow-io==0.37.1 boto3", f"s3_exit s3_filesystem {KERAS}", QUICK
    ),
    "newest": Env("3.13", "tensorflow-cpu jax boto3 scikit-learn"),
    "jax0.4": Env("3.8", "jax==0.4.13 jaxlib==0.4.13", "thread_budget fork_hang"),
    "mxnet1.2": Env(
        "3.7", "mxnet==1.2.0", "core/test_ways_in.py mxnet_loader mxnet_import test_transparency.py"
    ),
    "mxnet-py3.12": Env("3.12", "mxnet", "mxnet_import"),
    "gluoncv": Env("3.11", "mxnet gluoncv gluonnlp", "mxnet_import mxnet_loader", "-k 'toolkits or gluoncv'"),
    "torch": Env("3.11", "numpy", f"{ORDERS} torch_loader thread_budget recipes", with_pip="torch==2.13.0"),
    "torch1.12": Env("3.7", "torch==1.12.1 numpy", f"{ORDERS} torch_loader"),
    "ray": Env(
        "3.11", "tensorflow-cpu==2.18.1 ray[default,train]==2.61.0 scipy", f"{ORDERS} ray_workers recipes"
    ),
    "bare-py3.7": Env("3.7", ""),
    "bare": Env("3.13", ""),
}
TEST_TOOLS = "pytest pytest-xdist hypothesis"
# The examples that do not run in the main environment. The large ones run only when they are named.
DEMO_ENVIRONMENTS = {"strategy-pools": "tf2.9", "s3-filesystem": "tf2.18"}
LARGE_DEMO_ENVIRONMENTS = {"torch-loader": "torch", "ray-workers": "ray"}


def environment(session, name, env=None):
    """Create or update one environment, with this checkout installed in it. Return its Python."""
    env = env or MATRIX[name]._replace(packages=f"{MATRIX[name].packages} {TEST_TOOLS} --editable .")
    folder = ENVS / f"env-{name}"
    python = folder / "bin" / "python"
    if not folder.exists():
        session.run("uv", "venv", "--quiet", "--python", env.python, folder)
    install = ["uv", "pip", "install", "--quiet", "--compile-bytecode", "--python", folder]
    if env.with_pip:
        session.run(*install, "pip")
        session.run(python, "-m", "pip", "install", *env.with_pip.split(), silent=True)
    session.run(*install, *env.packages.split())
    return python


def paths_of_tests(names):
    folders = [Path("tests"), Path("tests/fixes")]
    return [next(folder / name for folder in folders if (folder / name).exists()) for name in names.split()]


def use_moto(session):
    python = environment(session, "moto", Env("3.11", "moto[server]"))
    session.env["MOTO_SERVER"] = str(python.with_name("moto_server"))


def run_tests(session, name, tests, options):
    use_moto(session)
    workers = str(min(4, os.cpu_count() or 1))
    command = [environment(session, name), "-m", "pytest", "-q", "-n", workers, "--dist", "worksteal"]
    session.run(*command, *(session.posargs or [*paths_of_tests(tests), *shlex.split(options)]))


@nox.session(python=False)
def demo(session):
    """Run each example stock and then patched, and print the outcomes side by side."""
    use_moto(session)
    pythons = []
    for fix, name in {**DEMO_ENVIRONMENTS, **LARGE_DEMO_ENVIRONMENTS}.items():
        if fix in (session.posargs or DEMO_ENVIRONMENTS):
            try:
                pythons.append(f"--python={fix}={environment(session, name)}")
            except nox.command.CommandFailed:
                session.warn(f"The environment {name} could not be set up, so {fix} cannot be shown.")
    session.run(environment(session, "main"), "-m", "tools.demo", *pythons, *session.posargs)


@nox.session(python=False)
def test(session):
    """Run all but the slow tests, on TensorFlow 2.16, tensorflow-io and MXNet."""
    run_tests(session, "main", "", QUICK)


@nox.session(python=False)
@nox.parametrize("name", list(MATRIX), ids=list(MATRIX))
def matrix(session, name):
    """Run the tests that matter on one set of versions."""
    run_tests(session, name, MATRIX[name].tests, MATRIX[name].options)


@nox.session(python=False)
def bench(session):
    """Run every benchmark, and print ratios to stock."""
    use_moto(session)
    names = ("main", "tf2.15", "newest", "torch")
    pythons = [f"--python={name}={environment(session, name)}" for name in names]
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
    """Check that the tests run so far proved every fix somewhere, and ran it through every patch order."""
    proved = set(Path(os.environ["PROOF_LEDGER"]).read_text().split())
    listing = session.run(
        environment(session, "bare"), "-c", "import safe_ml; print(*safe_ml.status())", silent=True
    )
    unproved = {prefix + name for name in listing.split() for prefix in ("", "orders:")} - proved
    if unproved:
        session.error(f"no test proved: {', '.join(sorted(unproved))}")
