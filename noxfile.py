"""The project's tasks and its version matrix. Run them through dev.py."""

import os
import shlex
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import nox

nox.options.default_venv_backend = "uv"
nox.options.envdir = ".envs"
nox.options.reuse_existing_virtualenvs = True
nox.options.error_on_missing_interpreters = True
nox.options.sessions = ["test"]

ENVS = Path(".envs").resolve()
os.environ.pop(
    "PYTHONDONTWRITEBYTECODE", None
)  # Each of a thousand Pythons would compile its framework anew.


class Env(NamedTuple):
    python: str
    packages: str
    full: str = ""
    """pytest's arguments in the full matrix. A path is under tests/ or tests/fixes/."""
    news: tuple[str, ...] = ()
    """The runs that CI makes: those that can tell something that no other row can."""
    with_pip: str = ""
    """What pip installs first. Unlike uv it follows pip's configuration, which may offer a CPU build."""


QUICK, SLOW = "-m 'not slow'", "-m slow"
KERAS = "keras_workers keras_graph_leak generator_leak"
ORDERS, WAYS_IN, PROOFS = "core/test_patch_orders.py", "core/test_ways_in.py", "thread_budget/test_proofs.py"
INTERRUPTS = "core/test_interrupts.py"
OLD_INTERLEAVES = f"{PROOFS} -k 'parallel_interleave or seeds'"
MATRIX = {
    # The README's test command runs this environment's other tests.
    "main": Env(
        "3.11",
        "tensorflow-cpu==2.16.2 tensorflow-io==0.37.1 keras<3.16 boto3 mxnet==1.9.1 numpy<2 ipython",
        SLOW,
        (
            f"thread_budget -k 'not test_stored' {SLOW}",
            f"thread_budget/test_stored.py {SLOW}",
            f"s3_exit s3_filesystem/test_who_serves.py s3_filesystem/test_storage.py {SLOW}",
            f"iterator_handles generator_leak/test_generator_leak.py keras_graph_leak {SLOW}",
            f"mxnet_loader mxnet_import strategy_pools keras_workers watch {SLOW}",
        ),
    ),
    "newest": Env(
        "3.13",
        "tensorflow-cpu==2.22.1 keras==3.16.0 jax==0.12.2 jaxlib==0.12.2 numpy==2.5.5 boto3==1.45.9 "
        "scikit-learn==1.10.0 hatchling",
        "--ignore tests/watch",
        (
            f"s3_filesystem {INTERRUPTS} -k 'not (test_storage or test_helper_process or any_shape or "
            "healthy_workload or results_and_error_classes or passes_in_silence)'",
            "heap_trim fork_hang keras_workers generator_leak/test_generator_leak.py -k 'not (stock_fails or "
            "stuck_generator or files_are_flushed or thread_budget or file_positions)'",
            f"{PROOFS} thread_budget/test_iterators.py keras_graph_leak iterator_handles/test_recovery.py "
            f"{ORDERS} {WAYS_IN} test_transparency.py {QUICK}",
            "thread_budget -k 'gpu_compilers or forked_workers or further_blas'",
        ),
    ),
    "torch": Env(
        "3.11",
        "numpy torchdata tokenizers<1 polars pyarrow numba",
        f"{ORDERS} {INTERRUPTS} torch_loader thread_budget fork_hang recipes watch/test_torchrun.py",
        (
            f"torch_loader {ORDERS} {INTERRUPTS} fork_hang {QUICK} -k 'not any_shape'",
            "thread_budget/test_libraries.py recipes watch/test_torchrun.py",
        ),
        with_pip="torch==2.13.0",
    ),
    "ray": Env(
        "3.11",
        "tensorflow-cpu==2.18.1 ray[default,train]==2.61.0 scipy",
        f"{ORDERS} ray_workers recipes",
        (f"ray_workers recipes/test_task_limit.py {ORDERS} -k 'not (unpatch or trainer)'",),
    ),
    "tf1.15": Env(
        "3.7",
        "tensorflow==1.15.5 keras==2.2.4 h5py==2.10.0 protobuf<3.21",
        f"core strategy_pools thread_budget iterator_handles {KERAS} fork_hang heap_trim workers",
        (
            f"{PROOFS} iterator_handles/test_recovery.py keras_workers/test_workers.py fork_hang "
            f"strategy_pools workers/test_file_positions.py {WAYS_IN} {QUICK}",
        ),
    ),
    "tf2.3": Env("3.8", "tensorflow-cpu==2.3.4 protobuf<3.21", f"thread_budget {QUICK}", (OLD_INTERLEAVES,)),
    "tf2.4": Env("3.7", "tensorflow-cpu==2.4.4 protobuf<3.21", f"thread_budget {QUICK}", (OLD_INTERLEAVES,)),
    "tf2.5": Env(
        "3.8",
        "tensorflow-cpu==2.5.3 protobuf<3.21",
        f"core strategy_pools thread_budget iterator_handles {KERAS} {QUICK}",
        (
            OLD_INTERLEAVES,
            f"generator_leak strategy_pools core/test_registry.py {QUICK} "
            "-k 'not (every_way_in or subclasses or every_order)'",
        ),
    ),
    "tf2.9": Env(
        "3.9", "tensorflow-cpu==2.9.3 numpy<2", f"{WAYS_IN} strategy_pools", ("strategy_pools -k errno_9",)
    ),
    "tf2.14": Env(
        "3.10",
        "tensorflow-cpu==2.14.1 tensorflow-io==0.35.0 numpy<2",
        f"core s3_exit {QUICK}",
        ("s3_exit -k keeps_status",),
    ),
    "tf2.15": Env(
        "3.10",
        "tensorflow-cpu==2.15.0.post1",
        f"thread_budget/test_parity.py {KERAS} test_transparency.py",
        ("keras_workers keras_graph_leak -k 'stock_hangs or generator or of_the_users or dropped_models'",),
    ),
    "tf2.18": Env(
        "3.12",
        "tensorflow-cpu==2.18.1 tensorflow-io==0.37.1 boto3",
        f"s3_exit s3_filesystem {KERAS} {QUICK}",
        (f"s3_exit s3_filesystem/test_who_serves.py s3_filesystem/test_declarations.py {QUICK}",),
    ),
    "jax0.4": Env(
        "3.8", "jax==0.4.13 jaxlib==0.4.13", "thread_budget fork_hang", (f"{PROOFS} fork_hang {QUICK}",)
    ),
    "mxnet1.2": Env(
        "3.7",
        "mxnet==1.2.0",
        f"{WAYS_IN} mxnet_loader mxnet_import test_transparency.py",
        ("mxnet_loader -k 'test_autopatch or test_fault_is_on_stock or every_worker'",),
    ),
    "mxnet-py3.12": Env("3.12", "mxnet", "mxnet_import", ("mxnet_import -k fails_on_stock",)),
    "gluoncv": Env(
        "3.11",
        "mxnet gluoncv gluonnlp",
        "mxnet_import mxnet_loader -k 'toolkits or gluoncv'",
        ("mxnet_import mxnet_loader -k 'toolkits or gluoncv'",),
    ),
    "torch1.12": Env(
        "3.7",
        "torch==1.12.1 numpy",
        f"{ORDERS} torch_loader fork_hang",
        ("torch_loader fork_hang -k 'fault_on_stock or small_dev_shm or patched_workers or cannot_pause'",),
    ),
    # PyPI has it only with CUDA, which takes several gigabytes, so it is left to the full matrix.
    "torch2.16": Env(
        "3.11", "torch==2.16.0 numpy torchdata", f"{ORDERS} {INTERRUPTS} torch_loader fork_hang"
    ),
    "trainers": Env(
        "3.11", "numpy lightning transformers accelerate", f"torch_loader {SLOW}", with_pip="torch==2.13.0"
    ),
    "bare-py3.7": Env("3.7", "", "", ("core cli watch/test_report.py workers limits",)),
    "bare": Env("3.14", "", "", ("core cli watch workers limits keras_workers/test_pool_adapter.py",)),
}
TEST_TOOLS = "pytest pytest-xdist hypothesis py-spy threadpoolctl"
# The tests wait for servers and signals for about a third of their time.
AT_ONCE = min(6, (os.cpu_count() or 1) + 1)
# Compiling every module of every row would take minutes, and a simulated host's user cannot write bytecode.
IMPORT_FRAMEWORKS = """
import contextlib, safe_ml
safe_ml.patch(only="mxnet-import")
names = "pytest hypothesis.strategies boto3 tensorflow.keras.layers keras jax.numpy mxnet torch"
for name in (names + " ray.dashboard.agent ray.dashboard.head ray.train ray.cluster_utils").split():
    with contextlib.suppress(ImportError):
        __import__(name)
"""
# The examples that do not run in the main environment. The large ones run only when they are named.
DEMO_ENVIRONMENTS = {"strategy-pools": "tf2.9", "s3-filesystem": "tf2.18"}
LARGE_DEMO_ENVIRONMENTS = {"torch-loader": "torch", "fork-hang": "torch", "ray-workers": "ray"}


def environment(session, name, env=None):
    """Create or update one environment, with this checkout installed in it. Return its Python."""
    env = env or MATRIX[name]._replace(packages=f"{MATRIX[name].packages} {TEST_TOOLS} --editable .")
    folder = ENVS / f"env-{name}"
    python = folder / "bin" / "python"
    if not folder.exists():
        session.run("uv", "venv", "--quiet", "--python", env.python, folder)
    install = ["uv", "pip", "install", "--quiet", "--python", folder]
    if env.with_pip:
        session.run(*install, "pip")
        session.run(python, "-m", "pip", "install", "--no-compile", *env.with_pip.split(), silent=True)
    session.run(*install, *env.packages.split())
    return python


def pytest_command(python, arguments):
    """Each word of `arguments` that names something under tests/ or tests/fixes/ becomes its path."""
    words = []
    for word in shlex.split(arguments):
        paths = [folder / word for folder in (Path("tests"), Path("tests/fixes")) if (folder / word).exists()]
        words.append(str(paths[0]) if paths and words[-1:] != ["-k"] else word)
    return [str(python), "-m", "pytest", "-q", *words]


def compile_frameworks(python):
    subprocess.run([python, "-c", IMPORT_FRAMEWORKS], check=True, capture_output=True)


def use_moto(session):
    python = environment(session, "moto", Env("3.11", "moto[server]"))
    os.environ["MOTO_SERVER"] = str(python.with_name("moto_server"))


def run_tests(session, name, arguments):
    use_moto(session)
    python = environment(session, name)
    compile_frameworks(python)
    # By file, because the tests of one file share the scripts that they play.
    command = pytest_command(python, shlex.join(session.posargs) or arguments)
    session.run(*command, "-n", str(AT_ONCE), "--dist", "loadfile")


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
    run_tests(session, "main", QUICK)


@nox.session(python=False)
@nox.parametrize("name", list(MATRIX), ids=list(MATRIX))
def matrix(session, name):
    """Run all the tests that apply to one set of versions."""
    run_tests(session, name, MATRIX[name].full)


@nox.session(python=False)
def rows(session):
    """Run, in each row of the matrix or in those named, only what that row can tell."""
    use_moto(session)
    names = session.posargs or [name for name in MATRIX if MATRIX[name].news]
    # One at a time, because each install builds the S3 plugin in this checkout.
    pythons = {name: environment(session, name) for name in names}

    def passes(name, arguments):
        began, command = time.monotonic(), [*pytest_command(pythons[name], arguments), "-rfE"]
        done = subprocess.run(command, capture_output=True, text=True)
        heading = f"== {name}, in {time.monotonic() - began:.0f} s: {arguments}"
        print(heading, done.stdout + done.stderr, sep="\n", flush=True)
        return done.returncode == 0

    with ThreadPoolExecutor(AT_ONCE) as pool:
        list(pool.map(compile_frameworks, pythons.values()))
        runs = [(name, pool.submit(passes, name, each)) for name in names for each in MATRIX[name].news]
    failed = sorted({name for name, run in runs if not run.result()})
    if failed:
        session.error(f"failed in {', '.join(failed)}")


@nox.session(python=False)
def bench(session):
    """Run every benchmark, and print ratios to stock."""
    use_moto(session)
    names = ("main", "tf2.15", "newest", "torch")
    pythons = [f"--python={name}={environment(session, name)}" for name in names]
    session.run("uv", "pip", "install", "--quiet", "--python", ENVS / "env-torch", "spdl")
    for name in names:
        compile_frameworks(ENVS / f"env-{name}/bin/python")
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
