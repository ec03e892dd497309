"""thread-budget on the real frameworks. The 128 CPUs are simulated; the task limits are the kernel's."""

import json
import os
import re
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.helpers import AUTOPATCH, needs, record_proof, run
from tests.scenarios import names, play
from tools.big_host import big_host, can_simulate
from tools.ports import free_ports

CASES = Path(__file__).parent / "cases"
QUOTA = {"SLURM_CPUS_PER_TASK": 2}
# How many copies of OpenBLAS load depends on whether SciPy is installed.
NO_BLAS_POOL = {"OPENBLAS_NUM_THREADS": 1}
COUNT = "import os\ndef threads(): return len(os.listdir('/proc/self/task'))\n"
ROUTES = [
    *("eager", "as_numpy_iterator", "reduce", "reduce_inside_map", "distributed", "save"),
    *("function_argument", "function_capture", "function_body"),
    *("initializable", "from_structure", "one_shot"),
]

pytestmark = pytest.mark.skipif(not can_simulate(), reason="needs Linux and a C compiler")
tensorflow = needs("tensorflow", since=(2, 3))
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
        pytest.param("tfrecord_fit", 500, marks=tensorflow),
        pytest.param("many_iterators", 400, marks=[private_pools, slow]),
        pytest.param("keras_fit", 64, marks=[tensorflow, slow]),
        pytest.param("parallel_interleave", 200, marks=[needs("tensorflow", since=(2, 3), before=(2, 6))]),
        pytest.param("jax_jit", 50, marks=needs("jax")),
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
        Dataset = tf.data.Dataset
        data = Dataset.range(300).interleave(lambda k: Dataset.range(k, k + 2), num_parallel_calls=-1)
        item = data.map(lambda x: x + 1, 2).batch(130).make_one_shot_iterator().get_next()
        with tf.Session() as session:
            assert list(session.run(item)) == [*range(1, 129), 2, 3]
        print("DONE")
    """
    assert_aborts(stock(script, tasks=200))
    patched(script, tasks=120).assert_clean()


@needs("tensorflow", before=(2, 4))
def test_seeds_in_a_graph_equal_stocks_after_a_resized_interleave():
    expected = stock(CASES / "graph_seeds.py").assert_clean().stdout
    outcome = patched(CASES / "graph_seeds.py", tasks=100).assert_clean()
    assert "runs sequentially" in outcome.stderr and outcome.stdout == expected


@slow
@private_pools
def test_separate_jobs_started_together_share_one_limit():
    host = big_host(tasks=256)
    with ThreadPoolExecutor(4) as pool:
        jobs = pool.map(
            lambda _: run(CASES / "parallel_interleave.py", first=AUTOPATCH, prefix=host, timeout=400),
            range(4),
        )
    assert len({job.assert_clean().stdout for job in jobs}) == 1


@slow
@private_pools
@pytest.mark.parametrize("count, how, tasks", [(8, "fork", 512), (8, "in_turn", 512), (3, "spawn", 150)])
def test_children_share_one_limit(count, how, tasks):
    patched(CASES / "siblings.py", count, how, tasks=tasks, timeout=400).assert_clean()


@slow
@private_pools
def test_two_workers_of_one_strategy_share_one_limit():
    script = """
        import json, os, sys
        os.environ["TF_CONFIG"] = json.dumps(
            {"cluster": {"worker": sys.argv[2:]}, "task": {"type": "worker", "index": int(sys.argv[1])}}
        )
        import tensorflow as tf
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        assert strategy.reduce("SUM", strategy.run(lambda: tf.constant(1.0)), axis=None) == 2
        print("DONE")
    """
    host, workers = big_host(tasks=300), [f"127.0.0.1:{port}" for port in free_ports(2)]
    with ThreadPoolExecutor(2) as pool:
        for job in pool.map(lambda k: run(script, k, *workers, first=AUTOPATCH, prefix=host), range(2)):
            assert job.status == 0 and "DONE" in job.stdout, job


@slow
@pytest.mark.parametrize(
    "jobs, tasks",
    [
        pytest.param(
            "glob freeze export_and_convert snapshot save_and_load elements parallel_reads",
            120,
            marks=tensorflow,
        ),
        pytest.param("csv xla", 80, marks=private_pools),
        pytest.param("server data_service", 200, marks=private_pools),
        pytest.param("parameter_servers", 300, marks=private_pools),
    ],
)
def test_calls_that_start_pools_of_their_own(jobs, tasks):
    env = {"PORTS": ",".join(map(str, free_ports(2)))}
    results = play(CASES / "pools.py", *jobs.split(), prefix=big_host(tasks=tasks), env=env)
    assert all(0 < results[job] <= tasks for job in jobs.split())
    assert "thread-budget failed" not in results.stderr


@slow
@private_pools
@pytest.mark.parametrize("cpus", [8, 128])
def test_doctors_estimate_of_stocks_threads_is_near_the_real_peak(cpus):
    outcome = run(CASES / "tfrecord_fit.py", prefix=big_host(cpus)).assert_clean()
    peak = int(re.search(r"peak threads (\d+)", outcome.stdout).group(1))
    doctor = run("from safe_ml._cli import main; main()", "doctor", "--json", prefix=big_host(cpus))
    assert 0.9 * peak <= json.loads(doctor.stdout)["stock_threads"] <= 1.15 * peak


@private_pools
def test_a_cpu_limit_shrinks_only_what_never_waits_and_children_see_none_of_it():
    script = """
        import subprocess

        def seen_by_children():
            inherited = subprocess.check_output(["env"], text=True).splitlines()
            return sorted(line for line in [*inherited, *os.environ] if "THREADS" in line or "NPROC" in line)

        before = seen_by_children()
        import safe_ml, tensorflow as tf
        assert threads() <= 4
        tf.constant(1) + 1
        assert 128 < threads() < 128 + 10
        dataset = tf.data.Dataset.range(3)
        assert safe_ml.limit_threads(dataset) is dataset
        iterator = iter(dataset)
        assert threads() > 2 * 128
        assert seen_by_children() == before
        assert "the intra-op pool: 2 threads instead of 128" in safe_ml.status()["thread-budget"].detail
        print("DONE")
    """
    patched(script, first=COUNT + AUTOPATCH, env=QUOTA).assert_clean()


@private_pools
def test_every_route_to_an_iterator():
    lines = patched(CASES / "routes.py", *ROUTES, tasks=100).assert_clean().stdout.splitlines()
    peaks = dict(line.split() for line in lines[:-1])
    assert list(peaks) == ROUTES
    assert all(0 < int(peak) < 100 for peak in peaks.values()), peaks


@slow
@tensorflow
def test_order_equals_stocks_however_far_an_interleave_shrinks():
    expected = stock(CASES / "orders.py").assert_clean().stdout
    for tasks in (64, 200):
        outcome = patched(CASES / "orders.py", tasks=tasks).assert_clean()
        assert outcome.stdout == expected
        assert "the order differs from there on" in outcome.stderr


@slow
@private_pools
def test_limit_threads_alone_keeps_order_and_patches_nothing():
    small = dict.fromkeys(["OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"], 2)
    expected = stock(CASES / "orders.py", "explicit").assert_clean().stdout
    assert_aborts(stock(CASES / "orders.py", tasks=120, env=small))
    assert stock(CASES / "orders.py", "explicit", tasks=120, env=small).assert_clean().stdout == expected
    assert patched(CASES / "orders.py", "explicit", tasks=120).assert_clean().stdout == expected


@slow
@private_pools
@pytest.mark.parametrize("writer, reader", [(200, 0), (0, 200)], ids=["patched to stock", "stock to patched"])
def test_stored_data_and_positions_pass_between_stock_and_patched(writer, reader):
    # Not tmp_path, which the simulated host's user may not enter.
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        for mode, tasks in (("write", writer), ("read", reader)):
            (patched if tasks else stock)(CASES / "stored.py", mode, folder, tasks=tasks).assert_clean()


@tensorflow
@pytest.mark.parametrize(
    "tasks, env",
    [
        pytest.param(120, {"CALLS": 8}, id="a limit that stock does not fit"),
        pytest.param(700, {"CALLS": 40}, id="a limit that stock fits", marks=slow),
        pytest.param(0, {"CALLS": 40, **QUOTA}, id="a CPU limit", marks=slow),
    ],
)
def test_calls_that_wait_for_each_other_keep_their_concurrency(tasks, env):
    script = CASES / "waiting.py"
    results = play(script, *names(script), prefix=big_host(tasks=tasks), env=env)
    assert "safe_ml:" not in results.assert_clean().stderr


@slow
@private_pools
def test_an_overestimate_takes_no_calls_from_a_pipeline_that_stock_just_fits():
    script = """
        import threading
        import tensorflow as tf

        Dataset, barrier = tf.data.Dataset, threading.Barrier(100, timeout=60)

        def meet(x):
            barrier.wait()
            return x

        def source(_):
            return Dataset.range(100).map(lambda x: tf.numpy_function(meet, [x], tf.int64), 100)

        # It could open 80 inputs, each with a thread, but there is only one.
        assert len(list(Dataset.range(1).filter(lambda _: True).interleave(source, 80))) == 100
        print("DONE")
    """
    for attempt in (stock, patched):
        attempt(script, tasks=427, env=NO_BLAS_POOL).assert_clean()


@slow
@private_pools
def test_a_checkpoint_of_a_sequential_interleave_loads_once_the_calls_are_dropped():
    script = """
        import tempfile
        import tensorflow as tf

        Dataset = tf.data.Dataset

        def nested(**sizes):
            def inner(k):
                return Dataset.range(k, k + 999).interleave(lambda j: Dataset.range(j, j + 2), **sizes)

            return iter(Dataset.range(2).interleave(inner, 2))

        with tempfile.TemporaryDirectory() as folder:
            written = nested(num_parallel_calls=128)
            for _ in range(300):
                next(written)
            tf.train.Checkpoint(position=written).write(folder + "/position")
            rest = [int(x) for x in written]
            restored = nested(cycle_length=128)
            tf.train.Checkpoint(position=restored).read(folder + "/position").assert_consumed()
            assert [int(x) for x in restored] == rest
        print("DONE")
    """
    assert "128 does not fit the thread limit, so it runs" in patched(script, tasks=200).assert_clean().stderr


@slow
@private_pools
def test_checkpoints_load_whichever_interleaves_were_sequential():
    script = CASES / "checkpoints.py"
    results = play(script, *names(script), prefix=big_host(tasks=200)).assert_clean()
    assert results.stderr.count("changed between parallel and sequential") == 6, results


@slow
@private_pools
def test_only_a_certain_minimum_is_refused():
    script = """
        import tempfile
        import tensorflow as tf

        with tempfile.NamedTemporaryFile("w") as file:
            print("line", file=file, flush=True)
            names = tf.data.Dataset.from_tensor_slices([file.name] * 4).filter(lambda _: True)
            assert len(list(tf.data.TextLineDataset(names, num_parallel_reads=64))) == 4

        def rows():
            yield from endless

        endless = tf.data.Dataset.from_generator(rows, tf.int32)
        try:
            next(iter(endless))
        except tf.errors.UnknownError as error:
            assert "one more tf.data iterator needs at least" in str(error)
            print("DONE")
    """
    outcome = run(script, first=AUTOPATCH, prefix=big_host(16, 100), timeout=400)
    assert outcome.status == 0 and "DONE" in outcome.stdout, outcome


@slow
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


@slow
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


@slow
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
@pytest.mark.parametrize("later", ["numpy", pytest.param("scipy.linalg", marks=needs("scipy"))])
def test_blas_is_sized_whenever_it_loads_and_children_never_see_how(later):
    script = f"""
        import ctypes, subprocess
        import numpy, safe_ml, threadpoolctl
        import {later}
        assert {{library["num_threads"] for library in threadpoolctl.threadpool_info()}} == {{2}}
        assert "OMP_NUM_THREADS" not in subprocess.check_output(["env"], text=True) + str(os.environ)
        safe_ml.unpatch()
        assert not hasattr(ctypes.CDLL.__init__, "__wrapped__")
        print("DONE")
    """
    patched(script, first=COUNT + AUTOPATCH, env=QUOTA).assert_clean()


@needs("numpy")
@pytest.mark.parametrize("setter", ["os.environ.__setitem__", "os.putenv"])
def test_a_variable_that_the_user_sets_after_the_patch_wins_and_stays(setter):
    script = f"""
        import os, subprocess
        {setter}("OMP_NUM_THREADS", "5")
        import numpy, threadpoolctl
        assert {{library["num_threads"] for library in threadpoolctl.threadpool_info()}} == {{5}}
        assert subprocess.check_output(["printenv", "OMP_NUM_THREADS"]) == b"5\\n"
        print("DONE")
    """
    patched(script, env=QUOTA).assert_clean()


@needs("mxnet")
def test_the_swapped_import_of_mxnet():
    work = "assert mx.nd.dot(mx.nd.ones((300, 300)) * 2, mx.nd.ones((300, 300)))[0, 0] == 600\nprint('DONE')"
    dead = stock("import mxnet as mx\n" + work, tasks=50)
    assert re.search("pthread_create failed|Thread creation failed", dead.stderr), dead
    stock("import safe_ml.mxnet as mx\n" + work, tasks=50).assert_clean()


@needs("torch")
@pytest.mark.parametrize(
    "tasks, env, size",
    [(0, {"SAFE_ML_CPUS": 1}, 1), (6, {}, 1), (0, {"SAFE_ML_CPUS": 1, "OMP_NUM_THREADS": 2}, 2)],
    ids=["CPU limit", "task limit", "the variable that torchrun sets wins"],
)
def test_pytorchs_pool(tasks, env, size):
    script = """
        import threading, torch
        sizes = [torch.get_num_threads()]
        other = threading.Thread(target=lambda: sizes.append(torch.get_num_threads()))
        other.start(), other.join()
        assert (torch.ones(500, 500) @ torch.ones(500, 500)).sum() == 500**3
        print(*sizes, "DONE")
    """
    assert patched(script, tasks=tasks, env=env).assert_clean().stdout == f"{size} {size} DONE\n"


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
    assert_aborts(patched(CASES / "keras_fit.py", first=limit, env=NO_BLAS_POOL))
    patched(CASES / "keras_fit.py", first=limit + AUTOPATCH).assert_clean()
