"""Programs that work on stock. Each returns a description of its batches, to compare with stock's."""

import collections
import copy
import hashlib
import io
import multiprocessing
import os
import pickle
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from loaders import (
    LARGE,
    SMALL,
    Filled,
    descriptor_limit,
    descriptors,
    in_child,
    is_filled,
    storage,
    succeeded,
)
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate, get_worker_info

from tests.in_script import eventually, main, scenario
from tests.workers.every_worker import InOneFile

Pair = collections.namedtuple("Pair", "left right")


class Tagged(torch.Tensor):
    pass


class ReadsWhileUnpickled:
    def __init__(self, tensor):
        self.tensor = tensor

    def __setstate__(self, state):
        self.total = state["tensor"].sum().item()

    def __repr__(self):
        return f"total {self.total}"


def describe(value, storages=None):
    storages = {} if storages is None else storages
    if isinstance(value, torch.Tensor):
        facts = [type(value).__name__, str(value.dtype), str(value.layout), list(value.shape)]
        facts += [value.requires_grad, value.is_leaf, value._base is None]
        if value.layout == torch.strided:
            memory = storage(value)
            facts += [value.stride(), storages.setdefault(memory._cdata, len(storages))]
            facts += [value.storage_offset(), memory.nbytes(), value.data_ptr() % 64, value.is_shared()]
        else:
            value = value.to_dense()
        content = repr(value.detach().tolist()) if value.numel() < 999 else value.detach().numpy().tobytes()
        return [*facts, hashlib.sha1(content.encode() if isinstance(content, str) else content).hexdigest()]
    if isinstance(value, np.ndarray):
        return [value.flags.writeable, value.strides, hashlib.sha1(value.tobytes()).hexdigest()]
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, (list, tuple)):
        return [type(value).__name__, *(describe(each, storages) for each in value)]
    return repr(value)


def made_by(make):
    torch.manual_seed(0)
    return [describe(batch) for batch in DataLoader(range(5), num_workers=2, collate_fn=lambda _: make())]


class Noisy(Filled):
    def __getitem__(self, index):
        noise = random.random() + np.random.rand()
        return {
            "x": torch.rand(self.size) + noise,
            "rest": Pair(index, (str(index), np.arange(index, index + 3))),
        }


class Uneven(IterableDataset):
    def __iter__(self):
        return (torch.rand(LARGE) for _ in range(3 + 6 * get_worker_info().id))


@scenario
def seeded_epochs():
    torch.manual_seed(0)
    return [
        [describe(batch) for _ in range(2) for batch in loader]
        for size in (SMALL, 500, LARGE)
        for persistent in (False, True)
        for loader in [DataLoader(Noisy(23, size), 2, True, num_workers=2, persistent_workers=persistent)]
    ]


@scenario
def iterable_dataset():
    torch.manual_seed(0)
    return describe(list(DataLoader(Uneven(), 2, num_workers=2)))


@scenario
def dtypes():
    names = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"
    return made_by(lambda: [(torch.rand(3, 5) * 9).to(getattr(torch, name)) for name in names.split()])


@scenario
def strides_and_views():
    def make(side):
        base = torch.rand(side, side)
        image = torch.rand(2, 3, side, 4).contiguous(memory_format=torch.channels_last)
        views = [base, base, base.t(), base[1:, ::2], base[2].expand(3, -1), base.view(torch.int32)]
        return views, image, torch.rand(side, side)[3:5]

    return made_by(lambda: [make(6), make(300)])


@scenario
def unusual_tensors():
    def sparse(dense):
        # Stock 1.12 cannot send them.
        return [dense.to_sparse(), dense.to_sparse_csr()] if torch.__version__ >= "2" else []

    def make():
        dense = torch.rand(4, 4).round()
        return [
            [torch.empty(0), torch.empty(3, 0), dense[2:2], torch.rand(())],
            [*sparse(dense), torch.rand(3).requires_grad_(), torch.rand(LARGE).requires_grad_()],
            [torch.nn.Parameter(dense), dense.as_subclass(Tagged), torch.from_numpy(np.arange(5))],
            ReadsWhileUnpickled(dense),
        ]

    return made_by(make)


@scenario
def no_tensors():
    return made_by(lambda: [None, np.frombuffer(bytes(64), "u1"), np.random.rand(300, 300).T, "x" * 5000])


@scenario
def many_tensors_of_varying_size():
    return made_by(lambda: [torch.rand(random.randrange(3 * LARGE)) for _ in range(25)])


@scenario
def views_of_the_dataset():
    torch.manual_seed(0)
    table = torch.rand(4000, 301)
    samples = [
        (table[n], table[n, 5:9], table[n + 9 : n + 9], table[n].view(torch.int32)) for n in range(3000)
    ]
    columns = [table[:, n] for n in range(12)]
    loaders = [
        DataLoader(samples, 5, sampler=torch.randperm(3000)[:40].tolist(), num_workers=2, collate_fn=list),
        DataLoader(columns, None, num_workers=2),
    ]
    return [describe(batch) for loader in loaders for batch in loader]


@scenario
def deep_prefetch():
    """More than the pipe holds, so the workers' queue threads take over."""
    loader = DataLoader(Filled(300, 600), num_workers=2, prefetch_factor=150)
    batches = iter(loader)
    eventually(lambda: batches._data_queue.qsize() == 300)
    return describe(list(batches))


@scenario
def things_done_to_a_batch():
    results = []
    for size in (SMALL, LARGE):
        saved, trained, changed, shrunk, grown, shared = DataLoader(Filled(6, size), num_workers=2)
        file = io.BytesIO()
        torch.save(saved, file)
        file.seek(0)
        (trained.requires_grad_() ** 2).sum().backward()
        try:
            grown.resize_(2 * size)
        except RuntimeError as error:
            results.append("not resizable" in str(error))
        copies = [torch.load(file), pickle.loads(pickle.dumps(saved)), copy.deepcopy(saved)]
        results += [describe([copies, trained.grad, changed.mul_(3), shrunk.resize_(2, 2)])]
        results += [shared.share_memory_().is_shared(), describe(shared)]
    return results


@scenario
def collated_batch_moves_in_the_worker():
    def collate(samples):
        batch = default_collate(samples)
        array = batch.numpy()
        batch.share_memory_()
        litter = [torch.full_like(batch, -1) for _ in range(9)]
        return array.copy(), len(litter)

    return describe(list(DataLoader(Filled(6, 500), num_workers=1, collate_fn=collate)))


@scenario
def collate_function_that_counts_on_zeros():
    """As those that pad do, which imitate PyTorch's own."""

    def collate(numbers):
        typed = getattr(torch.Tensor, "_typed_storage", torch.Tensor.storage)(torch.ones(1))
        batch = torch.ones(1).new(typed._new_shared(LARGE))
        batch[numbers[0]] = 1
        return batch, default_collate([torch.ones(LARGE)]).is_shared()

    return [describe(batch) for batch in DataLoader(range(20), num_workers=1, collate_fn=collate)]


@scenario
def collate_function_that_names_a_storages_size():
    def collate(_):
        storage = getattr(torch, "UntypedStorage", None) or torch._UntypedStorage
        return storage._new_shared(size=16).size()

    return list(DataLoader(range(2), num_workers=1, collate_fn=collate))


@scenario
def worker_sends_its_batch_elsewhere_too():
    queue = torch.multiprocessing.Queue()

    def collate(samples):
        batch = default_collate(samples)
        queue.put(batch)
        return batch

    loader = DataLoader(Filled(20, LARGE), num_workers=1, collate_fn=collate, persistent_workers=True)
    return [describe(batch) for batch in loader], [describe(queue.get()) for _ in range(20)]


@scenario
def more_tensors_on_their_way_than_a_socket_holds():
    return made_by(lambda: [torch.rand(2) for _ in range(160)])


@scenario
def children_write_to_batches():
    batches = [batch for size in (SMALL, LARGE) for batch in DataLoader(Filled(9, size), num_workers=2)]
    assert succeeded(in_child(lambda: [batch.add_(1) for batch in batches]))
    return describe(batches)


@scenario
def state_is_updated_through_batches():
    loader = DataLoader(torch.zeros(4, 9), None, num_workers=1, persistent_workers=True)
    return [[row.add_(1).mean().item() for row in loader] for _ in range(3)]


@scenario
def array_follows_a_batch_that_is_sent_on():
    batch = next(iter(DataLoader(Filled(1, SMALL), num_workers=1)))
    array = batch.numpy()
    with torch.multiprocessing.Pool(1) as pool:
        pool.apply(torch.sum, (batch,))
    array += 1
    return batch.tolist()


@scenario
def workers_divide_a_file_by_its_position():
    class Bytes(IterableDataset):
        file = InOneFile(0).file

        def __iter__(self):
            return iter(lambda: self.file.read(1), b"")

    return sorted(map(ord, DataLoader(Bytes(), None, num_workers=2, collate_fn=bytes)))


@scenario
def lone_workers_hand_on_a_position():
    def records(count, **options):
        return list(DataLoader(range(count), None, num_workers=1, collate_fn=read, **options))

    def read(_):
        return ord(file.read(1))

    file = InOneFile(0).file
    return records(6, worker_init_fn=lambda _: file.seek(1)), records(2), file.tell()


@scenario
def the_first_worker_rewinds_for_all():
    def read(index):
        if index == 0:
            file.seek(0)
            rewound.set()
        rewound.wait()
        return ord(file.read(1))

    file, rewound = InOneFile(0).file, torch.multiprocessing.Event()
    return sorted(DataLoader(range(8), None, num_workers=2, collate_fn=read))


@scenario
def few_descriptors_to_start_with():
    with descriptor_limit(descriptors() + 40):
        return [batch.sum().item() for batch in DataLoader(Filled(24, SMALL), num_workers=6)]


@scenario
def two_loaders_in_threads_and_one_in_a_worker():
    def collate(numbers):
        return list(DataLoader(Filled(12, LARGE)))[numbers[0]]

    unordered = {"in_order": False} if hasattr(DataLoader([]), "in_order") else {}
    loaders = [DataLoader(range(12), num_workers=2, collate_fn=collate, **unordered) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        epochs = list(pool.map(list, [iter(loader) for loader in loaders]))
    return [describe(sorted(epoch, key=torch.sum)) for epoch in epochs]


@scenario
def shared_on_purpose():
    counts = torch.zeros(4, 1).share_memory_()
    for (row,) in DataLoader(TensorDataset(counts), None, num_workers=2):
        row += 1

    def share(samples):
        return samples[0].share_memory_()

    return counts.tolist(), [
        row.is_shared() for row in DataLoader(Filled(2, 4), num_workers=1, collate_fn=share)
    ]


@scenario
def file_system_strategy():
    def check():
        torch.multiprocessing.set_sharing_strategy("file_system")
        return all(is_filled(batch, n) for n, batch in enumerate(DataLoader(Filled(9, LARGE), num_workers=2)))

    assert succeeded(in_child(check))


@scenario
def child_reads_from_its_parents_iterator():
    batches = iter(DataLoader(Filled(40, LARGE), num_workers=1))
    assert all(is_filled(next(batches), n) for n in range(10))
    assert succeeded(in_child(lambda: all(is_filled(next(batches), n) for n in range(10, 25))))


@scenario
def errors_in_samples():
    class Local(Filled):
        def __getitem__(self, index):
            return {0: 0, 2: 2}[index]

    batches, results = iter(DataLoader(Local(3, 0), num_workers=2)), []
    for _ in range(3):
        try:
            results.append(next(batches).item())
        except KeyError as error:
            results.append(str(error).splitlines()[0])
    return results


@scenario
def worker_loop_of_another_library():
    module = torch.utils.data._utils.worker
    stock = module._worker_loop

    def loop(*args):
        assert isinstance(args[3], multiprocessing.queues.Queue)
        stock(*args)

    module._worker_loop = loop
    try:
        return made_by(lambda: torch.rand(3))
    finally:
        module._worker_loop = stock


@scenario
def batches_that_the_trainer_moves_to_named_files():
    def use_descriptors(_):
        torch.multiprocessing.set_sharing_strategy("file_descriptor")

    samples = [torch.full((16384,), float(index)) for index in range(12)]
    queue, kept = torch.multiprocessing.SimpleQueue(), []
    torch.multiprocessing.set_sharing_strategy("file_system")
    try:
        for batch in DataLoader(samples, num_workers=1, worker_init_fn=use_descriptors):
            queue.put(batch)
            kept.append(queue.get())
    finally:
        use_descriptors(None)
    return [float(batch[0, 0]) for batch in kept]


@scenario
def the_trainers_wakeup_descriptor_hears_nothing_of_its_workers():
    previous = signal.signal(signal.SIGTERM, lambda *_: None)
    reading, writing = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(writing)
    loader = DataLoader(range(4), num_workers=1, persistent_workers=True)
    list(loader)
    loader._iterator._workers[0].terminate()
    loader._iterator._workers[0].join()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, previous)
    os.write(writing, b"\0")
    heard = os.read(reading, 99)
    os.close(reading), os.close(writing)
    return signal.SIGTERM in heard


def fresh_workers(method):
    torch.manual_seed(0)
    context = multiprocessing.get_context(method)
    return describe(list(DataLoader(Noisy(12, LARGE), 2, num_workers=1, multiprocessing_context=context)))


@scenario
def spawn():
    return fresh_workers("spawn")


@scenario
def forkserver():
    return fresh_workers("forkserver")


if __name__ == "__main__":
    main()
