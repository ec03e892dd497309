"""Each scenario hands a callable to TensorFlow, and keeps only one thing that can still call it."""

import gc
import tempfile
import time
import weakref

import numpy as np
import tensorflow as tf

from tests.in_script import main

gc.freeze()  # Collections need not visit all of TensorFlow each time.
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
Dataset = tf.data.Dataset
SCALAR = tf.TensorSpec((), tf.float32)


class Shard:
    def __call__(self):
        yield from (1.0, 2.0, 3.0)

    def double(self, x):
        return np.float32(2) * x


def generated(shard):
    return Dataset.from_generator(shard, output_signature=SCALAR)


def doubling(shard, op=tf.py_function):
    # Through a list that is emptied, so that the traced function's closure does not hold it.
    box = [shard]
    return lambda x: tf.reshape(op(box.pop().double, [x], tf.float32), ())


def values(iterable):
    return [float(each) for each in iterable]


def scenario(use):
    """Returns what the holder computes after a collection, and whether the shard goes with it."""

    def decorate(make_holder):
        def play():
            shard = Shard()
            alive = weakref.ref(shard)
            holder = make_holder(shard)
            del shard
            gc.collect()
            result = use(holder)
            del holder
            # A collection may find a prefetching thread inside the generator.
            for _ in range(5):
                if alive() is not None:
                    gc.collect()
                    time.sleep(0.02)
            return {"result": result, "freed": alive() is None}

        return play

    return decorate


def call_thrice(function):
    return values(function(tf.constant(x)) for x in (0.5, 1.0, 1.5))


def step_thrice(function):
    return values(function() for _ in range(3))


@scenario(values)
def dataset(shard):
    return generated(shard)


@scenario(values)
def legacy_signature(shard):
    return Dataset.from_generator(shard, tf.float32)


@scenario(values)
def derived(shard):
    return generated(shard).batch(2).unbatch().cache().prefetch(2)


@scenario(values)
def iterator(shard):
    return iter(generated(shard))


@scenario(lambda shard: values(shard.iterator))
def cycle_through_the_callable(shard):
    shard.iterator = iter(generated(shard))
    return shard


@scenario(lambda cycle: [float(next(cycle[0])), 2, 3])
def half_read_in_a_cycle(shard):
    cycle = [iter(generated(shard))]
    cycle.append(cycle)
    return cycle


class SlowToGo:
    def __del__(self):
        time.sleep(0.2)


@scenario(lambda cycle: values(next(cycle[0]) for _ in range(3)))
def prefetching_in_a_cycle(shard):
    # The map keeps the prefetcher busy outside Python, so that no frame holds the generator.
    def busy(x):
        return x + 0 * tf.reduce_sum(tf.linalg.inv(tf.eye(tf.cast(x, tf.int32) * 100)))

    cycle = [iter(generated(shard).repeat().map(busy).prefetch(10_000)), SlowToGo()]
    cycle.append(cycle)
    return cycle


@scenario(values)
def mapped_py_function(shard):
    return Dataset.from_tensor_slices([0.5, 1.0, 1.5]).map(doubling(shard))


@scenario(values)
def mapped_numpy_function(shard):
    return Dataset.from_tensor_slices([0.5, 1.0, 1.5]).map(doubling(shard, tf.numpy_function))


@scenario(values)
def eager_calls(shard):
    ops = (tf.py_function, tf.numpy_function, tf.py_function)
    return [doubling(shard, op)(tf.constant(x)) for op, x in zip(ops, (0.5, 1.0, 1.5))]


@scenario(call_thrice)
def concrete_function(shard):
    return tf.function(doubling(shard)).get_concrete_function(SCALAR)


@scenario(call_thrice)
def inside_control_flow(shard):
    double = doubling(shard)
    return tf.function(lambda x: tf.cond(x > 0, lambda: double(x), lambda: x)).get_concrete_function(SCALAR)


@scenario(call_thrice)
def inner_function_dropped(shard):
    box = [tf.function(doubling(shard)).get_concrete_function(SCALAR)]
    return tf.function(lambda x: box.pop()(x)).get_concrete_function(SCALAR)


def gradients(function):
    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return tape.gradient(y, x) * x

    return call_thrice(slope)


@scenario(gradients)
def differentiated(shard):
    box = [lambda x: shard and 2 * x]
    return tf.function(lambda x: tf.py_function(box.pop(), [x], tf.float32)).get_concrete_function(SCALAR)


@scenario(call_thrice)
def pruned(shard):
    whole = tf.compat.v1.wrap_function(doubling(shard), [SCALAR])
    return whole.prune(whole.inputs[0], whole.outputs[0])


@scenario(values)
def made_in_a_function(shard):
    return tf.function(lambda: generated(shard))()


@scenario(values)
def passed_through_a_function(shard):
    return tf.function(lambda data: data.take(3))(generated(shard))


LONG_LIVED = tf.function(lambda data: data.reduce(0.0, tf.add))


@scenario(lambda total: [1, 2, total / 2])
def argument_of_a_lasting_function(shard):
    return float(LONG_LIVED(generated(shard)))


@scenario(values)
def iterator_made_in_a_function(shard):
    return tf.function(lambda: iter(generated(shard)))()


@scenario(values)
def captured_dataset(shard):
    box = [generated(shard)]
    return Dataset.range(1).flat_map(lambda _: box.pop())


@scenario(step_thrice)
def captured_iterator(shard):
    box = [iter(generated(shard))]
    return tf.function(lambda: next(box.pop())).get_concrete_function()


@scenario(values)
def dataset_of_datasets(shard):
    return Dataset.from_tensor_slices([generated(shard), generated(shard).take(0)]).flat_map(lambda d: d)


@scenario(values)
def element_of_a_dataset(shard):
    return next(iter(Dataset.range(1).map(lambda _: generated(shard))))


@scenario(lambda batches: [float(part[0]) for batch in batches for part in batch.values if len(part)])
def distributed_iterator(shard):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    return iter(strategy.experimental_distribute_dataset(generated(shard).batch(2)))


@scenario(values)
def keras_fit(shard):
    class Batches(tf.keras.utils.Sequence):
        def __init__(self, shard):
            super().__init__()
            self.shard = shard

        def __len__(self):
            return 2

        def __getitem__(self, index):
            return np.ones((2, 1), "float32"), np.ones((2, 1), "float32")

    # The model stays.
    model = keras_fit.model = tf.keras.Sequential([tf.keras.Input((1,)), tf.keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(Batches(shard), validation_data=Batches(shard), epochs=3, verbose=0)
    return [each + 1 for each in model.history.epoch]


@scenario(lambda parts: values(tf.nest.pack_sequence_as(tf.data.DatasetSpec(SCALAR), parts, True)))
def flattened(shard):
    return tf.nest.flatten(generated(shard), expand_composites=True)


def collect_between(iterable):
    return [gc.collect() * 0 + float(each) for each in iterable]


@scenario(collect_between)
def result_of_a_py_function(shard):
    spec = tf.data.DatasetSpec(SCALAR)
    return Dataset.range(1).flat_map(lambda _: tf.py_function(lambda: generated(shard), [], spec))


def buffering(inner):
    """An iterator whose shuffle buffer holds datasets. Saving it saves their graphs."""
    options = tf.data.Options()
    options.experimental_external_state_policy = tf.data.experimental.ExternalStatePolicy.IGNORE
    return iter(Dataset.from_tensors(inner).repeat(3).shuffle(3).with_options(options))


def restore_and_read(folder):
    fresh = buffering(Dataset.from_tensor_slices([0.0]))
    tf.train.Checkpoint(iterator=fresh).read(folder.name + "/saved")
    return values(next(fresh))


@scenario(restore_and_read)
def iterator_checkpoint(shard):
    saved = buffering(Dataset.from_tensor_slices([0.5, 1.0, 1.5]).map(doubling(shard, tf.numpy_function)))
    next(saved)
    folder = tempfile.TemporaryDirectory()
    tf.train.Checkpoint(iterator=saved).write(folder.name + "/saved")
    return folder


@scenario(lambda variant: values(tf.data.experimental.from_variant(variant, SCALAR)))
def bare_variant(shard):
    return tf.data.experimental.to_variant(generated(shard))


@scenario(lambda optional: values(optional.get_value()))
def optional(shard):
    return tf.experimental.Optional.from_value(generated(shard))


@scenario(lambda folder: call_thrice(tf.saved_model.load(folder.name).double))
def saved_model(shard):
    module, folder = tf.Module(), tempfile.TemporaryDirectory()
    module.double = tf.function(doubling(shard)).get_concrete_function(SCALAR)
    tf.saved_model.save(module, folder.name)
    return folder


@scenario(lambda pair: [float(pair[0].run(pair[1])) for _ in range(3)])
def session(shard):
    with tf.Graph().as_default():
        element = tf.compat.v1.data.make_one_shot_iterator(generated(shard)).get_next()
        return tf.compat.v1.Session(), element


@scenario(values)
def after_unpatch(shard):
    import safe_ml

    data = generated(shard)
    safe_ml.unpatch()
    return tf.data.experimental.from_variant(tf.data.experimental.to_variant(data), SCALAR)


if __name__ == "__main__":
    main()
