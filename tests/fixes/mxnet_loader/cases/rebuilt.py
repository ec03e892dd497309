"""What the three random streams give in loaders that are rebuilt for each epoch."""

import random

from loaders import Loader, Samples, flat, mx, np
from tests.in_script import main, scenario

SEED = {"numpy": np.random.seed, "python": random.seed, "mxnet": lambda number: mx.random.seed(number)}


def noise(_):
    return np.array([np.random.rand(), random.random(), mx.nd.random.uniform(dtype="float64").asscalar()])


def unseed():
    random.seed()
    if hasattr(np.random, "set_bit_generator"):
        np.random.set_bit_generator(np.random.MT19937())
    else:
        np.random.seed()


def two_loaders(seeded, habit):
    unseed()
    epochs = []
    for epoch in range(2):
        for name in seeded if epoch == 0 or habit == "each epoch" else ():
            SEED[name](7)
        if habit == "once, with draws":
            noise(0)
        epochs.append(flat(Loader(Samples(1, noise), 1, num_workers=1)))
    return dict(zip(SEED, zip(*epochs)))


@scenario
def every_habit():
    # MXNet's come last, because its generator cannot be made unseeded again.
    choices = [["numpy"], ["python"], ["mxnet"], list(SEED)]
    habits = ["once", "once, with draws", "each epoch"]
    return [[seeded, habit, two_loaders(seeded, habit)] for seeded in choices for habit in habits]


@scenario
def all_seeded_each_epoch():
    return [[list(SEED), "each epoch", two_loaders(SEED, "each epoch")]]


if __name__ == "__main__":
    main()
