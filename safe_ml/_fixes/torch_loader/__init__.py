"""torch-loader: batches leave PyTorch's workers through a few reused blocks of memory."""

from __future__ import annotations

from typing import TYPE_CHECKING

from safe_ml._core.fix import After, Fix, Risk, Symptom

if TYPE_CHECKING:
    from safe_ml._core.fix import Versions

OLDEST = (1, 12)


def _risk(versions: Versions) -> Risk | None:
    if (versions.get("torch") or ()) >= OLDEST:
        return Risk("DataLoader workers can exhaust descriptors or /dev/shm")
    return None


FIX = Fix(
    "torch-loader",
    frameworks=["torch"],
    # The hook checks the private names itself, after the version: an older PyTorch is no failure.
    hooks=[After("torch.utils.data.dataloader", ".patch:apply")],
    cause="DataLoader puts each tensor in a file of its own in /dev/shm, and holds a descriptor for it.",
    remedy="Sends batches through a few reused blocks of memory, and raises if one cannot be sent.",
    affected="PyTorch 1.12.1 and 2.13",
    symptoms=[
        Symptom(
            "`Too many open files. Communication with the workers ...`",
            r"Too many open files\. Communication with the workers",
        ),
        Symptom(
            "`unable to allocate shared memory(shm) for file </torch_...>`",
            r"unable to (allocate shared memory\(shm\) for|write to) file </torch_",
        ),
        Symptom(
            "`Unexpected bus error encountered in worker`",
            r"Unexpected bus error encountered in worker|\) is killed by signal: Bus error",
        ),
        Symptom(
            "`unable to open shared memory object </torch_...>`",
            r"unable to (open shared memory object|mmap \d+ bytes from file) </torch_",
        ),
        Symptom(
            "`received 0 items of ancdata` in `rebuild_storage_fd`",
            r"received 0 items of ancdata|ConnectionResetError|OSError: \[Errno 24\]",
            near=r"rebuild_storage_fd|torch[/\\]multiprocessing[/\\]reductions",
        ),
        Symptom(
            "`AssertionError: can only test a child process`",
            r"can only (test|join) a child process",
            near=r"_shutdown_workers",
        ),
        Symptom("The loop hangs after a worker has printed `cannot pickle`"),
    ],
    next_step="Tensors that are shared on purpose, or put on a queue of your own, still use /dev/shm.",
    risk=_risk,
)
