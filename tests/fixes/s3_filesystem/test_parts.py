"""The pieces that need no server."""

import ctypes
import signal
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safe_ml._core.fix import NotNeeded
from safe_ml._fixes import s3_exit, s3_filesystem
from safe_ml._fixes.s3_filesystem import abi, interrupts, uploads
from safe_ml._fixes.s3_filesystem.interrupts import deferring_interrupts
from tests.helpers import needs, run

MIB = 1 << 20


@given(size=st.integers(0, 5 << 40) | st.integers(0, 30 * MIB), part=st.integers(1, 8 << 30))
def test_parts_are_within_the_limits_of_s3(size, part):
    spans = uploads.split(range(size), part)
    assert [0, *(span.stop for span in spans)] == [*(span.start for span in spans), size]
    assert len(spans) <= 10_000 and all(len(span) <= 5 << 30 for span in spans)
    assert len(spans) <= 1 or all(len(span) >= 5 * MIB for span in spans)


@needs("tensorflow", since=(2, 14))
@pytest.mark.parametrize(
    "old, new",
    [
        ("TF_WRITABLE_FILE_OPS_ABI = 0", "TF_WRITABLE_FILE_OPS_ABI = 1"),
        ("  void (*delete_dir)", "  void (*added)(int);\n  void (*delete_dir)"),
        ("void (*append)(", "void (*append)(int flags, "),
        ("  char* scheme;", "  char* scheme;\n  int added;"),
    ],
)
def test_an_unknown_interface_is_refused(old, new):
    header = Path(find_spec("tensorflow").origin).parent.joinpath(abi._HEADER).read_text()
    abi.check_header(header)
    with pytest.raises(NotNeeded):
        abi.check_header(header.replace(old, new))


@pytest.mark.skipif(sys.version_info < (3, 9), reason="older than any TensorFlow that the fix serves")
def test_a_signal_that_is_pending_when_c_calls_back_is_not_lost():
    served = []
    function = ctypes.CFUNCTYPE(None, ctypes.c_int)
    callback = function(deferring_interrupts(served.append))

    def signal_then_call_back():
        # No Python code runs between the two.
        list(
            map(ctypes._CFuncPtr.__call__, [ctypes.PyDLL(None)["raise"], callback], [int(signal.SIGUSR1), 5])
        )

    previous, tracer = signal.signal(signal.SIGUSR1, signal.default_int_handler), sys.gettrace()
    try:
        with pytest.raises(KeyboardInterrupt):
            signal_then_call_back()
    finally:
        signal.signal(signal.SIGUSR1, previous)
        sys.settrace(tracer)
    assert set(served) == {(5,)}


def test_a_debugger_or_coverage_tool_outlives_an_interrupt():
    calls, interruptions = [], [KeyboardInterrupt()]

    def serve(_):
        if interruptions:
            raise interruptions.pop()

    def call_back():
        ctypes.CFUNCTYPE(None)(deferring_interrupts(serve))()

    def later():
        pass

    previous = sys.gettrace()
    sys.settrace(lambda frame, *_: calls.append(frame.f_code.co_name))
    try:
        with pytest.raises(KeyboardInterrupt):
            call_back()
        later()
    finally:
        sys.settrace(previous)
    assert "later" in calls


@pytest.mark.skipif(sys.version_info < (3, 11), reason="bytecode has no exception table")
@pytest.mark.parametrize(
    "body",
    [
        "pass",
        "x = f()\n try: f()\n except: pass",
        "for x in f():\n  try: f()\n  except: pass",
        f"try: {'f();' * 50}\n except: pass",
    ],
    ids=["no table", "code before the block", "values on the stack", "numbers of two bytes"],
)
def test_bytecode_of_another_shape_is_not_edited(body):
    names = {}
    exec(f"def entry():\n {body}", names)
    with pytest.raises(NotNeeded, match="bytecode"):
        interrupts._with_try_from_the_top(names["entry"].__code__)


@pytest.mark.skipif(sys.version_info < (3, 9), reason="older than any TensorFlow that the fix serves")
@pytest.mark.parametrize("drop", ["_clear", "_run_exitfuncs"])
def test_the_care_at_exit_waits_for_the_real_exit(drop):
    script = f"""
        import atexit
        from safe_ml._fixes.s3_filesystem.lifetimes import _AfterExitHandlers

        atexit.register(_AfterExitHandlers(lambda: print("care")))
        atexit.{drop}()
        atexit.register(print, "handler")
        print("DONE")
    """
    assert run(script).assert_clean().stdout.split() == ["DONE", "handler", "care"]


@pytest.mark.parametrize(
    "tensorflow, others, at_risk, has_obstacle",
    [
        ((2, 22), {"tensorflow_io": (0, 37, 1), "boto3": (1,)}, {"s3-filesystem"}, False),
        ((2, 22), {"tensorflow_io": (0, 37, 1)}, set(), True),
        ((2, 22), {"boto3": (1,)}, {"s3-filesystem"}, False),
        ((2, 22), {}, set(), False),
        ((2, 16), {"tensorflow_io": (0, 37, 1), "boto3": (1,)}, {"s3-exit"}, False),
        ((), {"boto3": (1,)}, set(), False),
    ],
)
def test_what_doctor_is_told(tensorflow, others, at_risk, has_obstacle):
    versions, fixes = {"tensorflow": tensorflow, **others}, (s3_exit.FIX, s3_filesystem.FIX)
    assert {fix.name for fix in fixes if fix.risk(versions)} == at_risk
    remedies = [fix.obstacle(versions)[1] for fix in fixes if fix.obstacle(versions)]
    assert ["pip install boto3" in remedy for remedy in remedies] == [True] * has_obstacle
