"""Keeps an epoch of batches from a PyTorch DataLoader with workers, under a limit of 256 open files."""

import resource

import torch
from torch.utils.data import DataLoader, TensorDataset

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    x = torch.arange(2400.0).reshape(1200, 2)
    batches = list(DataLoader(TensorDataset(x, x[:, 0]), batch_size=2, num_workers=2))
    assert torch.equal(torch.cat([data for data, _ in batches]), x)
    print(f"kept {len(batches)} batches, all correct")
