"""What the scenario scripts share. If WITH_HOOK is set, every job gets an IteratorRecoveryHook."""

import contextlib
import logging
import os

import tensorflow as tf
from tensorflow.core.framework.resource_handle_pb2 import ResourceHandleProto

import safe_ml

v1 = tf.compat.v1
Dataset = v1.data.Dataset
WITH_HOOK = "WITH_HOOK" in os.environ

logged = []
_handler = logging.Handler()
_handler.emit = lambda record: logged.append(record.getMessage())
logging.getLogger("safe_ml").addHandler(_handler)


@contextlib.contextmanager
def fresh_graph():
    del logged[:]
    with tf.Graph().as_default():
        yield


def name_of(iterator):
    return iterator._iterator_resource.op.name


def restarted(*iterators, source="its beginning"):
    """The log holds one line for each of these iterators, and no other."""
    assert len(logged) == len(iterators), logged
    for line, iterator in zip(logged, iterators):
        assert repr(name_of(iterator)) in line and f"restarted from {source}" in line, logged
    del logged[:]


def numbers(first=0, shared_name=None):
    return v1.data.make_initializable_iterator(Dataset.range(first, first + 100), shared_name)


def feedable():
    which = v1.placeholder(tf.string, [])
    return which, v1.data.Iterator.from_string_handle(which, tf.int64, tf.TensorShape([])).get_next()


class Job(v1.train.SessionRunHook):
    """A feedable iterator and a monitored session over it, which can be made to recover."""

    def __init__(self, reader=None):
        self.which, self.item = reader or feedable()
        self.sessions = []
        self._preempt = False

    def open(self, master="", hooks=(), **options):
        hooks = [*hooks, self, *([safe_ml.IteratorRecoveryHook()] if WITH_HOOK else [])]
        options.setdefault("save_checkpoint_secs", None)
        self.session = v1.train.MonitoredTrainingSession(
            master, hooks=hooks, save_summaries_steps=0, log_step_count_steps=0, **options
        )
        return self

    def __enter__(self):
        return self

    def __exit__(self, kind, error, trace):
        self.session.__exit__(kind, error, trace)

    @property
    def raw(self):
        return self.sessions[-1]

    def after_create_session(self, session, coord):
        self.sessions.append(session)

    def before_run(self, run_context):
        if self._preempt:
            self._preempt = False
            raise tf.errors.AbortedError(None, None, "pretend preemption")

    def recover(self):
        before = len(self.sessions)
        self._preempt = True
        self.session.run([])
        assert len(self.sessions) > before

    def start(self, iterator, feeds=None):
        self.raw.run(iterator.initializer, feeds)
        return self.raw.run(iterator.string_handle())

    def read(self, handle, count=3):
        return [int(self.session.run(self.item, {self.which: handle})) for _ in range(count)]


class OnEverySession(v1.train.SessionRunHook):
    def __init__(self, action):
        self._action = action

    def after_create_session(self, session, coord):
        self._action(session)


def saver_for(iterator):
    saveable = tf.data.experimental.make_saveable_from_iterator(iterator)
    v1.add_to_collection(v1.GraphKeys.SAVEABLE_OBJECTS, saveable)
    v1.train.get_or_create_global_step()
    return v1.train.Saver()


def exists(target, handle):
    """Whether the server holds the iterator, asked through a plain session."""
    device = ResourceHandleProto.FromString(handle).device
    config = v1.ConfigProto(device_filters=[device])
    with tf.Graph().as_default(), tf.device(device), v1.Session(target, config=config) as plain:
        try:
            plain.run(tf.raw_ops.IteratorFromStringHandleV2(string_handle=handle).op)
        except tf.errors.NotFoundError:
            return False
    return True
