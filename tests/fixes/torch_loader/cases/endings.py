"""Ends in mid-epoch, with batches alive, in the way that the argument names."""

import multiprocessing
import os
import signal
import sys
import time

from loaders import LARGE, Filled, is_filled, wait_until_idle
from torch.utils.data import DataLoader

batches = iter(DataLoader(Filled(60, LARGE), num_workers=2, persistent_workers=True))
kept = [next(batches) for _ in range(8)]
print("workers", *(worker.pid for worker in multiprocessing.active_children()), flush=True)
if sys.argv[1] == "interrupt":
    wait_until_idle(batches)
    try:
        os.killpg(0, signal.SIGINT)
        time.sleep(60)
    except KeyboardInterrupt:
        print("DONE")
        sys.exit(130)
child = os.fork()
if not child:
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
assert all(is_filled(next(batches), n) for n in range(8, 40))
print("DONE")
