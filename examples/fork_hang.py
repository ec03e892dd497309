"""Computes in a child that is forked after TensorFlow has started, and falls back on spawn if that fails.

On stock TensorFlow the forked child neither answers nor ends.
"""

import multiprocessing

import tensorflow as tf


def compute(size):
    return float(tf.function(lambda x: tf.reduce_sum(x @ x))(tf.ones((size, size))))


def status_of_a_child(method, patience):
    child = multiprocessing.get_context(method).Process(target=compute, args=(400,))
    child.start()
    child.join(patience)
    if child.is_alive():
        child.kill()
        raise SystemExit(f"the child made by {method} still hangs after {patience} s, and has said nothing")
    return child.exitcode


if __name__ == "__main__":
    compute(300)
    forked = status_of_a_child("fork", 12)
    spawned = status_of_a_child("spawn", 120)
    print(f"the forked child ended with status {forked}, and the spawned one with {spawned}")
