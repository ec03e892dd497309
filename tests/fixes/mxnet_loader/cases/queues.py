"""Arrays on multiprocessing's own queues, and in DataLoaderV1."""

import multiprocessing
import multiprocessing.reduction

from loaders import SHARED, Loader, Samples, flat, modern_scenario, mx, np
from tests.in_script import main, scenario

stock = mx.gluon.data.dataloader


def assortment():
    small, large = (mx.nd.array(np.arange(rows * 1024).reshape(rows, 1024), SHARED) for rows in (4, 600))
    return [
        small[1:3],
        small[0, 3:9],
        large[1:],
        small,
        large,
        small.copyto(mx.cpu()),
        large.copyto(mx.cpu()),
    ]


def produce(queue, received):
    queue.put(assortment())
    received.wait()


@scenario
def plain_queue():
    queue, received = multiprocessing.Queue(), multiprocessing.Event()
    child = multiprocessing.Process(target=produce, args=(queue, received), daemon=True)
    child.start()
    got = queue.get()
    received.set()
    child.join()
    assert flat(got) == flat(assortment()), "wrong data"


def check_and_mark(arrays):
    assert flat(arrays) == flat(assortment())
    arrays[3][:] = 7
    arrays[3].wait_to_read()


@scenario
def process_arguments_and_sharing():
    arrays = assortment()
    mx.nd.waitall()
    child = multiprocessing.Process(target=check_and_mark, args=(arrays,))
    child.start()
    child.join()
    assert child.exitcode == 0
    assert (arrays[3].asnumpy() == 7).all(), "an array that the user put in shared memory must stay shared"


def reduce_without_keeping(array):
    """The reducer of source builds of mid-2018."""
    pid, descriptor, shape, dtype = array._to_shared_mem()
    return stock.rebuild_ndarray, (pid, multiprocessing.reduction.DupFd(descriptor), shape, dtype)


def ragged(samples):
    return [mx.nd.array([sample]) for sample in samples]


@modern_scenario
def closed_descriptor():
    pickler = multiprocessing.reduction.ForkingPickler
    pickler.register(mx.nd.NDArray, reduce_without_keeping)
    for kind in (Loader, stock.DataLoaderV1):
        batches = kind(Samples(40), 2, num_workers=2, batchify_fn=ragged)
        assert flat(array for batch in batches for array in batch) == list(range(40))
    assert flat(pickler.loads(pickler.dumps(assortment()))) == flat(assortment())


if __name__ == "__main__":
    main()
