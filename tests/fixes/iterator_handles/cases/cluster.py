"""A loopback cluster whose tasks are killed and restarted. This process serves the second worker."""

import json
import subprocess
import sys
import threading
import time
from pathlib import Path

import jobs as shared
from jobs import Dataset, Job, OnEverySession, exists, logged, numbers, restarted, tf, v1, fresh_graph
from tests.in_script import main, raises, same, scenario
from tools.ports import free_addresses

import safe_ml

ADDRESSES = free_addresses(3)
CLUSTER = {"ps": ADDRESSES[:1], "worker": ADDRESSES[1:]}
TARGETS = ["grpc://" + address for address in CLUSTER["worker"]]


class Task:
    def __init__(self, job):
        script = Path(shared.__file__).with_name("task.py")
        self._command = [sys.executable, str(script), json.dumps(CLUSTER), job, "0"]
        self.start()

    def start(self):
        self._child = subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def wait_until_up(self):
        same(self._child.stdout.readline().strip(), b"up")

    def kill(self):
        self._child.kill()
        self._child.communicate()

    def restart(self):
        self.kill()
        self.start()
        self.wait_until_up()


ps, worker = Task("ps"), Task("worker")
second_worker = v1.train.Server(CLUSTER, job_name="worker", task_index=1)
ps.wait_until_up()
worker.wait_until_up()


def on_worker(index):
    return v1.device(v1.train.replica_device_setter(ps_tasks=1, worker_device=f"/job:worker/task:{index}"))


def training_job():
    """Each step needs the parameter server before it reads, so a step that fails takes no element."""
    which = v1.placeholder(tf.string, [])
    iterator = v1.data.Iterator.from_string_handle(which, tf.int64, tf.TensorShape([]))
    with tf.control_dependencies([v1.assign_add(v1.train.get_or_create_global_step(), 1)]):
        return Job((which, iterator.get_next()))


def open_on_worker(job, index, **options):
    config = v1.ConfigProto(device_filters=["/job:ps", f"/job:worker/task:{index}"])
    return job.open(TARGETS[index], config=config, **options)


@scenario
def on_stock_a_restarted_parameter_server_breaks_the_handle_but_not_when_patched():
    jobs = []
    for turn in (safe_ml.unpatch, safe_ml.patch):
        turn()
        with tf.Graph().as_default(), on_worker(0):
            source, job = numbers(), training_job()
            jobs.append((job, open_on_worker(job, 0).start(source)))
    same([job.read(handle) for job, handle in jobs], [[0, 1, 2]] * 2)
    ps.restart()
    (stock, stock_handle), (patched, handle) = jobs
    with stock, raises(tf.errors.NotFoundError, "Iterator"):
        stock.read(stock_handle)
    with patched:
        same(patched.read(handle), [3, 4, 5])
    assert len(stock.sessions) > 1 and len(patched.sessions) > 1
    assert not exists(TARGETS[0], handle)
    restarted()


@scenario
def two_workers_through_the_loss_of_the_parameter_server_and_then_of_one_worker():
    jobs, sources = [], []
    for index in (0, 1):
        with tf.Graph().as_default(), on_worker(index):
            source, job = numbers(1000 * index), training_job()
            jobs.append((job, open_on_worker(job, index, is_chief=index == 0).start(source)))
            sources.append(source)

    def read_both():
        return [job.read(handle) for job, handle in jobs]

    same(read_both(), [[0, 1, 2], [1000, 1001, 1002]])
    ps.restart()
    same(read_both(), [[3, 4, 5], [1003, 1004, 1005]])
    assert all(len(job.sessions) > 1 for job, _ in jobs)
    restarted()
    worker.restart()
    same(read_both(), [[0, 1, 2], [1006, 1007, 1008]])
    restarted(sources[0])
    jobs[0][0].recover()
    same(read_both(), [[3, 4, 5], [1009, 1010, 1011]])
    for target, (job, handle) in zip(TARGETS, jobs):
        job.session.close()
        assert not exists(target, handle)
    restarted()


@scenario
def the_parameter_server_dies_during_the_repair():
    with on_worker(1):
        first = v1.get_variable("first", initializer=tf.constant(5, tf.int64))
        source, job = v1.data.make_initializable_iterator(Dataset.range(first, 100), "mine"), training_job()

    def fail_the_repair(session):
        if len(job.sessions) == 1:
            ps.restart()

    with open_on_worker(job, 1, hooks=[OnEverySession(fail_the_repair)]):
        handle = job.start(source)
        same(job.read(handle), [5, 6, 7])
        v1.Session.reset(TARGETS[1], config=v1.ConfigProto(device_filters=["/job:ps", "/job:worker/task:1"]))
        same(job.read(handle), [5, 6, 7])
    assert len(job.sessions) > 2
    restarted(source)


@scenario
def the_parameter_server_dies_while_a_step_waits_for_input():
    waiting, go_on = threading.Event(), threading.Event()

    def stall(number):
        if number == 3:
            waiting.set()
            go_on.wait(120)
        return number

    def disturb():
        waiting.wait(120)
        time.sleep(1)
        ps.restart()
        go_on.set()

    with on_worker(1):
        data = Dataset.range(100).map(lambda x: tf.reshape(v1.py_func(stall, [x], tf.int64), []))
        source, job = v1.data.make_initializable_iterator(data.prefetch(1)), Job()
        with tf.control_dependencies([v1.assign_add(v1.train.get_or_create_global_step(), job.item)]):
            job.item = tf.identity(job.item)
    with open_on_worker(job, 1):
        handle = job.start(source)
        threading.Thread(target=disturb).start()
        seen = job.read(handle, 6)
    # TensorFlow 1.15 lets the read finish, and only its element is lost.
    if seen == [0, 1, 2, 4, 5, 6]:
        restarted()
    else:
        same(seen, [0, 1, 2, 0, 1, 2])
        restarted(source)


@scenario
def closing_does_not_wait_for_a_dead_task():
    with on_worker(0):
        source, job = numbers(), training_job()
    with open_on_worker(job, 0):
        handle = job.start(source)
        # First, because TensorFlow 1.15's own close waits for a dead task for ever.
        job.raw.close()
        ps.kill()
    assert not logged, logged
    with tf.Graph().as_default(), v1.device("/job:worker/task:0"):
        sources, job = [numbers(), numbers()], Job()
        job.open(TARGETS[1], config=v1.ConfigProto(device_filters=["/job:worker"]))
    with job:
        assert not exists(TARGETS[0], handle)
        for source in sources:
            job.start(source)
        job.raw.close()
        worker.kill()
    same(["could not be released" in line for line in logged], [True, True])


if __name__ == "__main__":
    main(fresh_graph)
