"""The workers' file positions, signals and ends."""

import contextlib
import ctypes
import gzip
import multiprocessing
import os
import signal
import sys
import tarfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from loaders import keep_index_pipes_open
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from tests.in_script import eventually, main, raises, same, scenario
from tests.workers import every_worker
from tests.workers.every_worker import Numbers

FOLDER = Path(__file__).parent


def loop(dataset, step, method="fork"):
    for number in DataLoader(dataset, None, num_workers=2, multiprocessing_context=method):
        step(number)


def all_three():
    return every_worker.all_three(loop, "safe_ml" in sys.modules)


def under_forkserver():
    multiprocessing.set_forkserver_preload(["torch"])
    served = partial(loop, method="forkserver")
    return every_worker.preemption(served), every_worker.orphans(served, 30)


def wrong_samples_from_archives():
    """Each worker of an iterable dataset reads its own members."""

    class Members(IterableDataset):
        def __init__(self, read):
            self.read = read

        def __iter__(self):
            for number in range(get_worker_info().id, 400, 2):
                try:
                    yield bool((self.read(number) != number).any())
                except Exception:
                    yield True

    def from_tar(number):
        return np.frombuffer(tar.extractfile(members[number]).read()[-16000:], "int32")

    np.savez(FOLDER / "a.npz", *(np.full(4000, number, "int32") for number in range(400)))
    npz = np.load(FOLDER / "a.npz")
    with tarfile.open(FOLDER / "a.tar", "w") as tar:
        for number in range(400):
            np.full(4000, number, "int32").tofile(str(FOLDER / "row"))
            tar.add(FOLDER / "row", str(number))
    with tarfile.open(FOLDER / "a.tar") as tar:
        members = tar.getmembers()
        readers = (lambda number: npz[f"arr_{number}"], from_tar)
        return [sum(DataLoader(Members(read), None, num_workers=2)) for read in readers]


class Records:
    def __init__(self, length, read):
        self.length, self.read = length, read

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.read(index)


def wrong_samples_from_plain_files():
    """The trainer has looked at a sample, so each worker also inherits a buffer."""

    def is_wrong(seek, read, index):
        try:
            seek(index * len(rows[0]))
            time.sleep(0.001)  # For the other worker to move a shared position.
            return read(len(rows[0])) not in (rows[index], rows[index].encode())
        except Exception:
            return True

    def count_wrong(seek, read):
        dataset = Records(len(rows), partial(is_wrong, seek, read))
        same(dataset[0], False)
        return sum(sum(DataLoader(dataset, None, shuffle, num_workers=2)) for shuffle in (False, True))

    rows = [f"{number:05} " * 500 for number in range(200)]
    path = FOLDER / "rows"
    path.write_text("".join(rows))
    with gzip.open(f"{path}.gz", "wt", compresslevel=0) as compressed:
        compressed.writelines(rows)
    counts = []
    for opener in (partial(open, path, "rb"), partial(open, path), partial(gzip.open, f"{path}.gz")):
        with opener() as file:
            counts.append(count_wrong(lambda place: file.seek(place), file.read))
    descriptor = os.open(path, os.O_RDONLY)
    seek = lambda place: os.lseek(descriptor, place, os.SEEK_SET)  # noqa: E731
    return [*counts, count_wrong(seek, lambda size: os.read(descriptor, size))]


def records_of_datasets_that_read_on():
    """Three epochs of 8, through a file of 16 records that is rewound at its end."""

    def read_on(read, index):
        with lock:
            record = read(file)
            if not len(record):
                file.seek(0)
                record = read(file)
        return index, int(record[0])

    lock, seen = multiprocessing.Lock(), []
    (FOLDER / "records").write_bytes(bytes(range(16)))
    for read in (lambda file: file.read(1), lambda file: np.fromfile(file, "uint8", 1)):
        for workers in (1, 2):
            with open(FOLDER / "records", "rb", 0) as file:
                loader = DataLoader(Records(8, partial(read_on, read)), None, num_workers=workers)
                seen.append([sorted(record for _, record in loader) for _ in range(3)])
    return seen


def sigterm_from_elsewhere(pid):
    # Not subprocess.run, which trips if PyTorch's SIGCHLD handler raises inside it.
    same(os.system(f"kill -TERM {pid}"), 0)


@contextlib.contextmanager
def handling_sigterm():
    previous = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


@scenario
def handler_installed_after_the_workers_started():
    batches = iter(DataLoader(Numbers(50), None, num_workers=1))
    next(batches)
    with handling_sigterm():
        for _ in range(5):
            time.sleep(0.02)
            next(batches)
        sigterm_from_elsewhere(batches._workers[0].pid)
        same(list(batches), list(range(6, 50)))


@scenario
def without_a_handler_any_sigterm_is_stocks_error():
    batches = iter(DataLoader(Numbers(50), None, num_workers=1))
    keep_index_pipes_open(batches)
    next(batches)
    with raises(RuntimeError, "DataLoader worker"):
        sigterm_from_elsewhere(batches._workers[0].pid)
        list(batches)


def status_after(end, second_batch, **options):
    def collate(number):
        if number:
            begun.set()
            second_batch()
        return number

    begun = multiprocessing.Event()
    batches = iter(DataLoader(range(2), None, num_workers=1, collate_fn=collate, **options))
    keep_index_pipes_open(batches)
    (worker,) = batches._workers
    next(batches)
    eventually(begun.is_set)
    end(worker)
    worker.join(60)
    return worker.exitcode


@scenario
def the_trainer_can_still_end_its_workers():
    def frozen():
        """The second call waits for ever, with the GIL, and no signal interrupts it."""
        mutex = ctypes.create_string_buffer(64)
        for _ in range(2):
            ctypes.PyDLL(None).pthread_mutex_lock(mutex)

    waits = partial(time.sleep, 600)
    with handling_sigterm():
        same(status_after(lambda worker: os.kill(worker.pid, signal.SIGTERM), waits), 0)
        same(status_after(lambda worker: time.sleep(0.2) or worker.terminate(), frozen), 0)


@scenario
def a_workers_own_handler_stays():
    def set_handler(_):
        signal.signal(signal.SIGTERM, lambda *_: ran.set() or os._exit(0))

    ran = multiprocessing.Event()
    with handling_sigterm():
        status_after(lambda worker: worker.terminate(), partial(time.sleep, 600), worker_init_fn=set_handler)
    assert ran.is_set()


if __name__ == "__main__":
    main()
