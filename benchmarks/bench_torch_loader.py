"""PyTorch's DataLoader with 2 workers: batches per second and memory, beside stock and num_workers=0."""

import json
import sys
import time
from functools import partial

from harness import compare, measure, mib_with_workers, report

BATCH = 32
IMAGE = (3, 224, 224)
# The shape of a sample, whether it has a label, the loops of Python that it costs, the batches in an
# epoch, and the target.
WORKLOADS = {
    "32x64 floats": ((64,), False, 0, 2000, "4x"),
    "32x64 floats and 32 labels": ((64,), True, 0, 2000, "4x"),
    "32x3x224x224 floats": (IMAGE, False, 0, 150, "3x"),
    "32x64 floats, costly samples": ((64,), False, 20000, 60, "1x"),
}


class Samples:
    def __init__(self, shape, labelled, cost, length):
        import torch

        self.samples, self.cost, self.length = list(torch.rand(BATCH, *shape)), cost, length
        if labelled:
            self.samples = [(sample, 1) for sample in self.samples]

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        for _ in range(self.cost):
            pass
        return self.samples[index % BATCH]


def loaders(dataset, batch_size):
    from torch.utils.data import DataLoader

    from safe_ml import SafeTorchDataLoader

    return {
        "stock": DataLoader(dataset, batch_size, num_workers=2),
        "safe": SafeTorchDataLoader(dataset, batch_size, num_workers=2),
        "num_workers=0": DataLoader(dataset, batch_size),
    }


def touch(batch):
    """Read from every page, so that memory which is mapped but not yet faulted in counts too."""
    (batch[0] if isinstance(batch, list) else batch).view(-1)[::1024].sum()


def epoch(loader):
    started = time.perf_counter()
    for batch in loader:
        touch(batch)
    return {"speed": len(loader) / (time.perf_counter() - started)}


def bare_copies(dataset):
    """The floor: one process stacks the samples into the same memory again and again."""
    import torch

    batch, count = torch.stack(dataset.samples), len(dataset) // BATCH
    started = time.perf_counter()
    for _ in range(count):
        torch.stack(dataset.samples, out=batch)
    return {"speed": count / (time.perf_counter() - started)}


def speeds(name):
    import torch

    torch.set_num_threads(1)
    shape, labelled, cost, batches, _ = WORKLOADS[name]
    dataset = Samples(shape, labelled, cost, batches * BATCH)
    variants = {key: partial(epoch, loader) for key, loader in loaders(dataset, BATCH).items()}
    if shape == IMAGE:
        variants["a bare copy"] = partial(bare_copies, dataset)
    return {key: figures["speed"] for key, figures in compare(variants, rounds=5).items()}


def memory(batch_size):
    loader = loaders(Samples(IMAGE, False, 0, 24 * batch_size), batch_size)["safe"]
    before = peak = mib_with_workers()
    for batch in loader:
        touch(batch)
        peak = max(peak, mib_with_workers())
    return {"MiB": peak - before}


def main():
    print("PyTorch DataLoader with 2 workers; whole epochs, and the consumer reads from every page")
    for name, (*_, target) in WORKLOADS.items():
        speed = measure(__file__, "speeds", name)
        safe = speed.pop("safe")
        for against, baseline in speed.items():
            report(name, safe, baseline, "batches/s", against, target if against == "stock" else "")
    usual, tenfold = (measure(__file__, "memory", size)["MiB"] for size in (BATCH, 10 * BATCH))
    report("memory for image batches of 320", tenfold, usual, "MiB", "batches of 32", "about 10x")


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        print(json.dumps(speeds(sys.argv[2]) if sys.argv[1] == "speeds" else memory(int(sys.argv[2]))))
