"""Jobs count each other. Each test runs as a user that has no other processes."""

import os

import pytest

from tests.helpers import run
from tools.big_host import task_limit

pytestmark = pytest.mark.skipif(
    os.getuid() != 0, reason="needs root, to become a user with no other processes"
)

PRELUDE = """
    import os, signal, time
    from safe_ml._limits import siblings
    from safe_ml._limits.budget import read_limits, thread_budget

    def job(setup):
        '''Fork a process that runs `setup` and then sleeps.'''
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        pid = os.fork()
        if not pid:
            setup()
            os.kill(os.getppid(), signal.SIGUSR1)
            time.sleep(100)
            os._exit(0)
        signal.sigwait([signal.SIGUSR1])
        return pid

    def tasks():
        return read_limits().tasks
"""


def check(script, **env):
    return run(script + '    print("DONE")', first=PRELUDE, prefix=task_limit(400), env=env).assert_clean()


def test_jobs_divide_the_limit_until_they_die():
    check("""
        assert (tasks().share, thread_budget().headroom_source[:19]) == (400, "RLIMIT_NPROC of 400")
        jobs = [job(lambda: siblings.announce(50)) for _ in range(3)]
        assert (tasks().ceiling, tasks().unclaimed, tasks().share) == (397, 250, 100)
        assert "shared by 4 jobs (counted)" in thread_budget().headroom_source
        for pid in jobs:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        assert tasks().share == 400 and "shared" not in thread_budget().headroom_source
    """)


def test_it_survives_closed_descriptors_and_is_not_inherited():
    check("""
        descriptors = os.listdir("/proc/self/fd")
        siblings.announce(7)
        assert os.listdir("/proc/self/fd") == descriptors
        job(lambda: None)
        assert not list(siblings.others())
        pid = job(lambda: (siblings.announce(3), os.closerange(3, 1024), siblings.announce(9)))
        job(lambda: (siblings.announce(3), siblings.withdraw()))
        assert list(siblings.others()) == [(pid, 1, 9)]
    """)


def test_a_child_that_has_not_started_its_framework_is_a_helper():
    outcome = check("""
        for _ in range(5):
            job(lambda: siblings.announce(0))
        assert (tasks().jobs, tasks().unclaimed) == (1, 395)
        # To a sixth child the five are jobs about to start, and each is left its minimum.
        job(lambda: os.write(1, b"%d %d" % (tasks().jobs, tasks().ceiling - tasks().unclaimed)))
    """)
    assert outcome.stdout.startswith("6 120")


def test_another_users_job_does_not_count():
    script = """
        reader, writer = os.pipe()
        pid = os.fork()
        if not pid:
            siblings.announce(50)
            os.setuid(99_999)
            __import__("ctypes").CDLL(None).prctl(4, 1)  # PR_SET_DUMPABLE, so that /proc shows the new user.
            os.write(writer, b"!")
            time.sleep(100)
        os.read(reader, 1)
        assert "safe_ml job 50" in open(f"/proc/{pid}/maps").read()
        assert pid not in [each.pid for each in siblings.others()]
        print("DONE")
    """
    run(script, first=PRELUDE).assert_clean()


def test_without_a_free_descriptor_a_job_stays_unseen():
    check("""
        import resource
        siblings.announce(5), siblings.withdraw()
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
        siblings.announce(5)
        assert not siblings.is_announced() and not list(siblings.others())
    """)


@pytest.mark.parametrize(
    "env, jobs, source",
    [
        ({"LOCAL_WORLD_SIZE": 5}, 5, "LOCAL_WORLD_SIZE"),
        ({"LOCAL_WORLD_SIZE": 2}, 3, "counted"),
        ({"LOCAL_WORLD_SIZE": 5, "SAFE_ML_JOBS": 2}, 2, "SAFE_ML_JOBS"),
    ],
)
def test_a_launcher_sets_a_floor_and_the_setting_overrides_it(env, jobs, source):
    script = f"""
        for _ in range(2):
            job(lambda: siblings.announce(1))
        assert tasks().share == 400 // {jobs}
        assert "shared by {jobs} jobs ({source})" in thread_budget().headroom_source
    """
    check(script, **env)


def test_a_bad_number_of_jobs_is_named():
    outcome = run("import safe_ml.autopatch", env={"SAFE_ML_JOBS": "many"})
    assert outcome.status and "SAFE_ML_JOBS is 'many'" in outcome.stderr
