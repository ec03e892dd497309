"""For scripts under test: what every kind of loader worker has to get right.

Each function takes ``loop(dataset, step)``, which reads the dataset in order with two workers, and calls
``step`` with the number that each sample holds. It runs in a forked trainer, with a process group of its own.
"""

import contextlib
import json
import multiprocessing
import os
import select
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

from tests.in_script import eventually


class Numbers:
    def __init__(self, length, stuck_from=None):
        self.length, self.stuck_from = length, stuck_from

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.stuck_from is not None and index >= self.stuck_from:
            time.sleep(600)
        return int(index)


class InOneFile(Numbers):
    def __init__(self, length):
        super().__init__(length)
        with tempfile.NamedTemporaryFile() as written:
            written.write(bytes(range(256)))
            written.flush()
            self.file = open(written.name, "rb", 0)  # noqa: SIM115

    def __getitem__(self, index):
        self.file.seek(index)
        time.sleep(0.01)  # Long enough for another worker to seek.
        return self.file.read(1)[0]


class ReadingOn(InOneFile):
    """Its workers divide the file by their shared position, which works on stock."""

    def __getitem__(self, index):
        return self.file.read(1)[0] if index < self.length else None


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def worker_pids():
    return sorted(child.pid for child in multiprocessing.active_children())


@contextlib.contextmanager
def trainer(train):
    """Fork ``train(say)``. Yields its pid, and a function that returns the next thing that it says."""
    reader, writer = os.pipe()
    pid = os.fork()
    if not pid:
        os.setsid()

        def say(value):
            os.write(writer, json.dumps(value).encode() + b"\n")

        try:
            train(say)
        except BaseException:
            say(traceback.format_exc())
        finally:
            sys.stdout.flush()
            os._exit(0)
    os.close(writer)
    try:
        with open(reader, "rb", 0) as lines:

            def hear():
                assert select.select([lines], [], [], 100)[0], "the trainer is stuck"
                return json.loads(lines.readline())

            yield pid, hear
    finally:
        os.killpg(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def wrong_samples(loop):
    def train(say):
        seen = []
        loop(InOneFile(40), seen.append)
        say(sum(number != index for index, number in enumerate(seen)) + abs(40 - len(seen)))

    with trainer(train) as (_, hear):
        return hear()


def repeated_samples(loop):
    def train(say):
        seen = []
        loop(ReadingOn(40), seen.append)
        say(40 - len(set(seen)))

    with trainer(train) as (_, hear):
        return hear()


def preemption(loop):
    """The job gets SIGTERM. Returns "saved" if the trainer alone handles it, and its workers go on."""

    def train(say):
        def step(number):
            if number == 5:
                workers.extend(worker_pids())
                say("running")
                eventually(lambda: handled.stat().st_size)
                time.sleep(0.5)  # For whatever the signal kills, such as a fork server, to have gone.
            elif number == 25:
                if handled.read_text().split() != [str(os.getpid())]:
                    say("workers ran the handler")
                are_the_same = all(map(is_alive, workers)) and set(worker_pids()) <= set(workers)
                say("saved" if are_the_same else "workers were lost")

        def handler(*_):
            with handled.open("a") as file:
                print(os.getpid(), file=file)

        workers = []
        signal.signal(signal.SIGTERM, handler)
        loop(Numbers(200), step)

    with tempfile.NamedTemporaryFile() as file:
        handled = Path(file.name)
        with trainer(train) as (pid, hear):
            said = hear()
            assert said == "running", said
            os.killpg(pid, signal.SIGTERM)
            return hear()


def orphans(loop, seconds):
    """The trainer is killed while its workers are busy. Returns how many are left after so long."""

    def train(say):
        loop(Numbers(200, stuck_from=8), lambda number: number == 5 and say(worker_pids()))

    with trainer(train) as (pid, hear):
        workers = hear()
        assert len(workers) == 2, workers
        os.kill(pid, signal.SIGKILL)
        with contextlib.suppress(AssertionError):
            eventually(lambda: not any(map(is_alive, workers)), seconds)
        return sum(map(is_alive, workers))


def all_three(loop, is_patched):
    return {
        "wrong samples": wrong_samples(loop),
        "repeated samples": repeated_samples(loop),
        "preemption": preemption(loop),
        "orphans": orphans(loop, 30 if is_patched else 0.3),
    }


ALL_RIGHT = {"wrong samples": 0, "repeated samples": 0, "preemption": "saved", "orphans": 0}
