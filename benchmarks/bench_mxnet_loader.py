"""The fixed DataLoader with 2 workers, beside stock and num_workers=0: batches per second, and memory."""

import json
import sys
import time
from functools import partial

from harness import compare, measure, mib_with_workers, report

import safe_ml

BATCH = 32
IMAGE = (3, 224, 224)


def to_numpy(batch):
    batch.asnumpy()


def to_new_array(batch):
    """With large batches, the allocator's page faults for the new array cost more than the loader does."""
    batch.copy().wait_to_read()


# Name: a sample's shape, the most loop turns that it costs, batches per epoch, the consumer, and the target.
WORKLOADS = {
    "32x64 floats": ((64,), 0, 600, to_numpy, "4x or more"),
    "32x3x224x224 floats": (IMAGE, 0, 20, to_numpy, "2x or more"),
    "32x3x224x224 floats, copied to a new NDArray": (IMAGE, 0, 20, to_new_array, ""),
    "32x64 floats, costly samples": ((64,), 50_000, 24, to_numpy, "1x or more"),
}


class Samples:
    def __init__(self, shape, cost, count):
        import numpy as np

        self._sample = np.random.RandomState(0).rand(*shape).astype("float32")
        self._cost, self._count = cost, count

    def __len__(self):
        return self._count

    def __getitem__(self, index):
        # Batches differ in cost, as real ones do, so an idle worker has to be given the next one.
        sum(range(self._cost * (1 + index // BATCH * 7 % 4) // 4))
        return self._sample


def loader_classes():
    """The subclass runs the patch's code, and lets stock run beside it in one process."""
    safe_ml.patch(only="mxnet-import")
    from mxnet.gluon.data import DataLoader

    return {
        "stock": partial(DataLoader, num_workers=2),
        "safe": partial(safe_ml.SafeDataLoader, num_workers=2),
        "num_workers=0": DataLoader,
    }


def epoch(loader, consume):
    started = time.perf_counter()
    for batch in loader:
        consume(batch)
    return {"speed": len(loader) / (time.perf_counter() - started)}


def speeds(name):
    shape, cost, batches, consume, _ = WORKLOADS[name]
    dataset = Samples(shape, cost, batches * BATCH)
    variants = {key: partial(epoch, make(dataset, BATCH), consume) for key, make in loader_classes().items()}
    compare(variants, rounds=1)  # Warms up.
    return {key: figures["speed"] for key, figures in compare(variants, rounds=11).items()}


def memory(batch_size):
    loader = loader_classes()["safe"](Samples(IMAGE, 0, 16 * batch_size), batch_size)
    before = peak = mib_with_workers()
    for batch in loader:
        batch.max().wait_to_read()
        peak = max(peak, mib_with_workers())
    return {"MiB": peak - before}


def main():
    print("MXNet DataLoader with 2 workers; the consumer copies each batch once")
    for name, (*_, target) in WORKLOADS.items():
        speed = measure(__file__, "speeds", name)
        report(name, speed["safe"], speed["stock"], "batches/s", target=target)
        report(name, speed["safe"], speed["num_workers=0"], "batches/s", against="num_workers=0")
    usual, tenfold = (measure(__file__, "memory", size)["MiB"] for size in (BATCH, 10 * BATCH))
    report(
        "memory for image batches of 320", tenfold, usual, "MiB", against="batches of 32", target="about 10x"
    )


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        print(json.dumps(speeds(sys.argv[2]) if sys.argv[1] == "speeds" else memory(int(sys.argv[2]))))
