import re
from pathlib import Path

import pytest

from safe_ml._fixes.fork_hang import FIX
from tests.helpers import AUTOPATCH, needs, record_proof, run
from tests.scenarios import play_once

CHILDREN = Path(__file__).parent / "cases" / "children.py"
each_framework = pytest.mark.parametrize(
    "framework", [pytest.param(name, marks=needs(name)) for name in ("tensorflow", "jax")]
)


@each_framework
def test_a_stuck_child_ends_with_the_cause_and_the_remedy(framework):
    for name, (status, errors) in play_once(CHILDREN, framework)[framework]["stuck"].items():
        assert status == 1 and re.search(FIX.symptoms[0].pattern, errors), (name, status, errors)
        assert 'get_context("spawn")' in errors and "script.py" in errors, (name, errors)
        assert f"after {framework} had" in errors.lower()


@each_framework
def test_a_child_that_works_on_stock_works_and_prints_nothing(framework):
    healthy = play_once(CHILDREN, framework)[framework]["healthy"]
    assert healthy and healthy == {name: [0, ""] for name in healthy}


@each_framework
@pytest.mark.slow
def test_on_stock_the_same_children_hang_in_silence(framework):
    stock = play_once(CHILDREN, framework, first="")[framework]["stuck"]
    patched = play_once(CHILDREN, framework)[framework]["stuck"]
    assert {name: status for name, (status, _) in stock.items()} == dict.fromkeys(patched)
    assert all(status == 1 for status, _ in patched.values())
    record_proof("fork-hang")


@needs("tensorflow")
@pytest.mark.slow
def test_only_a_child_of_a_started_runtime_is_watched_and_it_can_still_exit():
    script = """
        import os, sys, threading
        import safe_ml, tensorflow as tf
        from tensorflow.python.eager import execute

        tf.compat.v1.enable_eager_execution()
        runtime = getattr(execute, "pywrap_tfe", None) or execute.pywrap_tensorflow
        stock = runtime.TFE_Py_Execute

        def is_armed_in_a_child():
            if os.fork() == 0:
                os._exit(runtime.TFE_Py_Execute is not stock)
            return os.wait()[1] != 0

        def fork_and_return():
            if os.fork() == 0:
                tf.constant(1) + 1  # The child ends when this, its only thread, does.

        assert not is_armed_in_a_child()
        tf.constant(1) + 1
        assert is_armed_in_a_child() and runtime.TFE_Py_Execute is stock
        thread = threading.Thread(target=fork_and_return)
        thread.start()
        thread.join()
        os.wait()
        safe_ml.unpatch()
        assert not is_armed_in_a_child()
        print("DONE")
    """
    run(script, first=AUTOPATCH).assert_clean()
