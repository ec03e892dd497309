"""shared_iterator and IteratorRecoveryHook on their own, with nothing patched."""

from jobs import Dataset, Job, exists, numbers, restarted, tf, v1, fresh_graph
from tests.in_script import main, raises, same, scenario
from tools.ports import free_addresses
from tensorflow.python.client.session import BaseSession

import safe_ml

TARGET = v1.train.Server({"worker": free_addresses(1)}).target
STOCK = (BaseSession.__init__, v1.train.MonitoredSession.__mro__[1].__init__)


@scenario
def on_stock_the_handle_dies_and_a_shared_iterator_keeps_its_position():
    sources = [safe_ml.shared_iterator(tf.compat.v2.data.Dataset.range(9)) for _ in range(2)]
    unnamed, job = numbers(), Job()
    with job.open(TARGET):
        doomed, *handles = [job.start(each) for each in (unnamed, *sources)]
        same([job.read(each) for each in handles], [[0, 1, 2]] * 2)
        job.recover()
        same([job.read(each) for each in handles], [[3, 4, 5]] * 2)
        with raises(tf.errors.NotFoundError, "IteratorResource", "does not exist"):
            job.read(doomed)


@scenario
def on_stock_a_handle_dies_with_its_monitored_session():
    source, job = numbers(), Job()
    with job.open():
        handle = job.start(source)
    with job.open(), raises(tf.errors.NotFoundError, "_IteratorV2", "does not exist"):
        job.read(handle)


@scenario
def a_missing_private_name_keeps_the_fix_out():
    from tensorflow.python.framework.ops import Operation

    needed = Operation._get_control_flow_context
    del Operation._get_control_flow_context
    try:
        with raises(RuntimeError, "has no", "_get_control_flow_context"):
            safe_ml.patch(only=["iterator-handles"], strict=True)
        same(BaseSession.__init__, STOCK[0])
    finally:
        Operation._get_control_flow_context = needed
        safe_ml.unpatch()


@scenario
def the_hook_repairs_and_releases_a_shared_iterator():
    shared, unnamed, job = safe_ml.shared_iterator(Dataset.range(9)), numbers(1000), Job()
    with raises(KeyError), job.open(TARGET, [safe_ml.IteratorRecoveryHook()]):
        handles = job.start(shared), job.start(unnamed)
        same([job.read(each) for each in handles], [[0, 1, 2], [1000, 1001, 1002]])
        job.recover()
        same([job.read(each) for each in handles], [[3, 4, 5], [1000, 1001, 1002]])
        restarted(unnamed)
        v1.Session.reset(TARGET)
        same(job.read(handles[0]), [0, 1, 2])
        restarted(shared)
        raise KeyError
    assert not exists(TARGET, handles[0])


@scenario
def one_hook_serves_two_sessions_and_a_directly_read_iterator():
    hook, jobs = safe_ml.IteratorRecoveryHook(), []
    for first in (0, 1000):
        with tf.Graph().as_default():
            source = safe_ml.shared_iterator(Dataset.range(first, 2000))
            job = Job((None, source.get_next())).open(hooks=[hook])
            job.raw.run(source.initializer)
            jobs.append(job)
    for job, first in zip(jobs, (0, 1000)):
        with job:
            job.session.run(job.item)
            job.recover()
            same(job.session.run(job.item), first)
    restarted(source, source)


@scenario
def bad_use_is_explained():
    from tensorflow.python.eager import context

    with raises(TypeError, "needs a tf.data.Dataset, not list"):
        safe_ml.shared_iterator([1, 2])
    data = Dataset.range(3)
    with context.eager_mode(), raises(RuntimeError, "needs graph mode"):
        safe_ml.shared_iterator(data)
    with raises(RuntimeError, "hooks of a monitored session"):
        safe_ml.IteratorRecoveryHook().begin()


@scenario
def nothing_global_was_patched():
    same((BaseSession.__init__, v1.train.MonitoredSession.__mro__[1].__init__), STOCK)
    assert not any(hasattr(each, "__wrapped__") for each in STOCK)
    same(safe_ml.status()["iterator-handles"].state, "disabled")


if __name__ == "__main__":
    main(fresh_graph)
