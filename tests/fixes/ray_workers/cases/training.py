"""TensorFlow on both nodes of the cluster. The argument is actors or trainer."""

import os
import sys
import tempfile

import ray


def fit(strategy=None):
    """Train for some steps, and return this process's node and thread count."""
    import tensorflow as tf

    strategy = strategy or tf.distribute.get_strategy()
    x = tf.random.stateless_uniform((256, 64), seed=(0, 0))
    data = tf.data.Dataset.from_tensor_slices(x).batch(16).prefetch(tf.data.AUTOTUNE)
    with strategy.scope():
        weights = tf.Variable(tf.zeros((64, 64)), aggregation=tf.VariableAggregation.MEAN)

    def step(batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((batch @ weights - batch) ** 2)
        weights.assign_sub(tape.gradient(loss, weights))
        return loss

    run = tf.function(lambda batch: strategy.run(step, [batch]))
    losses = [float(run(batch)) for batch in data]
    assert losses[-1] < losses[0] / 2, losses
    return ray.get_runtime_context().get_node_id(), len(os.listdir("/proc/self/task"))


def actors():
    @ray.remote(num_cpus=1)
    class Actor:
        def fit(self):
            return fit()

    six = [Actor.options(resources={node: 1}).remote() for node in ["first", "second"] * 3]
    return ray.get([actor.fit.remote() for actor in six])


def trainer():
    from ray import train
    from ray.train.tensorflow import TensorflowTrainer

    folder = tempfile.mkdtemp(dir=os.environ["HOME"])

    def loop():
        import tensorflow as tf

        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        assert strategy.num_replicas_in_sync == 2
        node, threads = fit(strategy)
        open(os.path.join(folder, f"done {node} {threads}"), "w").close()

    scaling = train.ScalingConfig(num_workers=2, placement_strategy="STRICT_SPREAD")
    TensorflowTrainer(loop, scaling_config=scaling, run_config=train.RunConfig(storage_path=folder)).fit()
    return [name.split()[1:] for name in os.listdir(folder) if name.startswith("done ")]


ray.init()
found = {"actors": actors, "trainer": trainer}[sys.argv[1]]()
assert len({node for node, _ in found}) == 2, found
print("DONE with threads:", *(threads for _, threads in found))
