import re
from pathlib import Path

import pytest

from safe_ml._fixes.iterator_handles import FIX
from tests.helpers import AUTOPATCH, ROOT, needs, record_proof, run
from tests.scenarios import search_path

pytestmark = needs("tensorflow")
EXAMPLE = ROOT / "examples" / "iterator_handles.py"
SURVIVED = "sessions: 2, training: [0, 1, 2, 3, 4, 5], validation: [100, 101, 102, 103, 104, 105]"


def assert_survives(outcome):
    assert outcome.status == 0 and outcome.stdout.splitlines()[-1:] == [SURVIVED], repr(outcome)
    assert "safe_ml" not in outcome.stderr, repr(outcome)


def test_the_example_fails_on_stock_and_keeps_its_positions_when_patched():
    stock = run(EXAMPLE)
    assert stock.status == 1 and "NotFoundError" in stock.stderr, repr(stock)
    assert any(re.search(FIX.symptoms[0].pattern, line) for line in stock.stderr.splitlines()), repr(stock)
    assert_survives(run(EXAMPLE, first=AUTOPATCH))
    record_proof("iterator-handles")


def test_the_swapped_import():
    source = EXAMPLE.read_text()
    swapped = source.replace("import tensorflow as tf", "import safe_ml.tensorflow as tf")
    assert swapped != source
    assert_survives(run(swapped))


@pytest.mark.slow
def test_patching_after_tensorflow_is_imported():
    assert_survives(run(EXAMPLE, first="import tensorflow; tensorflow.compat.v1.train\n" + AUTOPATCH))


@pytest.mark.slow
def test_an_unclosed_session_is_released_at_exit_but_not_by_a_forked_child():
    script = """
        import atexit, os, sys

        # Registered first, so it runs last.
        atexit.register(lambda: print("at exit", os.getpid() == parent and exists(target, handle), "DONE"))

        import safe_ml.autopatch
        from jobs import Job, exists, numbers, v1
        from tools.ports import free_addresses

        v1.disable_eager_execution()
        parent = os.getpid()
        target = v1.train.Server({"worker": free_addresses(1)}).target
        source, job = numbers(), Job()
        handle = job.open(target).start(source)
        if os.fork() == 0:
            job.raw._safe_ml_recovery.release()
            os._exit(0)
        os.wait()
        print("after the fork", exists(target, handle))
    """
    outcome = run(
        script, env={"PYTHONPATH": search_path(Path(__file__).parent / "cases" / "jobs.py")}
    ).assert_clean()
    assert outcome.stdout.splitlines()[-2:] == ["after the fork True", "at exit False DONE"], repr(outcome)
