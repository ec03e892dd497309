"""Most scenarios return the memory that is held at some point, in shuffle buffers."""

import copy
import os

import tensorflow as tf

from tests.in_script import main, scenario

ROWS, WIDTH = 5000, 8000
rows = tf.data.Dataset.range(ROWS).map(lambda i: tf.fill([WIDTH], tf.cast(i, tf.float32)))
shuffled = rows.shuffle(ROWS, seed=1, reshuffle_each_iteration=False).batch(100).prefetch(1)
list(rows.take(200).shuffle(9).batch(100).prefetch(1))


def buffers():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / (ROWS * WIDTH * 4)


START = buffers()


@scenario
def after_whole_epochs():
    """The most that is held between epochs, and the order of the last."""
    held = []
    for _ in range(4):
        order = [float(batch[0, 0]) for batch in shuffled]
        held.append(buffers() - START)
    return max(held), order


@scenario
def while_epochs_are_cut_short():
    """Each iterator is made while the last one, with its full buffer, still exists."""
    held = []
    for _ in range(4):
        iterator = iter(shuffled)
        next(iterator)
        list(rows.take(1))  # As a validation pass does, this looks at the heap while the buffer is full.
        held.append(buffers() - START)
    return max(held)


@scenario
def in_a_fit():
    held = []
    model = tf.keras.Sequential([tf.keras.Input((WIDTH,)), tf.keras.layers.Dense(1)])
    model.compile("sgd", "mae")
    labelled = shuffled.map(lambda x: (x, x[:, :1]))
    model.fit(rows.take(100).batch(100).map(lambda x: (x, x[:, :1])), verbose=0)
    start = buffers()
    note = tf.keras.callbacks.LambdaCallback(on_batch_end=lambda batch, logs: held.append(buffers() - start))
    model.fit(labelled, epochs=6, verbose=0, callbacks=[note])
    return max(held)


@scenario
def deep_copy():
    iterator = iter(tf.data.Dataset.range(3))
    graph = tf.compat.v1.get_default_graph()  # Stock cannot copy this.
    return [int(each) for each in copy.deepcopy(iterator, {id(graph): graph})]


if __name__ == "__main__":
    main()
