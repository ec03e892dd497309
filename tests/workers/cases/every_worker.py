"""Signals in the pool's workers, with no framework."""

import os
import signal
import subprocess
import time

from pool import call, open_pool, result, submit

from tests.in_script import eventually, main, raises, same, scenario
from tests.workers import every_worker


def programs_still_end():
    statuses = []
    for number in (signal.SIGTERM, signal.SIGINT):
        with subprocess.Popen(["sleep", "60"]) as program:
            program.send_signal(number)
        statuses.append(program.returncode)
    child = os.fork()
    if not child:
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(60)
        os._exit(0)
    return [*statuses, -os.WTERMSIG(os.waitpid(child, 0)[1])]


def sigterm_from_elsewhere(pid):
    subprocess.run(["sh", "-c", f"kill -TERM {pid}"], check=True)


@scenario
def only_the_parents_sigterm_ends_a_worker():
    pool = open_pool(1)
    worker = call(pool, os.getpid)
    previous = signal.signal(signal.SIGTERM, lambda *_: None)  # After the worker has started.
    try:
        for _ in range(2):
            call(pool, time.sleep, 0.02)
        for _ in range(2):
            sigterm_from_elsewhere(worker)
            same(call(pool, os.getpid), worker)
        same(call(pool, programs_still_end), [-signal.SIGTERM, -signal.SIGINT, -signal.SIGTERM])
        task = submit(pool, time.sleep, 600, repeatable=False)
        os.kill(worker, signal.SIGTERM)
        with raises(RuntimeError, "killed by SIGTERM"):
            result(pool, task)
    finally:
        signal.signal(signal.SIGTERM, previous)


@scenario
def any_sigterm_does_if_the_parent_has_no_handler():
    pool = open_pool(1)
    worker = call(pool, os.getpid)
    sigterm_from_elsewhere(worker)
    eventually(lambda: not every_worker.is_alive(worker))


def loop(dataset, step):
    pool = open_pool()
    for task in [submit(pool, dataset.__getitem__, index) for index in range(len(dataset))]:
        step(result(pool, task))


def busy_workers_end_with_their_parent():
    same(every_worker.orphans(loop, 30), 0)


if __name__ == "__main__":
    main()
