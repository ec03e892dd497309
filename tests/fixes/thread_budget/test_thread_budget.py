"""thread-budget on the real frameworks. The 128 CPUs are simulated; the task limits are the kernel's."""

import os
import re
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.helpers import AUTOPATCH, needs, record_proof, run
from tools.big_host import big_host, can_simulate

CASES = Path(__file__).parent / "cases"
QUOTA = {"SLURM_CPUS_PER_TASK": 2}
COUNT = "import os\ndef threads(): return len(os.listdir('/proc/self/task'))\n"
ROUTES = [
    *("eager", "as_numpy_iterator", "reduce", "reduce_inside_map", "distributed", "save"),
    *("function_argument", "function_capture", "function_body"),
    *("initializable", "from_structure", "one_shot"),
]

pytestmark = pytest.mark.skipif(not can_simulate(), reason="needs Linux and a C compiler")
tensorflow = needs("tensorflow", since=(2, 5))
private_pools = needs("tensorflow", since=(2, 6))
slow = pytest.mark.slow


def patched(script, *args, tasks=0, first=AUTOPATCH, **options):
    return run(script, *args, first=first, prefix=big_host(tasks=tasks), **options)


def stock(script, *args, tasks=0, **options):
    return patched(script, *args, tasks=tasks, first="", **options)


def assert_aborts(outcome):
    # TensorFlow 2.5 and older let std::thread's exception end the process.
    assert outcome.status == -signal.SIGABRT, outcome
    assert re.search("pthread_create|Resource temporarily unavailable", outcome.stderr), outcome


@pytest.mark.parametrize(
    "case, tasks",
    [
        pytest.param("keras_fit", 400, marks=private_pools),
        pytest.param("many_iterators", 400, marks=private_pools),
        pytest.param("keras_fit", 64, marks=[tensorflow, slow]),
        pytest.param("parallel_interleave", 200, marks=[tensorflow, slow]),
        pytest.param("jax_jit", 200, marks=needs("jax")),
    ],
)
def test_finishes_silently_where_stock_dies(case, tasks):
    dead = stock(CASES / f"{case}.py", tasks=tasks)
    assert dead.status != 0 and re.search("pthread_create|temporarily unavailable", dead.stderr), dead
    assert "safe_ml:" not in patched(CASES / f"{case}.py", tasks=tasks).assert_clean().stderr
    record_proof("thread-budget")


@needs("tensorflow", before=(2,))
def test_sessions_of_tensorflow_1():
    script = """
        import tensorflow as tf
        item = tf.data.Dataset.range(4).map(lambda x: x + 1, 2).make_one_shot_iterator().get_next()
        with tf.Session() as session:
            assert session.run(item) == 1
        print("DONE")
    """
    assert_aborts(stock(script, tasks=200))
    patched(script, tasks=200).assert_clean()


@slow
@tensorflow
def test_four_jobs_started_together_share_one_limit():
    host = big_host(tasks=512)
    with ThreadPoolExecutor(4) as pool:
        jobs = pool.map(
            lambda _: run(CASES / "keras_fit.py", first=AUTOPATCH, prefix=host, timeout=400), range(4)
        )
    for job in jobs:
        job.assert_clean()


@private_pools
def test_a_fit_under_a_cpu_quota_peaks_at_40_threads():
    outcome = patched(CASES / "keras_fit.py", env=QUOTA).assert_clean()
    assert int(re.search(r"peak threads (\d+)", outcome.stdout).group(1)) <= 40


@private_pools
@pytest.mark.parametrize("tasks, env", [(0, QUOTA), pytest.param(100, {}, marks=slow)])
def test_every_route_to_an_iterator(tasks, env):
    lines = patched(CASES / "routes.py", *ROUTES, tasks=tasks, env=env).assert_clean().stdout.splitlines()
    peaks = dict(line.split() for line in lines[:-1])
    assert list(peaks) == ROUTES
    assert all(0 < int(peak) < 100 for peak in peaks.values()), peaks


@tensorflow
def test_order_equals_stocks_however_far_an_interleave_shrinks():
    expected = stock(CASES / "orders.py").assert_clean().stdout
    for tasks in (64, 200):
        outcome = patched(CASES / "orders.py", tasks=tasks).assert_clean()
        assert outcome.stdout == expected
        assert "runs sequentially, in the same order" in outcome.stderr


@slow
@private_pools
def test_limit_threads_alone_keeps_order_and_patches_nothing():
    small = dict.fromkeys(["OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"], 2)
    expected = stock(CASES / "orders.py", "explicit").assert_clean().stdout
    assert_aborts(stock(CASES / "orders.py", tasks=120, env=small))
    assert stock(CASES / "orders.py", "explicit", tasks=120, env=small).assert_clean().stdout == expected
    assert patched(CASES / "orders.py", "explicit", tasks=120).assert_clean().stdout == expected


@slow
@tensorflow
@pytest.mark.parametrize("writer, reader", [(200, 0), (0, 200)], ids=["patched to stock", "stock to patched"])
def test_stored_data_and_positions_pass_between_stock_and_patched(writer, reader):
    # Not tmp_path, which the simulated host's user may not enter.
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        for mode, tasks in (("write", writer), ("read", reader)):
            (patched if tasks else stock)(CASES / "stored.py", mode, folder, tasks=tasks).assert_clean()


@private_pools
@pytest.mark.parametrize("tasks, env", [(0, QUOTA), pytest.param(80, {}, marks=slow)])
def test_waiting_calls_keep_their_concurrency_and_nested_ones_finish(tasks, env):
    stderr = patched(CASES / "waiting.py", tasks=tasks, env=env).assert_clean().stderr
    assert stderr.count("nested py_function calls hold every inter-op thread") <= 1


@private_pools
def test_pools_shrink_then_raise_then_grow_back():
    script = """
        import time
        import tensorflow as tf

        def pool_of(iterators):
            before = threads()
            iterators.append(iter(tf.data.Dataset.range(9).prefetch(1)))
            size = threads() - before
            next(iterators[-1])
            return size

        live = [iter(tf.data.Dataset.range(1))]
        at_rest = threads()
        sizes = []
        try:
            while True:
                sizes.append(pool_of(live))
        except RuntimeError as error:
            print(error)
        assert len(sizes) > 30 and sizes[-1] < sizes[0] - 1, sizes
        assert all(int(next(iterator)) == 1 for iterator in live[1:])
        del live[1:]
        while threads() > at_rest + 2:
            time.sleep(0.05)
        assert pool_of(live) >= sizes[0] - 1
        print("DONE")
    """
    outcome = patched(script, tasks=200, first=COUNT + AUTOPATCH).assert_clean()
    assert "RLIMIT_NPROC" in outcome.stdout and "ulimit -u" in outcome.stdout


@pytest.mark.parametrize(
    "script",
    [
        pytest.param("import tensorflow as tf; tf.constant(1) + 1", marks=tensorflow),
        pytest.param("import tensorflow as tf; tf.compat.v1.Session()", marks=[needs("tensorflow"), slow]),
        pytest.param("import jax; jax.devices()", marks=needs("jax")),
    ],
)
def test_a_hopeless_limit_raises_before_the_abort(script):
    outcome = patched(script, tasks=4)
    assert outcome.status == 1
    assert re.search("RuntimeError: safe_ml: .* RLIMIT_NPROC .* ulimit -u", outcome.stderr), outcome


@private_pools
def test_explicit_settings_win_with_a_warning_if_they_cannot_fit():
    script = """
        import tensorflow as tf
        import safe_ml

        tf.config.threading.set_intra_op_parallelism_threads(50)
        tf.constant(1) + 1
        assert os.environ["TF_NUM_INTEROP_THREADS"] == "3" and 50 < threads() < 70

        def with_pool(size):
            options = tf.data.Options()
            options.threading.private_threadpool_size = size
            return tf.data.Dataset.range(3).with_options(options).map(lambda x: x + 1)

        dataset = with_pool(40)
        assert safe_ml.limit_threads(dataset) is dataset
        for make in (iter, tf.function(lambda argument: iter(argument))):
            before = threads()
            kept = globals()[make] = make(dataset)
            assert threads() - before >= 40
        with tf.Graph().as_default():
            tf.compat.v1.data.make_initializable_iterator(with_pool(500))
        print("DONE")
    """
    env = {"TF_NUM_INTEROP_THREADS": 3, "OMP_NUM_THREADS": 1}
    stderr = patched(script, tasks=200, first=COUNT + AUTOPATCH, env=env).assert_clean().stderr
    assert stderr.count("safe_ml: ") == 1 and "private_threadpool_size=500 asks for 500 threads" in stderr


@private_pools
def test_with_no_limit_nothing_changes():
    script = """
        import os
        before = dict(os.environ)
        import tensorflow as tf, safe_ml
        dataset = tf.data.Dataset.range(3)
        assert safe_ml.limit_threads(dataset) is dataset
        assert not [name for name in set(os.environ) - set(before) if "THREADS" in name]
        tf.constant(1) + 1
        running = threads()
        iterator = iter(dataset)
        assert threads() - running >= 4
        print("DONE")
    """
    run(script, first=COUNT + AUTOPATCH, prefix=big_host(cpus=4)).assert_clean()


@slow
@private_pools
def test_a_late_patch_says_what_it_cannot_resize_and_resizes_the_rest():
    script = f"""
        import tensorflow as tf, threadpoolctl
        dataset = tf.data.Dataset.range(3)
        {AUTOPATCH}
        assert all(library["num_threads"] < 16 for library in threadpoolctl.threadpool_info())
        iterators = [iter(dataset) for _ in range(5)]
        print("DONE")
    """
    stderr = stock(script, tasks=600).assert_clean().stderr
    assert "too late to shrink OpenBLAS" in stderr and "too late to shrink TensorFlow's intra-op" in stderr
    assert "safe-ml run" in stderr


@needs("numpy")
def test_blas_is_sized_children_decide_anew_and_unpatch_restores():
    script = """
        import os, subprocess, sys
        import numpy, safe_ml
        numpy.ones((300, 300)) @ numpy.ones((300, 300))
        assert threads() <= 2
        child = "import safe_ml.autopatch, numpy, os; print(os.environ['OMP_NUM_THREADS'])"
        subprocess.run([sys.executable, "-c", child], env=dict(os.environ, SLURM_CPUS_PER_TASK="5"))
        safe_ml.unpatch()
        assert not [name for name in os.environ if "OMP_NUM_THREADS" in name]
        print("DONE")
    """
    assert patched(script, first=COUNT + AUTOPATCH, env=QUOTA).assert_clean().stdout == "5\nDONE\n"


@slow
@needs("tensorflow-io")
@needs("tensorflow", before=(2, 18))
def test_s3_executor_fits(s3):
    script = """
        import tensorflow as tf, tensorflow_io
        tf.constant(1)
        before = threads()
        tf.io.write_file("s3://bucket/small", "text")
        assert tf.io.read_file("s3://bucket/small") == "text"
        print(threads() - before)
        print("DONE")
    """
    assert int(run(script, first=COUNT, env=s3).stdout.split()[0]) >= 25
    assert (
        int(patched(script, tasks=40, first=COUNT + AUTOPATCH, env=s3).assert_clean().stdout.split()[0]) < 8
    )


@slow
@private_pools
def test_address_space_limit():
    limit = "import resource; resource.setrlimit(resource.RLIMIT_AS, (6 << 30, 6 << 30))\n"
    assert_aborts(patched(CASES / "keras_fit.py", first=limit))
    patched(CASES / "keras_fit.py", first=limit + AUTOPATCH).assert_clean()
