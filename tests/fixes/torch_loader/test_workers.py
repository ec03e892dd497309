from pathlib import Path

import pytest

from tests.helpers import needs
from tests.scenarios import names, play_once
from tests.workers.every_worker import ALL_RIGHT

pytestmark = needs("torch", since=(1, 12))

SCRIPT = Path(__file__).parent / "cases" / "workers.py"
FILES = ("wrong_samples_from_plain_files", "records_of_datasets_that_read_on")


def stock():
    return play_once(SCRIPT, "all_three", *FILES, first="")


def patched():
    return play_once(
        SCRIPT, "under_forkserver", "all_three", "wrong_samples_from_archives", *FILES, *names(SCRIPT)
    )


def test_stock_workers_have_all_three_faults():
    faults = stock()["all_three"]
    assert faults["wrong samples"] > 0 and faults["repeated samples"] == 0 and faults["orphans"] == 2
    assert "DataLoader worker" in faults["preemption"]


def test_patched_workers_have_none():
    assert patched()["all_three"] == ALL_RIGHT
    assert patched()["under_forkserver"] == ["saved", 0]
    assert patched()["wrong_samples_from_archives"] == [0, 0]


def test_seeks_in_binary_text_and_gzip_files_and_by_descriptor():
    assert all(stock()["wrong_samples_from_plain_files"])
    assert patched()["wrong_samples_from_plain_files"] == [0, 0, 0, 0]


def test_a_dataset_that_reads_on_gets_stocks_records():
    epochs = [list(range(8)), list(range(8, 16)), list(range(8))]
    assert stock()["records_of_datasets_that_read_on"] == [epochs] * 4
    assert patched()["records_of_datasets_that_read_on"] == [epochs] * 4


@pytest.mark.parametrize("name", names(SCRIPT))
def test_sigterm(name):
    assert not patched().error(name)
