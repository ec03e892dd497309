from pathlib import Path

import pytest

from tests.helpers import needs
from tests.scenarios import names, play, play_once

SCRIPT = Path(__file__).parent / "cases" / "positions.py"


@pytest.mark.parametrize("name", names(SCRIPT))
def test_forked(name):
    results = play_once(SCRIPT, *names(SCRIPT), first="", START_METHOD="fork")
    assert not results.error(name) and not results.stderr


@needs("h5py", before=(3,))
def test_an_old_hdf5_library():
    env = {"START_METHOD": "fork", "HDF5_USE_FILE_LOCKING": "FALSE"}  # A locked file stays shared.
    plainly_forked, in_pool = play(SCRIPT, "rows_from_hdf5", first="", env=env)["rows_from_hdf5"]
    assert plainly_forked == [1, 3] and in_pool == [1, 1]
