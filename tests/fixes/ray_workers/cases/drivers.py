"""Each scenario is a job on the cluster that RAY_ADDRESS names. It starts with no fix on."""

import contextlib
import copy
import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from unittest import mock

import probes
import ray
from probes import look, look_in_actor, look_in_task

import safe_ml
from tests.in_script import eventually, main, raises, same, scenario
from tools.ray_cluster import CLIENT, DASHBOARD

ALL = list(safe_ml.status())
FEW = ["strategy-pools", "ray-workers"]


@contextlib.contextmanager
def fresh_job():
    with mock.patch.dict(os.environ):
        try:
            yield
        finally:
            ray.shutdown()
            safe_ml.unpatch()


@scenario
def without_the_fix_workers_have_nothing():
    safe_ml.patch(exclude="ray-workers")
    same(look_in_task()["on"], [])


@scenario
def tasks_and_actors_after_auto_init():
    os.environ["SAFE_ML_CPUS"] = "3"
    safe_ml.patch()
    found = [look_in_task(), look_in_actor()]
    same([(each["on"], each["env"]) for each in found], [(ALL, {"SAFE_ML_CPUS": "3"})] * 2)
    same(dict(ray.get_runtime_context().runtime_env), {})


@scenario
def choices_made_after_init_reach_the_workers():
    ray.init()
    same(look_in_task()["on"], [])
    safe_ml.patch(only=FEW)
    same(set(look_in_task()["on"]), set(FEW))
    safe_ml.patch(exclude="strategy-pools")
    same(set(look_in_task()["on"]), set(ALL) - {"strategy-pools"})


@scenario
def only_overrules_the_drivers_disable_list():
    os.environ["SAFE_ML_DISABLE"] = "all"
    safe_ml.patch(only=FEW)
    same(set(look_in_task()["on"]), set(FEW))


@scenario
def a_tasks_own_variables_win_but_do_not_spread():
    os.environ["SAFE_ML_CPUS"] = "3"
    safe_ml.patch()
    own = {"SAFE_ML_CPUS": "5", "SAFE_ML_DISABLE": "s3-exit", "USERS_A": "1"}

    @ray.remote(num_cpus=0, runtime_env={"env_vars": own})
    def outer():
        os.environ["SAFE_ML_JOBS"] = "7"
        return look(), look_in_task()

    here, nested = ray.get(outer.remote())
    for found in here, nested:
        same(set(found["on"]), set(ALL) - {"s3-exit"})
    same(nested["env"], own)


@scenario
def the_users_hook_and_variables_are_kept():
    safe_ml.patch()
    for hook in "probes.users_hook", lambda: probes.users_hook():
        ray.init(runtime_env={"worker_process_setup_hook": hook, "env_vars": {"USERS_A": "1"}})
        found = look_in_actor()
        same((found["on"], found["env"]), (ALL, {"USERS_A": "1", "USERS_HOOK": "ran"}))
        ray.shutdown()


@scenario
def the_users_dictionary_is_not_changed():
    safe_ml.patch()
    runtime_env = {"env_vars": {"USERS_A": "1"}}
    before = copy.deepcopy(runtime_env)
    ray.init(runtime_env=runtime_env)
    same(look_in_task()["on"], ALL)
    same(runtime_env, before)


@scenario
def errors_in_pickling_stay_rays():
    import threading

    class LoadsBadly:
        def __reduce__(self):
            return int, ("not a number",)

    safe_ml.patch()
    lock, bad = threading.Lock(), LoadsBadly()
    with raises(TypeError, "Could not serialize the function"):
        ray.remote(lambda: lock).remote()
    with raises(RuntimeError, "failed to import on the worker", "not a number"):
        ray.get(ray.remote(lambda: bad).remote())
    same(safe_ml.status()["ray-workers"].state, "applied")


def python(source, **options):
    return subprocess.run(
        [sys.executable, "-c", source], capture_output=True, text=True, check=True, **options
    )


@scenario
def another_job_that_calls_our_actor_stays_stock():
    safe_ml.patch()
    ray.init(namespace="shared")
    actor = ray.remote(probes.Looker).options(name="ours").remote()
    ray.get(actor.look.remote())
    other = """if True:
        import json, probes, ray
        ray.init(namespace="shared", log_to_driver=False)
        def call():
            return ray.get(ray.get_actor("ours").look.remote())["on"], probes.look()["on"]
        print(json.dumps([call(), ray.get(ray.remote(call).remote())]))
    """
    same(json.loads(python(other).stdout.splitlines()[-1]), [[ALL, []]] * 2)


@scenario
def workers_without_safe_ml_run_and_the_driver_hears_once():
    # Without site, the checkout's editable install is not found, although its neighbours are.
    path = os.pathsep.join([os.path.dirname(probes.__file__), sysconfig.get_path("purelib")])
    bare = {"py_executable": f"{sys.executable} -S", "env_vars": {"PYTHONPATH": path}}
    driver = f"""if True:
        import safe_ml.autopatch, probes, ray, time
        for _ in range(3):
            assert probes.look_in_actor(runtime_env={bare})["on"] == []
        assert probes.look_in_task()["on"]
        time.sleep(3)  # Ray polls its workers' logs.
    """
    log = python(driver).stderr
    assert log.count("runs without the fixes") == 1 and "No module named 'safe_ml'" in log, log


@scenario
def a_submitted_job_with_its_own_hook():
    from ray.job_submission import JobSubmissionClient

    jobs = JobSubmissionClient(DASHBOARD)
    del os.environ["RAY_ADDRESS"]
    driver = "import json, probes; print('FOUND', json.dumps(probes.look_in_task()))"
    job = jobs.submit_job(
        entrypoint=f'{sys.executable} -m safe_ml run -c "{driver}"',
        runtime_env={"worker_process_setup_hook": "probes.users_hook", "env_vars": {"SAFE_ML_CPUS": "3"}},
    )
    eventually(lambda: jobs.get_job_status(job).is_terminal(), seconds=180)
    log = jobs.get_job_logs(job)
    assert jobs.get_job_status(job) == "SUCCEEDED", log
    found = json.loads(log.rpartition("FOUND")[2].splitlines()[0])
    same((found["on"], found["env"]), (ALL, {"SAFE_ML_CPUS": "3", "USERS_HOOK": "ran"}))


@scenario
def the_manuals_recipe():
    Path("train.py").write_text("import probes; print('on in a task:', probes.look_in_task()['on'])")
    env = dict(os.environ, RAY_ADDRESS=DASHBOARD)
    done = subprocess.run(["bash", "-c", os.environ["RECIPE"]], env=env, capture_output=True, text=True)
    assert f"on in a task: {ALL}" in done.stdout, done


@scenario
def ray_client():
    driver = f"""if True:
        import json, probes, ray, safe_ml
        safe_ml.patch(only={FEW})
        ray.init({CLIENT!r}, runtime_env={{"env_vars": {{"USERS_A": "1"}}}})
        subtract = ray.remote(lambda original, connection: original - connection)
        assert ray.get(subtract.remote(original=3, connection=2)) == 1, "keywords may have any name"
        print(json.dumps([probes.look_in_task(), probes.look_in_actor()]))
    """
    for found in json.loads(python(driver, env=dict(os.environ, SAFE_ML_CPUS="3")).stdout.splitlines()[-1]):
        same((set(found["on"]), found["env"]), (set(FEW), {"SAFE_ML_CPUS": "3", "USERS_A": "1"}))


@scenario
def a_swapped_import_sends_its_frameworks_fixes():
    driver = (
        "import safe_ml.tensorflow, probes; print(probes.look_in_task()['on'] == probes.look()['on'] != [])"
    )
    same(python(driver).stdout.splitlines()[-1], "True")


main(around=fresh_job)
