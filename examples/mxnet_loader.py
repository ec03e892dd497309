"""Keeps an epoch of batches from a DataLoader with workers, under a limit of 256 open files."""

import resource

import numpy as np

if "bool" not in vars(np):
    np.bool = bool  # Gets stock MXNet past its import, which is another fault: see mxnet_import.py.

from mxnet.gluon.data import ArrayDataset, DataLoader

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    x = np.arange(2400, dtype="float32").reshape(1200, 2)
    batches = list(DataLoader(ArrayDataset(x, x[:, 0]), batch_size=2, num_workers=2))
    assert (np.concatenate([data.asnumpy() for data, _ in batches]) == x).all()
    print(f"kept {len(batches)} batches, all correct")
