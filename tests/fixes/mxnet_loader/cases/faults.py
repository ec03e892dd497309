"""Workers that die, hang or raise."""

import contextlib
import ctypes
import logging
import multiprocessing
import os
import signal
import threading
import traceback

from loaders import Loader, Samples, flat, megabyte, modern_scenario, mx, np, workers
from tests.in_script import eventually, main, raises, scenario


@contextlib.contextmanager
def logged():
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("safe_ml").addHandler(handler)
    yield lines
    logging.getLogger("safe_ml").removeHandler(handler)


def failing(fail, times=1, make=np.float32):
    """Twenty samples, of which the seventh calls `fail` the first few times that it is made."""
    left = multiprocessing.RawValue("i", times)

    def sample(index):
        if index == 7 and left.value:
            left.value -= 1
            fail()
        return make(index)

    return Samples(20, sample)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def throw(error):
    def fail():
        raise error

    return fail


@scenario
def killed_worker_is_replaced():
    with logged() as lines:
        loader = Loader(failing(die, 2, megabyte), 2, num_workers=2)
        assert flat(batch[:, 0] for batch in loader) == list(range(20))
    assert len(lines) == 2 and all("SIGKILL" in line and "[6, 7]" in line for line in lines), lines


@scenario
def redoing_is_bounded():
    loader, got = Loader(failing(die, 3), 2, num_workers=2), []
    with logged() as lines, raises(RuntimeError, "SIGKILL", "[6, 7]", "3 attempts"):
        for batch in loader:
            got.append(batch)
    assert flat(got) == list(range(6)) and len(lines) == 2, (got, lines)
    assert flat(loader) == list(range(20))
    with logged(), raises(RuntimeError, "exited with status 3", "[6, 7]"):
        list(Loader(failing(lambda: os._exit(3), 99), 2, num_workers=1))


@scenario
def all_workers_killed_while_idle():
    batches = iter(Loader(Samples(20), 2, num_workers=2))
    got = [next(batches)]
    with logged() as lines:
        for pid in workers():
            os.kill(pid, signal.SIGKILL)
        eventually(lambda: not workers())
        assert flat(got + list(batches)) == list(range(20))
    assert len(lines) == 2, lines


class BadRecord(Exception):
    def __init__(self, path, why):
        super().__init__(f"{path}: {why}")
        self.path = path


POOLS = [{}, {"thread_pool": True}]


@scenario
def errors_arrive_and_the_loader_lives():
    for options in POOLS:
        for error in (KeyError("bad sample"), BadRecord("7.jpg", "truncated"), SystemExit(4)):
            loader = Loader(failing(throw(error)), 2, num_workers=2, **options)
            with raises(type(error), str(error)) as caught:
                list(loader)
            text = "".join(traceback.format_exception(type(error), caught[0], caught[0].__traceback__))
            assert "in sample" in text and vars(caught[0]) == vars(error), text
            assert flat(loader) == list(range(20))


@modern_scenario
def error_in_an_operator():
    def fail_later(samples):
        return mx.nd.random.normal(0, -1 if 7 in samples else 1, shape=(2,))

    with raises(mx.MXNetError, "scale parameter"):
        list(Loader(Samples(20), 2, num_workers=2, batchify_fn=fail_later))


@scenario
def stop_iteration_is_an_error():
    for options in POOLS:
        with raises(RuntimeError, "truncated"):
            list(Loader(failing(throw(StopIteration("truncated"))), 2, num_workers=2, **options))


@scenario
def stuck_worker_times_out():
    for options in POOLS:
        release = threading.Event()
        loader = Loader(failing(release.wait), 2, num_workers=1, timeout=2, **options)
        with logged():
            with raises(multiprocessing.TimeoutError, "[6, 7]", "2 seconds"):
                list(loader)
            release.set()  # Frees a thread. A process has its own copy, and must have been replaced.
            assert flat(loader) == list(range(20))


def crash():
    with raises(RuntimeError, "SIGSEGV", "[6, 7]"):
        list(Loader(failing(lambda: ctypes.string_at(0), 99), 2, num_workers=2))


if __name__ == "__main__":
    scenario(crash)  # Not with the others, which must be silent.
    main()
