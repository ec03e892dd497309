"""The pool by itself, with real processes and no framework."""

import pytest

from tests.helpers import run

PRELUDE = """
import functools, multiprocessing, os, signal, sys, time
from safe_ml._fixes.keras_workers import worker_process
from safe_ml._fixes.keras_workers.worker_pool import SupervisedPool

FOLDER = os.path.dirname(os.path.abspath(__file__))


def open_pool(size=2, method="fork", initializer=int, repeatable=True):
    start = functools.partial(worker_process.Worker, multiprocessing.get_context(method), initializer, ())
    return SupervisedPool(size, start, repeatable=repeatable)


def first_time(index):
    try:
        os.mkdir(os.path.join(FOLDER, str(index)))
    except FileExistsError:
        return False
    return True


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def error_of(task):
    try:
        task.get(60)
    except Exception as error:
        return error
    raise AssertionError("it did not fail")
"""


def check(script, *args):
    return run(script, *args, first=PRELUDE, timeout=120).assert_clean()


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_lost_tasks_are_done_again_and_a_closed_pool_winds_down(method):
    outcome = check(
        """
        def square(index):
            if index % 10 == 3 and first_time(index):
                die()
            return index * index

        if __name__ == "__main__":
            pool = open_pool(method=sys.argv[1])
            tasks = [pool.apply_async(square, (index,)) for index in range(20)]
            pool.close()
            assert [task.get(60) for task in tasks] == [index * index for index in range(20)]
            pool.join()
            assert not multiprocessing.active_children()
            print("DONE")
        """,
        method,
    )
    assert outcome.stderr.count("was killed by SIGKILL") == len(outcome.stderr.splitlines()) == 2


def test_a_worker_killed_while_idle_or_halfway_through_a_reply():
    check(
        """
        def half_a_reply(channel, message):
            channel.sendall(worker_process._LENGTH.pack(len(message)) + bytes(message[:100]))
            if os.fork() == 0:  # A descendant keeps the channel open.
                time.sleep(600)
            die()

        def large(index):
            if first_time(index):
                worker_process._send = half_a_reply
            return b"x" * 5_000_000

        pool = open_pool(1)
        os.kill(pool.apply_async(os.getpid).get(60), signal.SIGKILL)
        assert pool.apply_async(large, (0,)).get(60) == b"x" * 5_000_000
        print("DONE")
        """
    )


def test_errors_reach_the_reader_and_name_their_cause():
    check(
        """
        class Odd(Exception):
            def __init__(self, a, b):
                super().__init__(a)

        def raise_odd():
            raise Odd(1, 2)

        def unpicklable():
            return lambda: None

        pool = open_pool()
        error = error_of(pool.apply_async(int, ("seven",)))
        assert isinstance(error, ValueError) and "Traceback" in str(error.__cause__)
        assert isinstance(error_of(pool.apply_async(raise_odd)), TypeError)
        assert "Error sending result" in str(error_of(pool.apply_async(unpicklable)))
        assert pool.apply_async(int, ("7",)).get(60) == 7
        assert "exited with status 9" in str(error_of(pool.apply_async(os._exit, (9,))))
        assert "SIGKILL" in str(error_of(open_pool(initializer=die).apply_async(int, (1,))))
        assert "generator is lost" in str(error_of(open_pool(repeatable=False).apply_async(die)))

        def cannot_fork():
            raise OSError(12, "Cannot allocate memory")

        assert error_of(SupervisedPool(2, cannot_fork, repeatable=True).apply_async(int)).errno == 12
        print("DONE")
        """
    )


def test_an_open_pool_is_silent_at_exit():
    assert check("open_pool().apply_async(time.sleep, (600,)); print('DONE')").stderr == ""


def test_workers_end_when_the_trainer_is_killed():
    check(
        """
        # Every descendant inherits the writing end, so end of file means that all have gone.
        gone, held = os.pipe()
        if os.fork() == 0:
            pool = open_pool(3)
            pool.apply_async(int).get(60)
            die()
        os.close(held)
        assert os.read(gone, 1) == b""
        print("DONE")
        """
    )
