import os
import sys

import pytest

from tests.helpers import run
from tools.big_host import big_host, can_simulate

SCRIPT = """
    import os, threading
    from safe_ml._limits.affinity import narrowed, visible_cpus

    whole, seen, narrow_now, ended = os.sched_getaffinity(0), [], threading.Event(), threading.Event()

    def look():
        seen.append(len(os.sched_getaffinity(0)))
        narrow_now.set()
        ended.wait()
        seen.append(len(os.sched_getaffinity(0)))

    try:
        with narrowed(1):
            thread = threading.Thread(target=look)
            thread.start()
            narrow_now.wait()
            assert visible_cpus() == len(whole)
            raise KeyError
    except KeyError:
        ended.set()
    thread.join()
    assert seen == [1, len(whole)] and os.sched_getaffinity(0) == whole
    print("DONE")
"""


@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_threads_started_while_narrowed_get_every_cpu_back():
    run(SCRIPT).assert_clean()


@pytest.mark.skipif(not can_simulate(), reason="needs Linux and a C compiler")
def test_the_same_on_the_simulated_host():
    run(SCRIPT, prefix=big_host()).assert_clean()
