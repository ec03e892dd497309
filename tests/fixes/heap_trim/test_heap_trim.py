import platform
from pathlib import Path

import pytest

from tests.helpers import AUTOPATCH, needs, record_proof, run
from tests.scenarios import play_once

EPOCHS = Path(__file__).parent / "cases" / "epochs.py"
HARDER = ("while_epochs_are_cut_short", "in_a_fit")
# glibc leaves up to 64 MiB at the top of each thread's arena, by chance. This makes that rarer.
SMALL_TOPS = {"MALLOC_TRIM_THRESHOLD_": 4 << 20}
# This rules it out, but suits only a look between epochs: the next epoch reuses the buffer even on stock.
ONE_ARENA = {"MALLOC_ARENA_MAX": 1}
pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
tensorflow_2 = needs("tensorflow", since=(2,))


def patched(*scenarios):
    return play_once(EPOCHS, *scenarios or ["after_whole_epochs"], **SMALL_TOPS if scenarios else ONE_ARENA)


@tensorflow_2
def test_a_finished_epoch_gives_its_buffer_back():
    assert patched()["after_whole_epochs"][0] < 0.5
    assert "safe_ml" not in patched().stderr


@tensorflow_2
@pytest.mark.slow
@pytest.mark.parametrize("name", HARDER)
def test_one_buffer_is_held_at_a_time(name):
    assert patched(*HARDER)[name] < 1.5


@tensorflow_2
@pytest.mark.slow
def test_stock_keeps_the_freed_buffer():
    held, order = play_once(EPOCHS, "after_whole_epochs", first="", **ONE_ARENA)["after_whole_epochs"]
    assert held > 0.7
    assert patched()["after_whole_epochs"][0] < 0.5 and patched()["after_whole_epochs"][1] == order
    record_proof("heap-trim")


@tensorflow_2
@pytest.mark.slow
def test_with_glibcs_own_settings_a_fit_holds_well_under_two_buffers():
    # The margin is for the tops of the arenas.
    assert play_once(EPOCHS, "in_a_fit", "deep_copy")["in_a_fit"] < 1.7


@tensorflow_2
@pytest.mark.slow
def test_an_iterator_can_be_deep_copied():
    results = play_once(EPOCHS, "in_a_fit", "deep_copy")
    assert results["deep_copy"] == [0, 1, 2] and "safe_ml" not in results.stderr


def test_it_trims_only_when_much_has_been_freed():
    script = """
        from safe_ml._fixes.heap_trim.heap import Heap

        def is_trimmed_after_freeing(mib):
            blocks = [b"x" * 2**15 for _ in range(32 * mib + 1)]
            pinned.append(blocks.pop())  # Keeps glibc from shrinking the heap by itself.
            del blocks
            return heap._trim_if_much_is_free()

        heap, pinned = Heap(), []
        assert [is_trimmed_after_freeing(mib) for mib in (8, 100, 0, 8, 100)] == [0, 1, 0, 0, 1]
        print("DONE")
    """
    run(script).assert_clean()


def test_it_stays_out_without_glibc(monkeypatch):
    import ctypes

    from safe_ml._core.fix import NotNeeded
    from safe_ml._fixes.heap_trim.heap import Heap

    load = ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", lambda name: load(name + ".absent"))
    with pytest.raises(NotNeeded, match="not glibc"):
        Heap()


@needs("tensorflow", before=(2,))
def test_tensorflow_1_does_not_need_it():
    script = """
        import safe_ml, tensorflow as tf
        assert safe_ml.status()["heap-trim"].state == "not needed"
        print("DONE")
    """
    run(script, first=AUTOPATCH).assert_clean()
