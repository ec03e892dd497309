"""Starts a framework, forks all the children at once, and reports how each ended.

The stuck ones can never go on. The healthy ones wait, each in its own way, for longer than that takes
to find out.
"""

import multiprocessing
import os
import queue
import signal
import sys
import tempfile
import threading
import time
import warnings

import numpy as np

from tests.in_script import main

warnings.simplefilter("ignore")
FORK = multiprocessing.get_context("fork")
RELEASED = FORK.Event()
# Longer than the fix takes to end a stuck child.
LONG_S = 6


def tasks():
    return len(os.listdir("/proc/self/task"))


def in_a_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def wait_for_a_signal():
    lock = threading.Lock()
    lock.acquire()
    signal.signal(signal.SIGALRM, lambda *_: lock.release())
    signal.alarm(LONG_S)
    lock.acquire()


def wait_on_a_queue():
    items = queue.Queue()
    threading.Timer(LONG_S, items.put, [1]).start()
    items.get()


def compute_in_bursts():
    while not RELEASED.wait(0.1):
        sum(range(100_000))


def fork_again():
    with warnings.catch_warnings():
        warnings.simplefilter("always", DeprecationWarning)
        if os.fork() == 0:
            os._exit(0)
    os.wait()


def receive_a_blocked_signal():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    os.kill(os.getpid(), signal.SIGUSR1)
    time.sleep(0.2)
    signal.sigwait([signal.SIGUSR1])


def see_one_thread():
    assert threading.active_count() == 1


def have_one_task():
    assert tasks() == 1


WAITS = {
    "sleep": lambda: time.sleep(LONG_S),
    "shared_lock": RELEASED.wait,
    "lock_and_signal": wait_for_a_signal,
    "queue": wait_on_a_queue,
    "computation": compute_in_bursts,
    "exec": lambda: os.execv(sys.executable, [sys.executable, "-S", "-c", ""]),
    "fork_again": fork_again,
    "sigwait": receive_a_blocked_signal,
    "own_threads": see_one_thread,
}


def start(work):
    errors = tempfile.TemporaryFile()  # noqa: SIM115
    child = FORK.Process(target=lambda: (os.dup2(errors.fileno(), 2), work()))
    child.start()
    return child, errors


def outcomes(stuck, healthy):
    """Each child's exit status, or None if it still waits, and what it printed."""
    patched = "safe_ml" in sys.modules
    time.sleep(0.5)  # Lets the pools fall asleep, so that no lock is held at the fork.
    children = {name: start(work) for name, work in {**stuck, **(healthy if patched else {})}.items()}
    time.sleep(LONG_S)
    deadline = time.monotonic() + (60 if patched else 0)
    results = {}
    for name, (child, errors) in children.items():
        if name not in stuck:
            RELEASED.set()
        child.join(max(0, deadline - time.monotonic()))
        errors.seek(0)
        results[name] = [child.exitcode, errors.read().decode()]
        child.kill()
    return {"stuck": {name: results.pop(name) for name in stuck}, "healthy": results}


def after(first, works):
    return {name: lambda work=work: (first(), work()) for name, work in works.items()}


def tensorflow():
    import tensorflow as tf

    v1 = tf.compat.v1
    v1.enable_eager_execution(v1.ConfigProto(intra_op_parallelism_threads=2, inter_op_parallelism_threads=2))
    large = np.ones((600, 600), "float32")
    function = tf.function(lambda x: tf.reduce_sum(x @ x), autograph=False)
    function(large)
    with tf.Graph().as_default():
        fed = v1.placeholder(tf.float32)
        product, session = fed @ fed, v1.Session()
    session.run(product, {fed: large})
    stuck = {
        "large_op": lambda: tf.matmul(large, large),
        "function": lambda: function(large),
        "in_a_thread": lambda: in_a_thread(lambda: function(large)),
        "session": lambda: session.run(product, {fed: large}),
    }
    stuck["after_using_a_queue"] = lambda: (FORK.Queue().put(1), function(large))
    stuck["with_a_signal_handler"] = lambda: (signal.signal(signal.SIGTERM, print), function(large))
    if tf.__version__.startswith("2"):
        # Its autotuner is a thread that keeps waking.
        tuned = tf.data.Dataset.range(99).map(lambda x: x + 1, num_parallel_calls=-1).prefetch(-1)
        # The first iterator of a process also starts a logger, which sleeps, so the parent makes none.
        stuck["beside_an_autotuner_and_a_logger"] = lambda: [function(large) for _ in tuned]

    def small_op():
        assert int(tf.constant(1) + 1) == 2

    def wait_in_an_op_for_a_thread():
        items = tf.queue.FIFOQueue(1, tf.int32)
        threading.Timer(LONG_S, items.enqueue, [1]).start()
        items.dequeue()

    def near_a_task_limit():
        os.environ["SAFE_ML_MAX_THREADS"] = "10"
        small_op()
        have_one_task()

    def py_function(wait):
        return lambda: tf.py_function(lambda: wait() and None, [], [])

    healthy = {
        **after(small_op, WAITS),
        "no_op_and_no_thread": have_one_task,
        "near_a_task_limit": near_a_task_limit,
        "py_function_on_a_lock": py_function(wait_for_a_signal),
        "py_function_on_a_queue": py_function(wait_on_a_queue),
        "op_that_waits_for_a_thread": wait_in_an_op_for_a_thread,
    }
    stuck["after_a_fork_of_its_own"] = lambda: (small_op(), fork_again(), function(large))
    return outcomes(stuck, healthy)


def jax():
    import jax

    def compute(size):
        return jax.jit(lambda x: (x @ x).sum())(jax.numpy.ones((size, size)))

    compiled, large = jax.jit(lambda x: (x @ x).sum()), jax.numpy.ones((400, 400))
    ready = compiled(large).block_until_ready()
    stuck = {"new_function": lambda: float(compute(500)), "result": lambda: float(compiled(large))}
    if os.uname().machine == "x86_64":
        stuck["block_until_ready"] = lambda: compiled(large).block_until_ready()
    return outcomes(stuck, after(lambda: float(ready), WAITS))


if __name__ == "__main__":
    main()
