"""File positions in the pool's workers, with no framework."""

import bz2
import fcntl
import gzip
import lzma
import multiprocessing
import os
import pickle
import tarfile
import types
import warnings
import zipfile
from functools import partial
from pathlib import Path

from pool import Calls, call, die, open_pool, times_run

from safe_ml._workers import packing
from tests.in_script import main, same, scenario

FOLDER = Path(__file__).parent
CONTENTS = bytes(range(100)) * 3000


class Reads(Calls):
    """Its workers call a function that they have inherited, as they would a dataset."""

    def __init__(self, function, is_stream=False):
        self.function, self.is_stream = function, is_stream

    def run(self, request):
        return packing.Outgoing(self.function(), {})


def in_worker(function, workers=2, **options):
    return call(open_pool(workers, Reads(function, **options)), None)


def opened(name="plain", flags=os.O_RDONLY):
    (FOLDER / name).write_bytes(CONTENTS)
    return os.open(FOLDER / name, flags)


def position(descriptor):
    return os.lseek(descriptor, 0, os.SEEK_CUR)


def is_shared(descriptor, function=None, **options):
    before = position(descriptor)
    in_worker(function or partial(os.lseek, descriptor, before + 1, os.SEEK_SET), **options)
    return position(descriptor) != before


def every_kind_of_file():
    for options in ({"mode": "rb", "buffering": 0}, {"mode": "rb"}, {"encoding": "latin1", "newline": ""}):
        with open(opened(), **options) as file:
            yield file


def seek_and_read(file, *place):
    file.seek(*place)
    data = file.read(20000)
    return data.encode("latin1") if isinstance(data, str) else data


@scenario
def a_worker_that_seeks_has_its_own_position():
    for file in every_kind_of_file():
        for place in ((7,), (150_007,), (0, os.SEEK_END)):
            assert not is_shared(file.fileno(), partial(seek_and_read, file, *place)), (file, place)
    descriptor = opened("deleted", os.O_RDONLY | os.O_NOFOLLOW)
    (FOLDER / "deleted").unlink()
    same(in_worker(lambda: (os.lseek(descriptor, 7, 0), os.get_inheritable(descriptor))), (7, False))
    same(position(descriptor), 0)


@scenario
def a_seek_within_an_inherited_buffer_reads_on_from_the_fork():
    with open(opened(), "rb", 4096) as file:
        file.read(1)
        pool = open_pool(1, Reads(partial(seek_and_read, file, 7)))
        file.seek(150_001)
        same(call(pool, None), CONTENTS[7:20007])


@scenario
def a_replacement_has_its_own_too():
    def read_after_one_death():
        data = seek_and_read(file, 7)
        return die() if times_run("read") == 1 else data

    with open(opened(), "rb", 0) as file:
        same((in_worker(read_after_one_death), file.tell()), (CONTENTS[7:20007], 0))


def then_seek(first_use, file):
    first_use(file)
    file.seek(150_007)


@scenario
def a_worker_that_uses_the_position_first_keeps_it_shared():
    for file in every_kind_of_file():
        for first_use in (
            lambda file: file.read(1),
            lambda file: file.read(),
            lambda file: file.readline(),
            lambda file: file.tell(),  # As numpy.fromfile does, which then seeks past what it has read.
            lambda file: file.seek(0, os.SEEK_CUR),
            lambda file: os.read(file.fileno(), 1),
            lambda file: os.readv(file.fileno(), [bytearray(1)]),
            lambda file: os.lseek(file.fileno(), 1, os.SEEK_CUR),
        ):
            os.lseek(file.fileno(), 0, os.SEEK_SET)
            assert is_shared(file.fileno(), partial(then_seek, first_use, file)), (file, first_use)


@scenario
def a_rewind_at_the_end_is_shared():
    def next_byte():
        return file.read(1) or (file.seek(0), file.read(1))[1]

    with open(opened(), "rb", 0) as file:
        file.seek(0, os.SEEK_END)
        same([in_worker(next_byte) for _ in range(3)], [b"\0", b"\1", b"\2"])


@scenario
def an_unbuffered_file_stays_shared_after_a_rewind_or_with_a_lone_worker():
    for place, workers in ((0, 2), (7, 1)):
        shared = [
            is_shared(file.fileno(), partial(seek_and_read, file, place), workers=workers)
            for file in every_kind_of_file()
        ]
        same(shared, [True, False, False])
    assert is_shared(opened(), workers=1)


@scenario
def a_file_that_the_worker_has_opened_anew_stays_writable():
    def write():
        os.dup2(os.open(FOLDER / "plain", os.O_RDWR), descriptor)
        os.lseek(descriptor, 7, os.SEEK_SET)
        return os.write(descriptor, b"x")

    descriptor = opened()
    same(in_worker(write), 1)


@scenario
def what_stays_shared():
    locked = opened("locked")
    fcntl.flock(locked, fcntl.LOCK_SH)
    os.dup2(opened("input"), 0)
    assert all(map(is_shared, (locked, 0, opened("written", os.O_RDWR))))
    descriptor = opened()
    assert is_shared(descriptor, is_stream=True)
    assert is_shared(descriptor, lambda: (fcntl.flock(descriptor, fcntl.LOCK_EX), os.lseek(descriptor, 9, 0)))
    descriptor = opened()
    other = multiprocessing.Process(target=os.lseek, args=(descriptor, 3, os.SEEK_SET))
    other.start()
    other.join()
    same(position(descriptor), 3)


@scenario
def a_file_that_cannot_be_divided_is_reopened_at_once():
    def is_divided(name, **options):
        descriptor = os.open(FOLDER / name, os.O_RDONLY)
        os.lseek(descriptor, 1, os.SEEK_SET)
        same(in_worker(lambda: os.read(descriptor, 1), **options), (FOLDER / name).read_bytes()[1:2])
        return position(descriptor) == 2

    with zipfile.ZipFile(FOLDER / "zip", "w") as archive:
        archive.writestr("member", "text")
    with tarfile.open(FOLDER / "tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("member"))
    assert not any(is_divided(name, is_stream=True) for name in ("zip", "tar"))
    for module in (gzip, bz2, lzma):
        (FOLDER / "compressed").write_bytes(module.compress(CONTENTS))
        same((is_divided("compressed"), is_divided("compressed", is_stream=True)), (False, True))


def rows_from_hdf5():
    """From workers that are plainly forked, and then from the pool's. Before 1.10.5, HDF5 seeks and reads."""
    import h5py

    def next_rows():
        return [int(rows[number][0]) for number in (1, 2)]

    def in_plain_fork():
        if not os.fork():
            os._exit(next_rows()[0])
        return os.WEXITSTATUS(os.wait()[1])

    with h5py.File(FOLDER / "rows.h5", "w") as file:
        file["rows"] = [[number] * 10_000 for number in range(10)]
    seen = []
    for start in (in_plain_fork, lambda: in_worker(next_rows)[0]):
        with h5py.File(FOLDER / "rows.h5", "r") as file:
            rows = file["rows"]
            # It skips a seek to where it last stopped, so a second reader of row 1 shows the fault.
            same(rows[0][0], 0)
            seen.append([start(), start()])
    return seen


class Slotted:
    __slots__ = ("shards",)

    def __getattribute__(self, name):
        assert name == "shards", "looking for files has run the dataset's code"
        return object.__getattribute__(self, name)


def seeks_in_global():
    return [seek_and_read(GLOBAL, place) for place in (7, 9)]


@scenario
def files_are_found_wherever_a_dataset_keeps_them():
    global GLOBAL
    with open(opened(), "rb") as GLOBAL:
        assert not is_shared(GLOBAL.fileno(), seeks_in_global)
    slotted, samples = Slotted(), [{"boxes": [number]} for number in range(100_000)]
    slotted.shards = {"train": [open(opened(), "rb") for _ in range(50)]}  # noqa: SIM115
    descriptor = slotted.shards["train"][-1].fileno()
    assert not is_shared(descriptor, lambda: samples and seek_and_read(slotted.shards["train"][-1], 7))
    for file in slotted.shards["train"]:
        file.close()

    with open(opened(), "rb") as opened_file:

        class Base:
            file = opened_file

        class Derived(Base):
            def __call__(self):
                return seek_and_read(self.file, 7)

        assert not is_shared(opened_file.fileno(), Derived())


STORE = types.ModuleType("store")


@scenario
def files_are_found_in_a_module_and_in_defaults():
    with open(opened(), "rb") as STORE.file:
        assert not is_shared(STORE.file.fileno(), lambda: seek_and_read(STORE.file, 7))
    with open(opened(), "rb") as default:
        assert not is_shared(default.fileno(), lambda *, file=default: seek_and_read(file, 7))


@scenario
def files_are_found_beside_many_annotations():
    def part(file):
        return types.SimpleNamespace(annotations=[{"boxes": [[0, 1]]} for _ in range(1000)], file=file)

    with open(opened(), encoding="latin1") as text:
        parts = [part(None) for _ in range(20)] + [part(text)]
        assert not is_shared(text.fileno(), lambda: seek_and_read(parts[-1].file, 7))


@scenario
def after_the_first_use_a_file_is_stocks():
    with open(opened(), "rb") as file:
        before = [list(vars(file)), list(vars(file.raw))]
        same(in_worker(lambda: file.seek(1) and [list(vars(file)), list(vars(file.raw))]), before)


@scenario
def a_stored_seek_counts_if_it_leaves_the_buffer():
    with open(opened(), "rb") as file:
        file.read(1)
        assert not is_shared(file.fileno(), partial(file.seek, 250_000))


@scenario
def files_that_a_worker_replaces_are_closed():
    """It is the usual cure by hand. If they stayed open, a dataset of many files would run out."""

    def replace_and_count():
        before = len(os.listdir("/proc/self/fd"))
        warnings.simplefilter("ignore", ResourceWarning)
        for index in range(len(files)):
            files[index] = open(FOLDER / "plain", "rb")  # noqa: SIM115
            os.lseek(files[index].fileno(), 7, os.SEEK_SET)  # It may have a dropped file's number.
        return len(os.listdir("/proc/self/fd")) - before

    files = [open(opened(), mode) for mode in ("r", "rb") * 10]  # noqa: SIM115
    same(in_worker(replace_and_count), 0)
    for file in files:
        file.close()


@scenario
def a_method_keeps_its_file_open():
    def take_and_read():
        warnings.simplefilter("ignore", ResourceWarning)
        seek, read = files[0].seek, files.pop(0).read
        seek(7)
        return read(1), read(1), files.pop().read(1)

    for buffering in (0, -1):
        files = [open(opened(), "rb", buffering) for _ in range(2)]  # noqa: SIM115
        same(in_worker(take_and_read), (b"\x07", b"\x08", b"\x00"))
        for file in files:
            file.close()


@scenario
def a_watched_function_pickles():
    with open(opened(), "rb"):
        assert in_worker(lambda: hasattr(os.read, "__wrapped__") and copy_of(os.read) is os.read)


def copy_of(function):
    return pickle.loads(pickle.dumps(function))


if __name__ == "__main__":
    main()
