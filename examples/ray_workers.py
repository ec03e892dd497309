"""Three Ray actors each fit a small Keras model, on a large host with a task limit.

On stock the actors abort in pthread_create, and patching only the driver's own process would not help. To
simulate such a host, with Ray kept to loopback:

    python -m tools.ray_sandbox --big-host 128 1200 python examples/ray_workers.py
"""

import os

import ray

ray.init(num_cpus=3, include_dashboard=False, object_store_memory=80 << 20)


@ray.remote(num_cpus=1)
class Trainer:
    def fit(self):
        import tensorflow as tf

        x = tf.random.stateless_uniform((256, 64), seed=(0, 0))
        model = tf.keras.Sequential([tf.keras.Input((64,)), tf.keras.layers.Dense(64)])
        model.compile("adam", "mse")
        model.fit(tf.data.Dataset.from_tensor_slices((x, x)).batch(16), shuffle=False, verbose=0)
        return len(os.listdir("/proc/self/task"))


trainers = [Trainer.remote() for _ in range(3)]
threads = ray.get([trainer.fit.remote() for trainer in trainers])
print(f"{len(threads)} actors trained, with at most {max(threads)} threads each")
