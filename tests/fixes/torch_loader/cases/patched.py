"""What the patched loader promises: batches that never change, bounded resources and clear errors."""

import contextlib
import gc
import multiprocessing
import os
import signal
import socket
import threading
import time
import warnings
from unittest import mock

import torch
from loaders import (
    LARGE,
    SMALL,
    Filled,
    block_inodes,
    blocks,
    descriptor_limit,
    descriptors,
    in_child,
    is_filled,
    keep_index_pipes_open,
    succeeded,
)
from torch.utils.data import DataLoader, default_collate

from tests.in_script import eventually, main, raises, same, scenario
from tests.interrupts import running_none_of_our_code
from tests.workers.every_worker import is_alive


@scenario
def only_a_view_or_an_array_is_kept():
    ways = [lambda batch: batch[0, 5:], lambda batch: batch.numpy(), torch.utils.dlpack.to_dlpack]
    for keep in ways:
        kept = [keep(batch) for batch in DataLoader(Filled(30, LARGE), num_workers=2)]
        if keep is ways[-1]:
            kept = map(torch.utils.dlpack.from_dlpack, kept)
        assert all(is_filled(values, n) for n, values in enumerate(kept))


@scenario
def batches_sent_on_through_a_queue():
    queue = torch.multiprocessing.Queue()
    child = in_child(lambda: all(is_filled(batch, n) for n, batch in enumerate(list(iter(queue.get, None)))))
    for batch in DataLoader(Filled(30, LARGE), num_workers=2):
        queue.put(batch)
    queue.put(None)
    assert succeeded(child)


@scenario
def forked_child_keeps_a_batch():
    batches = iter(DataLoader(Filled(60, LARGE), num_workers=2))
    for _ in range(8):
        batch = next(batches)
    finished = multiprocessing.Event()
    child = in_child(lambda: finished.wait() and is_filled(batch, 7))
    for batch in batches:  # noqa: B007
        pass
    finished.set()
    assert succeeded(child)


@scenario
def forked_child_drops_a_batch():
    batches = iter(DataLoader(Filled(60, LARGE), num_workers=2))
    held = [next(batches) for _ in range(2)]
    assert succeeded(in_child(lambda: held.clear() is None))
    assert all(is_filled(batch, n) for n, batch in enumerate(batches, 2))
    assert is_filled(held[0], 0) and is_filled(held[1], 1)


@scenario
def worker_keeps_what_it_collated():
    for keep in (lambda batch: batch, lambda batch: batch.numpy()):
        kept = []

        def collate(samples, kept=kept, keep=keep):
            assert all(is_filled(old, n) for n, old in enumerate(kept))
            batch = default_collate(samples)
            kept.append(keep(batch))
            return batch

        for _ in DataLoader(Filled(20, LARGE), num_workers=1, collate_fn=collate):
            pass


@scenario
def crops_of_more_recordings_than_descriptors():
    crops = [torch.full((4, 2500), float(n))[:, :9] for n in range(300)] * 2
    with descriptor_limit(256):
        assert all(is_filled(crop, n % 300) for n, crop in enumerate(DataLoader(crops, None, num_workers=1)))


@scenario
def sharing_outlasts_a_shortage_of_descriptors():
    def collate(_):
        fresh = torch.zeros(4)
        return fresh, fresh[1:], counts

    counts = torch.zeros(1).share_memory_()
    with descriptor_limit(256):
        kept = list(DataLoader(range(300), num_workers=1, collate_fn=collate))
        fresh, view, shared = next(iter(DataLoader(range(1), num_workers=1, collate_fn=collate)))
    view += 1
    shared += 1
    same((kept[-1][0].is_shared(), fresh.tolist(), counts.item()), (False, [0, 1, 1, 1], 1))


@scenario
def blocks_are_reused_and_given_back():
    before = blocks(), descriptors()
    used = {inode for _ in DataLoader(Filled(100, LARGE), num_workers=2) for inode in block_inodes()}
    assert 0 < len(used) - before[0] <= 24, len(used)
    for _ in range(4):
        next(iter(DataLoader(Filled(100, LARGE), num_workers=2)))
    eventually(lambda: gc.collect() >= 0 and blocks() <= before[0] and descriptors() <= before[1])


def blocks_of(worker):
    folder = f"/proc/{worker.pid}/fd"
    with contextlib.suppress(FileNotFoundError):
        paths = [f"{folder}/{name}" for name in os.listdir(folder)]
        return {os.stat(path).st_ino for path in paths if "memfd:safe_ml" in os.readlink(path)}


@scenario
def blocks_of_other_sizes_are_given_back():
    sizes = [LARGE // 8 * 3**n for n in range(5) for _ in range(6)]
    samples = [torch.ones(1).expand(size) for size in sizes]
    batches = iter(DataLoader(samples, num_workers=1, persistent_workers=True))
    for _ in batches:
        pass
    assert len(blocks_of(batches._workers[0])) <= 5


def idle_workers_give_their_blocks_back():
    batches = iter(DataLoader(Filled(9, LARGE), num_workers=1, persistent_workers=True))
    same(sum(1 for _ in batches), 9)
    assert blocks_of(batches._workers[0])
    eventually(lambda: blocks_of(batches._workers[0]) == set(), 60)


def more_tensors_than_the_kernel_allows_mappings():
    with descriptor_limit(256):
        loader = DataLoader(Filled(70_000, 1), 1000, num_workers=2, collate_fn=list)
        assert torch.equal(torch.cat([each for batch in loader for each in batch]), torch.arange(70_000.0))


@scenario
def descriptors_come_free_one_at_a_time():
    """As they do when the trainer fetches one batch's while the next is being pickled."""

    class FreesOne:
        def __init__(self):
            self.descriptor = os.dup(2)

        def __reduce__(self):
            os.close(self.descriptor)
            return torch.zeros, (0,)

    def collate(tensors):
        return tensors[:200] + [each for tensor in tensors[200:] for each in (FreesOne(), tensor)]

    with descriptor_limit(256):
        (batch,) = DataLoader(Filled(300, 1), 300, num_workers=1, collate_fn=collate)
    assert torch.equal(torch.cat(batch), torch.arange(300.0))


@scenario
def mappings_run_short_before_descriptors():
    """The kernel's own limit is the whole machine's, so this stands in for a low one."""
    with mock.patch("safe_ml._fixes.torch_loader.descriptors._MOST_MAPPINGS", descriptors() + 330):
        kept = list(DataLoader(Filled(150, 1), num_workers=1))
    assert kept[0].is_shared() and not kept[-1].is_shared() and is_filled(kept[-1], 149)


def descriptors_on_their_way_leave_room_for_others():
    """Needs a user whom the kernel holds to its cap."""
    with descriptor_limit(256):
        batches = iter(DataLoader(Filled(800, 1), 40, num_workers=4, collate_fn=list))
        eventually(lambda: batches._data_queue.qsize() == 8)
        ends = socket.socketpair()
        multiprocessing.reduction.sendfds(ends[0], [0])
        assert torch.equal(torch.cat([each for batch in batches for each in batch]), torch.arange(800.0))


@scenario
def tensor_that_cannot_be_sent():
    loader = DataLoader(range(2), num_workers=1, collate_fn=lambda _: torch.ones(2, requires_grad=True) * 2)
    with raises(RuntimeError, "non-leaf", "while sending a batch"):
        list(loader)


@scenario
def exception_that_cannot_be_sent():
    class Local(Exception):
        pass

    def fail(_):
        raise Local("no such sample")

    with raises(RuntimeError, "no such sample", "in fail"):
        list(DataLoader(range(2), num_workers=1, collate_fn=fail))


@scenario
def worker_killed_while_the_loop_waits():
    def die(_):
        eventually(waiting.is_set)
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)

    def read():
        batches = iter(DataLoader(range(4), num_workers=1, collate_fn=die, timeout=1))
        keep_index_pipes_open(batches)
        waiting.set()
        while not errors:
            try:
                next(batches)
            except RuntimeError as error:
                if "timed out" not in str(error):
                    errors.append(str(error))

    waiting, errors = multiprocessing.Event(), []
    # Off the main thread, where stock's handler of SIGCHLD cannot help.
    handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    thread = threading.Thread(target=read)
    thread.start()
    thread.join()
    gc.collect()
    signal.signal(signal.SIGCHLD, handler)
    assert "exited unexpectedly: worker 0" in errors[0] and "SIGKILL (signal 9)" in errors[0], errors


@scenario
def pinning_thread():
    """It is PyTorch's own thread, but the accelerator is a stand-in, and pinning is a copy."""
    device = {"is_available": lambda: True, "current_device": int, "set_device": id}
    device.update(current_device_index=int, set_device_index=id, current_accelerator=lambda **_: None)
    with contextlib.ExitStack() as stack:
        for module in {torch.cuda, getattr(torch, "accelerator", torch.cuda)}:
            stack.enter_context(mock.patch.multiple(module, create=True, **device))
        stack.enter_context(mock.patch.object(torch.Tensor, "pin_memory", lambda batch, *_: batch + 0.5))
        loader = DataLoader(Filled(30, LARGE), num_workers=2, pin_memory=True)
        assert all(is_filled(batch, n + 0.5) for n, batch in enumerate(list(loader)))
        for _ in range(5):
            assert is_filled(next(iter(loader)), 0.5)


@scenario
def iterator_is_collected_in_a_cycle():
    """Its workers end in good order, whichever object is finalized first."""
    cycle = [iter(DataLoader(Filled(40, LARGE), num_workers=2))]
    cycle.append(cycle)
    pids = [worker.pid for worker in cycle[0]._workers]
    next(cycle[0])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        del cycle
        gc.collect()
    assert not caught, caught[0]
    eventually(lambda: not any(map(is_alive, pids)))


@scenario
def sockets_close_without_running_python():
    batches = iter(DataLoader(range(2), num_workers=1))
    same(len(list(batches)), 2)
    before = descriptors()
    with running_none_of_our_code():
        del batches._workers[0]._safe_ml_sockets
    assert descriptors() <= before - 2


def compiled_training_loop():
    def train(loader):
        total = 0
        for batch in loader:
            total = total + batch.mean()
        return total

    for size in (SMALL, LARGE):
        same(torch.compile(train, backend="eager")(DataLoader(Filled(9, size), num_workers=1)).item(), 36)

    def compiled_collate(samples):
        return torch.compile(lambda: default_collate(samples) * 2, backend="eager")()

    same(train(DataLoader(Filled(9, LARGE), num_workers=1, collate_fn=compiled_collate)).item(), 72)


if __name__ == "__main__":
    main()
