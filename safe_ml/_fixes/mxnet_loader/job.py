"""What a DataLoader's worker process does with a list of indices."""

from __future__ import annotations

import contextlib
import os
import pickle
from typing import Any, Callable

import numpy as np

from safe_ml._fixes.mxnet_loader import arrays, queues, records
from safe_ml._fixes.mxnet_loader.arrays import mx
from safe_ml._fixes.mxnet_loader.collate import Stack, collate
from safe_ml._fixes.mxnet_loader.seeds import EpochSeeds, WorkerStreams
from safe_ml._workers.child import Job
from safe_ml._workers.packing import Package, dumps

_FOR_BATCHES = {**arrays.BY_VALUE, **dict.fromkeys(arrays.DENSE, arrays.as_bulk), Stack: Stack.as_bulk}
_FOR_REQUESTS = {**arrays.BY_VALUE, **records.REDUCERS}
_FOR_DATASETS = {**_FOR_REQUESTS, **dict.fromkeys(arrays.DENSE, queues.reduce)}


def is_default(batchify: object) -> bool:
    stock = mx.gluon.data.dataloader
    return batchify is stock.default_batchify_fn or batchify is stock.default_mp_batchify_fn


class LoaderJob(Job):
    """What every worker process that runs MXNet needs."""

    fixes = ("mxnet-import",)

    def __init__(self) -> None:
        self._made_in = os.getpid()

    def before_start(self) -> None:
        mx.nd.waitall()  # An error that is still pending would abort the process during the fork.

    def set_up(self) -> None:
        if os.getpid() != self._made_in:  # A new interpreter makes its own copy of the job.
            records.reopen_after_fork()
        # A replacement is forked from wherever the training loop happens to be.
        mx.autograd.set_recording(False)

    def tear_down(self) -> None:
        # The engine frees arrays in its own time, and on old versions each shared one is a named file.
        # An error that is still pending went to the parent with its batch, or is in no batch at all.
        with contextlib.suppress(mx.MXNetError):
            mx.nd.waitall()


def pickle_for_new_interpreter(kind: type[LoaderJob], *arguments: object) -> Any:
    """A job's ``__reduce__``, which copes with the arrays and record readers in a dataset."""
    return _rebuild, (kind, dumps(arguments, _FOR_DATASETS))


def _rebuild(kind: type[LoaderJob], arguments: bytes) -> LoaderJob:
    return kind(*pickle.loads(arguments))


class BatchJob(LoaderJob):
    def __init__(self, dataset: Any, batchify: Callable[..., Any], semantics: tuple[bool, bool]) -> None:
        super().__init__()
        self._dataset = dataset
        self._batchify = batchify
        self._semantics = semantics

    def __reduce__(self) -> Any:
        return pickle_for_new_interpreter(BatchJob, self._dataset, self._batchify, self._semantics)

    def request(self, indices: Any, batchify: Any, resend: bool, seeds: EpochSeeds, batch: int) -> bytes:
        """With `resend`, workers see changes to the batchify function's state, as stock's pool lets them."""
        kinds = set(map(type, indices))
        if kinds == {np.int64}:
            indices = np.array(indices, np.int64)  # A shuffled batch pickles ten times faster as an array.
        pickled = None
        if batchify is not self._batchify or (resend and not is_default(batchify)):
            try:
                pickled = dumps(batchify, _FOR_REQUESTS)
            except Exception:
                if batchify is not self._batchify:  # Otherwise the workers have it already.
                    raise
        request = indices, pickled, tuple(seeds), batch
        # Setting up our own pickler takes longer than pickling plain numbers does.
        return pickle.dumps(request) if kinds in ({int}, {np.int64}) else dumps(request, _FOR_REQUESTS)

    def set_up(self) -> None:
        super().set_up()
        arrays.set_numpy_semantics(self._semantics)
        self._streams = WorkerStreams()

    def run(self, request: bytes) -> Package:
        indices, pickled, seeds, batch = pickle.loads(request)
        batchify = pickle.loads(pickled) if pickled else self._batchify
        self._streams.seed(EpochSeeds(*seeds), batch)
        samples = [self._dataset[index] for index in indices]
        return Package(collate(samples) if is_default(batchify) else batchify(samples), _FOR_BATCHES)
