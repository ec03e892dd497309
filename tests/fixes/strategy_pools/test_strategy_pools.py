import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.helpers import AUTOPATCH, needs, record_proof, run, version
from tools.ports import free_addresses

CASES = Path(__file__).parent / "cases"
ERRNO_9 = "OSError: [Errno 9] Bad file descriptor"
keeps_pools = needs("tensorflow", since=(2, 5), before=(2, 10))


@keeps_pools
@pytest.mark.skipif(sys.version_info < (3, 8), reason="Pool has no __del__ before Python 3.8")
@pytest.mark.parametrize("case", ["mirrored_exit", "mirrored_custom_ops_exit", "multiworker_single_exit"])
def test_no_errno_9_at_exit(case):
    script = CASES / f"{case}.py"
    assert ERRNO_9 in run(script).stderr
    run(script, first=AUTOPATCH).assert_clean()
    record_proof("strategy-pools")


@keeps_pools
@pytest.mark.parametrize(
    "old, new",
    [
        ("import tensorflow as tf", "import safe_ml.tensorflow as tf"),
        ("import tensorflow as tf", f"import tensorflow as tf\n{AUTOPATCH}"),
        ("    with strategy.scope():", f"    {AUTOPATCH}\n    with strategy.scope():"),
        ("tf.distribute.MirroredStrategy", "__import__('safe_ml').SafeMirroredStrategy"),
    ],
    ids=["swapped import", "patch after import", "patch after the strategy", "subclass"],
)
def test_every_way_in_removes_errno_9(old, new):
    source = (CASES / "mirrored_exit.py").read_text()
    assert old in source
    run(source.replace(old, new)).assert_clean()


@keeps_pools
def test_no_pool_outlives_any_kind_of_strategy():
    def left_open(first):
        lines = run(CASES / "every_kind.py", first=first).stdout.splitlines()
        assert lines[-1] == "DONE"
        return [int(line.split()[-1]) for line in lines[:-1]]

    assert all(left_open(""))
    assert left_open(AUTOPATCH) == [0] * 7


@needs("tensorflow", since=(2, 10))
def test_failed_all_reduce_leaves_no_threads():
    stock = run(CASES / "failed_reduce_exit.py")
    assert re.search(r"^extra threads: [1-9]", stock.stdout, re.MULTILINE), stock
    run(CASES / "failed_reduce_exit.py", first=AUTOPATCH).assert_clean()
    record_proof("strategy-pools")


@needs("tensorflow", before=(2,))
def test_stays_out_where_no_pool_is_opened():
    script = """
        import safe_ml.tensorflow as tf
        import safe_ml
        assert safe_ml.status()["strategy-pools"].state == "not needed"
        with safe_ml.SafeMirroredStrategy(["CPU:0"]) as strategy:
            assert strategy.num_replicas_in_sync == 1
        safe_ml.SafeMultiWorkerMirroredStrategy().close()
        print("DONE")
    """
    run(script).assert_clean()


@needs("tensorflow", since=(2, 5))
def test_subclasses_close_copy_and_fit():
    run(CASES / "subclasses.py").assert_clean()


def run_cluster(folder, kind, first=""):
    addresses = free_addresses(2)

    def worker(index):
        config = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}
        env = {"TF_CONFIG": json.dumps(config)}
        return run(CASES / "cluster_worker.py", kind, folder, first=first, env=env)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(worker, range(2)))


@pytest.mark.slow
@needs("tensorflow", since=(2, 5))
def test_two_workers_end_cleanly_with_stocks_weights(tmp_path):
    stock = run_cluster(tmp_path, "stock")
    assert "weights" in stock[0].stdout, stock[0]
    if version("tensorflow")[:2] == (2, 9):
        assert any(ERRNO_9 in worker.stderr for worker in stock)
    for worker in run_cluster(tmp_path, "stock", AUTOPATCH) + run_cluster(tmp_path, "subclass"):
        assert worker.assert_clean().stdout == stock[0].stdout
