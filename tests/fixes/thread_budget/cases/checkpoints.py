"""Restores checkpoints that were written with other interleaves running sequentially, under a limit of 200.

An interleave without parallel calls is the op that any release of safe_ml puts in a parallel one's place.
"""

import gc
import tempfile

import tensorflow as tf

from tests.in_script import main, raises, same, scenario

Dataset = tf.data.Dataset


def pair(k):
    return Dataset.range(10 * k, 10 * k + 2)


def rest_of(iterator):
    return [tf.nest.map_structure(int, element) for element in iterator]


def write(dataset, path):
    iterator = iter(dataset)
    for _ in range(30):
        next(iterator)
    tf.train.Checkpoint(position=iterator).write(path)
    return rest_of(iterator)


def resumes(written, restored):
    with tempfile.TemporaryDirectory() as folder:
        expected = write(written(), folder + "/position")
        gc.collect()
        iterator = iter(restored())
        tf.train.Checkpoint(position=iterator).read(folder + "/position").assert_consumed()
        assert expected
        same(rest_of(iterator), expected)


@scenario
def nested_and_shuffled():
    def pipeline(calls):
        def inner(k):
            return Dataset.range(k, k + 20).interleave(pair, 4, num_parallel_calls=calls)

        return Dataset.range(8).interleave(inner, 2, num_parallel_calls=2).shuffle(16, seed=1).repeat(2)

    resumes(lambda: pipeline(None), lambda: pipeline(2))


@scenario
def default_cycle_length():
    resumes(
        lambda: Dataset.range(30).interleave(pair, 6),
        lambda: Dataset.range(30).interleave(pair, num_parallel_calls=6),
    )


@scenario
def one_that_is_sequential_now_was_parallel():
    def pipeline(*calls):
        parts = [Dataset.range(200).interleave(pair, 43, num_parallel_calls=each) for each in calls]
        return Dataset.zip(tuple(parts))

    resumes(lambda: pipeline(None, 2, None, None), lambda: pipeline(-1, -1, -1, -1))


@scenario
def another_pipelines_checkpoint_fails_and_leaves_the_position():
    dataset = Dataset.range(30).interleave(pair, 4, num_parallel_calls=2)
    expected, iterator = rest_of(dataset)[1:], iter(dataset)
    next(iterator)
    with tempfile.TemporaryDirectory() as folder:
        write(Dataset.range(99).skip(1), folder + "/position")
        with raises(tf.errors.NotFoundError, "ParallelInterleave"):
            tf.train.Checkpoint(position=iterator).read(folder + "/position")
    same(rest_of(iterator), expected)


if __name__ == "__main__":
    main()
