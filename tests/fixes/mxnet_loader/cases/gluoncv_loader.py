"""GluonCV's RandomTransformDataLoader, which has a pool of its own."""

from faults import die, failing, logged
from gluoncv.data.dataloader import RandomTransformDataLoader
from loaders import flat, mx, np
from randomness import noise
from tests.in_script import main, same, scenario


def open_loader(transform, samples):
    dataset = mx.gluon.data.SimpleDataset(samples)
    return RandomTransformDataLoader([transform], dataset, batch_size=2, num_workers=2)


@scenario
def streams_are_distinct():
    # Stock's second loader repeats the first, whichever worker gets which batch.
    values = [value for _ in range(2) for value in flat(open_loader(noise, range(16)))]
    assert len(set(values)) == 96, "streams repeat"


@scenario
def killed_worker_is_replaced():
    with logged() as lines:
        same(flat(open_loader(np.float32, failing(die))), list(range(20)))
    assert len(lines) == 1 and "SIGKILL" in lines[0], lines


if __name__ == "__main__":
    main()
