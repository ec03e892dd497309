"""The adapter's promises to code that expects a multiprocessing.Pool. It needs no framework."""

import multiprocessing
import time

from safe_ml._fixes.keras_workers.pool_adapter import PoolAdapter
from safe_ml._workers.pool_adapter import CallJob
from tests.in_script import eventually, main, raises, same, scenario


def open_pool(job_class=CallJob):
    return PoolAdapter(2, job_class(multiprocessing.get_context("fork"), int), repeatable=True)


class TwoArguments(Exception):
    def __init__(self, path, why):
        super().__init__(f"{path}: {why}")


def raise_two_arguments():
    raise TwoArguments("a.jpg", "short")


def unpicklable():
    return lambda: None


@scenario
def a_closed_pool_finishes_its_calls_and_refuses_more():
    pool = open_pool()
    results = [pool.apply_async(bytes, (size,)) for size in (0, 5, 5_000_000)]
    pool.close()
    eventually(lambda: not multiprocessing.active_children())
    assert [each.get() for each in results * 2] == [b"", bytes(5), bytes(5_000_000)] * 2
    with raises(ValueError, "not running"):
        pool.apply_async(int)


@scenario
def errors_keep_their_class():
    pool = open_pool()
    result = pool.apply_async(raise_two_arguments)
    with raises(TwoArguments, "a.jpg: short") as caught:
        result.get(60)
    assert "Traceback" in str(caught[0].__cause__) and not result.successful()
    with raises(Exception, "local object"):
        pool.apply_async(unpicklable).get(60)
    pool.terminate()


@scenario
def a_timeout_does_not_cancel_the_call():
    result = open_pool().apply_async(time.sleep, (1,))
    with raises(multiprocessing.TimeoutError):
        result.get(0.01)
    result.wait()
    assert result.ready() and result.successful()


@scenario
def terminating_releases_the_reader():
    pool = open_pool()
    result = pool.apply_async(time.sleep, (600,))
    pool.terminate()
    pool.join()
    same(result.get(), None)


@scenario
def a_failure_to_start_reaches_the_reader():
    class CannotFork(CallJob):
        def before_start(self):
            raise OSError(12, "Cannot allocate memory")

    with raises(OSError, "Cannot allocate memory"):
        open_pool(CannotFork).apply_async(int).get(60)


if __name__ == "__main__":
    main()
