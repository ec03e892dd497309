"""What the patched loader promises: batches that never change, bounded resources and clear errors."""

import gc
import multiprocessing
import os
import resource
import signal
import threading
import time

import torch
from loaders import (
    LARGE,
    SMALL,
    Filled,
    block_inodes,
    blocks,
    descriptors,
    in_child,
    is_filled,
    keep_index_pipes_open,
    storage,
    succeeded,
)
from torch.utils.data import DataLoader, TensorDataset, default_collate

from safe_ml._fixes.torch_loader import repeats
from tests.in_script import eventually, main, raises, same, scenario


@scenario
def only_a_view_or_an_array_is_kept():
    ways = [lambda batch: batch[0, 5:], lambda batch: batch.numpy(), torch.utils.dlpack.to_dlpack]
    for keep in ways:
        kept = [keep(batch) for batch in DataLoader(Filled(30, LARGE), num_workers=2)]
        if keep is ways[-1]:
            kept = map(torch.utils.dlpack.from_dlpack, kept)
        assert all(is_filled(values, n) for n, values in enumerate(kept))


@scenario
def array_of_a_batch_that_moves_to_shared_memory():
    for size in (SMALL, LARGE):
        arrays = []
        for batch in DataLoader(Filled(30, size), num_workers=2):
            arrays.append(batch.numpy())
            batch.share_memory_()
        assert all(is_filled(array, n) for n, array in enumerate(arrays))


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
            for old, number in kept:
                assert is_filled(old, number), "the parent's write reached the worker"
                old[:] = -1
            batch = default_collate(samples)
            kept[:] = [(keep(batch), samples[0][0].item())]
            return batch

        batches = [
            batch.add_(100) for batch in DataLoader(Filled(20, LARGE), num_workers=2, collate_fn=collate)
        ]
        assert all(is_filled(batch, n + 100) for n, batch in enumerate(batches))


@scenario
def worker_fills_one_buffer_again_and_again():
    buffer = torch.empty(LARGE)
    loader = DataLoader(range(20), num_workers=2, collate_fn=lambda numbers: buffer.fill_(numbers[0]))
    assert all(is_filled(batch, n) for n, batch in enumerate(list(loader)))


@scenario
def worker_refills_a_buffer_that_is_costly_to_copy():
    for shape, view in [((17 << 20,), slice(None)), ((2000, 1000), (slice(None), 0))]:
        buffer = torch.empty(shape)[view]
        loader = DataLoader(range(4), num_workers=1, collate_fn=lambda n, buffer=buffer: buffer.fill_(n[0]))
        assert all(is_filled(batch, n) for n, batch in enumerate(list(loader)))


@scenario
def constant_in_every_kept_batch():
    """Stock holds it once."""
    constant = torch.ones(1 << 20)
    kept = list(DataLoader(range(60), num_workers=1, collate_fn=lambda _: constant))
    assert len({batch.data_ptr() for batch in kept}) <= 20 and is_filled(kept[-1], 1)


@scenario
def crops_of_many_recordings():
    def few_descriptors(_):
        repeats._MOST_COPIED = 0  # As after many epochs.
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors() + 30, limit))

    crops = [torch.full((4, 25_000), float(n))[:, :9] for n in range(60)] * 3
    loader = DataLoader(crops, None, num_workers=1, worker_init_fn=few_descriptors)
    assert all(is_filled(crop, n % 60) for n, crop in enumerate(loader))


@scenario
def blocks_are_reused_and_given_back():
    before = blocks(), descriptors()
    used = {inode for _ in DataLoader(Filled(100, LARGE), num_workers=2) for inode in block_inodes()}
    assert 0 < len(used) - before[0] <= 24, len(used)
    for _ in range(4):
        next(iter(DataLoader(Filled(100, LARGE), num_workers=2)))
    eventually(lambda: gc.collect() >= 0 and blocks() <= before[0] and descriptors() <= before[1])


@scenario
def persistent_epochs_left_early():
    loader = DataLoader(Filled(100, LARGE), num_workers=2, persistent_workers=True)
    before = blocks()
    for _ in range(40):
        assert is_filled(next(iter(loader)), 0)
    assert blocks() - before <= 16


@scenario
def batches_that_shrink_give_their_blocks_back():
    sizes = [8 * LARGE] * 10 + [SMALL] * 60
    before = blocks()
    loader = DataLoader(sizes, num_workers=1, collate_fn=lambda size: torch.ones(size))
    counts = [blocks() - before for _ in loader]
    assert counts[9] > 0 and counts[-1] <= 0, counts


@scenario
def more_tensors_than_the_kernel_allows_mappings():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        before = blocks()
        loader = DataLoader(Filled(70_000, 1), 1000, num_workers=2, collate_fn=list)
        kept = [tensor for batch in loader for tensor in batch]
        assert torch.equal(torch.cat(kept), torch.arange(70_000.0)) and blocks() <= before
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@scenario
def kept_batches_stop_holding_blocks():
    before = blocks()
    kept = list(DataLoader(Filled(100, LARGE), num_workers=2))
    assert blocks() - before <= 8 and len(kept) == 100


@scenario
def rows_do_not_bring_their_dataset():
    table = torch.rand(2000, 1000)
    rows = [row for (row,) in DataLoader(TensorDataset(table), None, sampler=range(20), num_workers=2)]
    assert torch.equal(torch.stack(rows), table[:20])
    assert all(storage(row).nbytes() < 4100 for row in rows)


@scenario
def no_block_can_be_made():
    def refuse_large_files(_):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    before = blocks()
    for n, batch in enumerate(DataLoader(Filled(9, LARGE), num_workers=2, worker_init_fn=refuse_large_files)):
        assert is_filled(batch, n) and blocks() <= before
    same(n, 8)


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
def another_thread_reads_the_queue():
    """As the pinning thread does, which needs a GPU. It is woken by an item from the parent itself."""
    batches = iter(DataLoader(Filled(4, LARGE), num_workers=2))
    queue, got = batches._worker_result_queue, {}
    thread = threading.Thread(target=lambda: got.update(queue.get(timeout=60) for _ in range(5)))
    thread.start()
    queue.put((None, None))
    thread.join()
    assert got.pop(None) is None and len(got) == 4 and all(is_filled(got[n], n) for n in got)


def compiled_training_loop():
    def train(loader):
        total = 0
        for batch in loader:
            total = total + batch.mean()
        return total

    for size in (SMALL, LARGE):
        same(torch.compile(train, backend="eager")(DataLoader(Filled(9, size), num_workers=1)).item(), 36)


if __name__ == "__main__":
    main()
