"""PyTorch's DataLoader with 2 workers: batches per second and peak memory, beside stock and others.

SPDL's loader is included if it is installed. Arguments choose workloads by the start of their names.
"""

import contextlib
import json
import multiprocessing
import os
import sys
import time
from importlib.util import find_spec
from pathlib import Path

from harness import measure, paired_times, report

BATCH = 32
IMAGE = (3, 224, 224)
# The batches in an epoch, and the target.
WORKLOADS = {
    "32x64 floats and labels": (1500, "2.5x"),
    "32x3x224x224 floats": (100, "6x"),
    "dictionaries of tokens": (700, "0.95x"),
    "slices of a dataset's tensor": (1500, "0.95x"),
    "own collate function, images": (25, "0.95x"),
    "lists of 32 tensors": (50, "0.95x"),
    "NumPy arrays, small": (3000, "0.95x"),
    "NumPy arrays, images": (15, "0.95x"),
    "Python objects": (1000, "0.95x"),
    "costly samples": (50, "0.95x"),
}


class Samples:
    def __init__(self, samples, length, cost=0):
        self.samples, self.length, self.cost = samples, length, cost

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        for _ in range(self.cost):
            pass
        return self.samples[index % len(self.samples)]


def first(samples):
    return samples[0]


def cloned(samples):
    return [sample.clone() for sample in samples]


def loader_arguments(name):
    import numpy as np
    import torch

    rows, images = torch.rand(BATCH, 64), torch.rand(BATCH, *IMAGE)
    tokens = torch.ones(128, dtype=torch.int64)
    samples, collate = {
        "32x64 floats and labels": ([(row, 1) for row in rows], None),
        "32x3x224x224 floats": (list(images), None),
        "dictionaries of tokens": ([{"ids": tokens, "mask": tokens, "label": 1}], None),
        "slices of a dataset's tensor": (list(torch.rand(33, 256, 1024)), first),
        "own collate function, images": (list(images), torch.stack),
        "lists of 32 tensors": (list(rows), cloned),
        "NumPy arrays, small": (list(rows.numpy()), np.stack),
        "NumPy arrays, images": (list(images.numpy()), np.stack),
        "Python objects": ([{"text": f"{n} " * 100, "ids": list(range(50))} for n in range(BATCH)], list),
        "costly samples": (list(rows), None),
    }[name]
    dataset = Samples(samples, WORKLOADS[name][0] * BATCH, 20000 if name == "costly samples" else 0)
    return {"dataset": dataset, "batch_size": BATCH, "collate_fn": collate}


def touch(batch):
    """Read from every page, so that memory which is mapped but not yet faulted in counts too."""
    data = batch[0] if isinstance(batch, list) else batch
    if hasattr(data, "reshape"):
        data.reshape(-1)[::1024].sum()


def epoch_seconds(loader):
    started = time.perf_counter()
    for batch in loader:
        touch(batch)
    return time.perf_counter() - started


def speeds(name):
    import torch
    from torch.utils.data import DataLoader

    from safe_ml import SafeTorchDataLoader

    torch.set_num_threads(1)
    arguments = loader_arguments(name)
    stock, safe = (kind(**arguments, num_workers=2) for kind in (DataLoader, SafeTorchDataLoader))
    times = paired_times(lambda patched: epoch_seconds(safe if patched else stock), duration=20)
    seconds = dict(zip(("safe", "stock"), times))
    seconds["num_workers=0"] = epoch_seconds(DataLoader(**arguments))
    if find_spec("spdl") and name in list(WORKLOADS)[:3]:
        from spdl.dataloader import get_pytorch_dataloader

        seconds["SPDL"] = epoch_seconds(
            get_pytorch_dataloader(**arguments, num_workers=2, multiprocessing_context="fork")
        )
    return {key: len(stock) / each for key, each in seconds.items()}


def mib_in_use():
    """The private memory of this process and its workers, and all of the machine's shared memory.

    A batch that waits in a socket, or a block that waits to be used again, is mapped by no process.
    """
    sources = {"/proc/meminfo": "Shmem:"}
    for pid in [os.getpid(), *(child.pid for child in multiprocessing.active_children())]:
        sources[f"/proc/{pid}/smaps_rollup"] = "Pss_Anon:"
    total = 0
    for path, field in sources.items():
        with contextlib.suppress(OSError, IndexError):  # The worker has ended.
            total += int(Path(path).read_text().split(field)[1].split()[0])
    return total / 1024


def memory(variant, sizes):
    import torch
    from torch.utils.data import DataLoader

    from safe_ml import SafeTorchDataLoader

    torch.set_num_threads(1)
    counts = [BATCH if sizes == "equal" else 4 + n * 37 % 90 for n in range(24)]
    loader = {"stock": DataLoader, "safe": SafeTorchDataLoader}[variant](
        [torch.rand(IMAGE)], batch_sampler=[[0] * count for count in counts], num_workers=2
    )
    before = peak = mib_in_use()
    for batch in loader:
        touch(batch)
        time.sleep(0.05)  # A step, during which the workers get ahead.
        peak = max(peak, mib_in_use())
    return peak - before


def main(chosen):
    print("PyTorch DataLoader with 2 workers; whole epochs, and the consumer reads from every page")
    for name, (_, target) in WORKLOADS.items():
        if name.startswith(chosen):
            speed = measure(__file__, "--speeds", name)
            safe = speed.pop("safe")
            for against, baseline in speed.items():
                report(name, safe, baseline, "batches/s", against, target if against == "stock" else "")
    for sizes in ("equal", "varying") if "peak".startswith(chosen) else ():
        safe, stock = (measure(__file__, "--memory", variant, sizes) for variant in ("safe", "stock"))
        report(f"peak memory, image batches of {sizes} size", safe, stock, "MiB", target="1.25x at most")


if __name__ == "__main__":
    if sys.argv[1:2] in (["--speeds"], ["--memory"]):
        print(json.dumps({"--speeds": speeds, "--memory": memory}[sys.argv[1]](*sys.argv[2:])))
    else:
        main(tuple(sys.argv[1:]) or "")
