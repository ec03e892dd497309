"""One of two workers: a seeded fit, then a checkpoint. argv: stock | subclass, a folder."""

import sys
import zlib

import numpy as np
import tensorflow as tf


def train(make_strategy):
    strategy = make_strategy()
    x = np.random.RandomState(0).rand(32, 3).astype("float32")
    data = tf.data.Dataset.from_tensor_slices((x, x.sum(1, keepdims=True))).batch(8)
    with strategy.scope():
        start = tf.keras.initializers.Constant(0.1)
        model = tf.keras.Sequential(
            [tf.keras.Input((3,)), tf.keras.layers.Dense(1, kernel_initializer=start)]
        )
        model.compile("sgd", "mse")
        counted = tf.Variable(
            0.0, synchronization=tf.VariableSynchronization.ON_READ, aggregation=tf.VariableAggregation.SUM
        )
    if tf.keras.Model.__module__.startswith("keras.src.models"):
        fit_by_hand(strategy, model, data)
    else:
        model.fit(data, epochs=2, verbose=0)
    strategy.run(lambda: counted.assign_add(1.0))
    # Saving this variable is an all-reduce, so both workers have to take part.
    path = tf.train.Checkpoint(counted=counted).write(f"{sys.argv[2]}/{strategy.cluster_resolver.task_id}")
    assert tf.train.load_variable(path, "counted/.ATTRIBUTES/VARIABLE_VALUE") == 2.0
    weights = model.get_weights()
    assert (weights[0] != np.float32(0.1)).all()
    print("weights", zlib.crc32(b"".join(each.tobytes() for each in weights)))
    if hasattr(strategy, "close"):
        strategy.close()


def fit_by_hand(strategy, model, data):
    """Keras 3's fit does not support a multi-worker strategy."""

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(model(x) - y)) / 8
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    run = tf.function(lambda batch: strategy.run(step, batch))
    for batch in strategy.experimental_distribute_dataset(data):
        run(batch)


if sys.argv[1] == "subclass":
    from safe_ml import SafeMultiWorkerMirroredStrategy

    train(SafeMultiWorkerMirroredStrategy)
else:
    train(tf.distribute.MultiWorkerMirroredStrategy)
print("DONE")
