"""A Keras fit on a simulated 128-CPU host with 2 CPUs allotted, against a true 2-CPU host."""

import json
import os
import resource
import sys
import time

from harness import compare, measure, report

BY_HAND = dict.fromkeys(["OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"], "2")


def fit():
    import numpy as np
    import tensorflow as tf

    layers, threads = tf.keras.layers, []
    x = np.random.RandomState(0).rand(1024, 28, 28, 3).astype("float32")
    data = tf.data.Dataset.from_tensor_slices((x, np.arange(1024) % 10))
    data = data.map(lambda a, b: (a - 0.5, b), num_parallel_calls=-1).batch(32).prefetch(-1)
    convolutions = [layers.Conv2D(size, 3, activation="relu") for size in (16, 32)]
    head = [layers.GlobalAveragePooling2D(), layers.Dense(10, "softmax")]
    model = tf.keras.Sequential([tf.keras.Input((28, 28, 3)), *convolutions, *head])
    model.compile("adam", "sparse_categorical_crossentropy")

    def count(batch, logs):
        threads.append(os.stat("/proc/self/task").st_nlink - 2)

    counter = tf.keras.callbacks.LambdaCallback(on_train_batch_end=count, on_test_batch_end=count)
    start = time.perf_counter()
    model.fit(data, validation_data=data.take(4), epochs=8, verbose=0, callbacks=[counter])
    elapsed = time.perf_counter() - start
    return {"time": elapsed, "threads": max(threads), "memory": resource.getrusage(0).ru_maxrss / 1024}


def main():
    from tools.big_host import big_host

    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])

    def on_big_host(mode, **env):
        return lambda: measure(__file__, mode, prefix=big_host(), env=dict(env, SLURM_CPUS_PER_TASK="2"))

    results = compare(
        {
            "true": lambda: measure(__file__, "stock"),
            "patched": on_big_host("patched"),
            "the usual variables": on_big_host("stock", **BY_HAND),
            "stock": on_big_host("stock"),
        },
        rounds=5,
    )
    true = results.pop("true")
    print("128 simulated CPUs, 2 real ones, SLURM_CPUS_PER_TASK=2:")
    for figure, unit in (("time", "s"), ("memory", "MiB"), ("threads", "threads")):
        for name, result in results.items():
            target = "1.05x" if (name, figure) == ("patched", "time") else ""
            label = f"{'fit' if figure == 'time' else 'peak'} {figure}, {name}"
            report(label, result[figure], true[figure], unit, "a 2-CPU host", target)


if __name__ == "__main__":
    if "patched" in sys.argv:
        import safe_ml.autopatch  # noqa: F401
    if sys.argv[1:]:
        print(json.dumps(fit()))
    else:
        main()
