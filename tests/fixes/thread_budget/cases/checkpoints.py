"""Restores checkpoints that were written with other interleaves running sequentially, under a limit of 200.

An interleave without parallel calls is the op that any release of safe_ml puts in a parallel one's place.
"""

import gc
import tempfile

import tensorflow as tf

from tests.in_script import main, raises, same, scenario

Dataset = tf.data.Dataset
# Later releases cancel an iterator as they start to restore it, so it is of no use after a failure.
OUTLIVES_FAILURE = tuple(map(int, tf.__version__.split(".")[:2])) <= (2, 16)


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
def with_a_seeded_random_op():
    def pipeline(calls):
        options = tf.data.Options()
        options.experimental_external_state_policy = tf.data.experimental.ExternalStatePolicy.IGNORE
        data = Dataset.range(99).interleave(pair, 4, num_parallel_calls=calls)
        data = data.map(lambda x: x + tf.random.uniform([], 0, 2, tf.int64, seed=3) // 2)
        return data.with_options(options)

    resumes(lambda: pipeline(None), lambda: pipeline(2))


@scenario
def the_other_kind_over_another_source_fails_and_leaves_the_position():
    dataset = Dataset.range(30).interleave(pair, 4, num_parallel_calls=2)
    expected, iterator = rest_of(dataset)[1:], iter(dataset)
    next(iterator)
    with tempfile.TemporaryDirectory() as folder:
        write(Dataset.range(99).skip(1).interleave(pair, 4), folder + "/position")
        with raises(tf.errors.NotFoundError, "ParallelInterleave"):
            tf.train.Checkpoint(position=iterator).read(folder + "/position")
    if OUTLIVES_FAILURE:
        same(rest_of(iterator), expected)


def fails_to_read_another_pipelines_checkpoint(iterator):
    with tempfile.TemporaryDirectory() as folder:
        write(Dataset.range(99).skip(1), folder + "/position")
        with raises(tf.errors.NotFoundError, "Interleave"):
            tf.train.Checkpoint(position=iterator).read(folder + "/position")


def failure_is_like_stocks(inputs, **settings):
    """A pipeline with no parallel interleave is left to TensorFlow, so it shows what stock does."""
    options = tf.data.Options()
    for name, value in settings.items():
        if hasattr(options, name):
            setattr(options, name, value)

    def two_epochs(calls):
        dataset = inputs().interleave(pair, 4, num_parallel_calls=calls).with_options(options)
        iterator = iter(dataset)
        for _ in range(4):
            next(iterator)
        fails_to_read_another_pipelines_checkpoint(iterator)
        return rest_of(iterator), rest_of(dataset)

    if OUTLIVES_FAILURE:
        same(two_epochs(2), two_epochs(None))


@scenario
def failure_in_a_reshuffled_pipeline():
    failure_is_like_stocks(lambda: Dataset.range(30).shuffle(30, seed=1))


@scenario
def failure_with_a_seeded_random_op():
    failure_is_like_stocks(
        lambda: Dataset.range(99).map(lambda _: tf.random.uniform([], 0, 999, tf.int64, seed=3)),
        experimental_external_state_policy=tf.data.experimental.ExternalStatePolicy.IGNORE,
    )


@scenario
def failure_with_symbolic_checkpoints():
    failure_is_like_stocks(lambda: Dataset.range(30), experimental_symbolic_checkpoint=True)


@scenario
def further_restores_after_a_switch():
    def pipeline(calls):
        inputs = Dataset.range(8).shuffle(8, seed=1)
        return inputs.interleave(
            lambda k: Dataset.range(k, k + 5).interleave(pair, 4, num_parallel_calls=calls), 2
        )

    with tempfile.TemporaryDirectory() as folder:
        written, dataset = pipeline(None), pipeline(2)
        expected, own_expected = write(written, folder + "/other"), write(dataset, folder + "/own")
        iterator = iter(dataset)
        checkpoint = tf.train.Checkpoint(position=iterator)
        checkpoint.read(folder + "/other")
        same(rest_of(dataset), rest_of(written))  # The next epoch is reshuffled alike.
        if OUTLIVES_FAILURE:
            fails_to_read_another_pipelines_checkpoint(iterator)
        same(rest_of(iterator), expected)
        checkpoint.read(folder + "/own")
        same(rest_of(iterator), own_expected)
        # The user's dataset is still parallel, so this needs no switch.
        tf.train.Checkpoint(position=iter(dataset)).read(folder + "/own")


@scenario
def restores_after_a_failure():
    def pipeline(calls):
        return Dataset.range(99).interleave(pair, 4, num_parallel_calls=calls).prefetch(2)

    with tempfile.TemporaryDirectory() as folder:
        expected, iterator = write(pipeline(None), folder + "/position"), iter(pipeline(2))
        next(iterator)
        fails_to_read_another_pipelines_checkpoint(iterator)
        tf.train.Checkpoint(position=iterator).read(folder + "/position")
    same(rest_of(iterator), expected)


if __name__ == "__main__":
    main()
