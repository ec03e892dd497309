"""Memory of a build-fit-drop loop, and what the three Keras fixes cost a healthy run."""

import gc
import hashlib
import json
import os
import sys
import time
from functools import partial

from harness import measure, paired_times, report

FIXES = ["keras-graph-leak", "generator-leak", "keras-workers"]
ROUNDS = 50
# Caches and allocator arenas fill in the first rounds, with or without a leak.
WARM_UP = 5
SECONDS_PER_TIMING = 25


def build(tf):
    layers = [tf.keras.layers.Dense(width, "swish") for width in (64, 64, 32)]
    model = tf.keras.Sequential([tf.keras.Input((32,)), *layers])
    model.compile("adam", "mse")
    return model


def resident_mb():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def model_loop(variant):
    if variant != "stock":
        import safe_ml.autopatch  # noqa: F401
    import numpy as np
    import tensorflow as tf

    x = np.linspace(-1, 1, 64 * 32, dtype="float32").reshape(64, 32)
    weights, marks = hashlib.sha256(), []
    for number in range(1, WARM_UP + ROUNDS + 1):
        tf.keras.utils.set_random_seed(number)
        model = build(tf)
        # Stock 2.22 leaks only through the swish layers, and earlier releases in any case.
        model.fit(x, x, verbose=0)
        weights.update(b"".join(each.tobytes() for each in model.get_weights()))
        del model
        tf.keras.backend.clear_session()
        gc.collect()
        if number in (WARM_UP, WARM_UP + ROUNDS):
            graphs = sum(type(each).__name__ == "FuncGraph" for each in gc.get_objects())
            marks.append((resident_mb(), graphs))
    (first_mb, first_graphs), (last_mb, last_graphs) = marks
    return {"mb": last_mb - first_mb, "graphs": last_graphs - first_graphs, "weights": weights.hexdigest()}


def workloads():
    import numpy as np
    import tensorflow as tf

    keras_3 = hasattr(tf.keras.utils, "PyDataset")
    workers = {"workers": 2, "use_multiprocessing": True}

    class Batches(tf.keras.utils.Sequence):
        def __len__(self):
            return 60

        def __getitem__(self, index):
            return x[:256], x[:256]

    x = np.ones((1600, 32), "float32")
    model = build(tf)
    batches = Batches(**workers) if keras_3 else Batches()
    numbers = tf.data.Dataset.range(500)

    def generated():
        return tf.data.Dataset.from_generator(
            lambda: range(100), output_signature=tf.TensorSpec((), tf.int32)
        )

    # Each is given a dataset made in the same state, since tf.data is patched at the first callback.
    return generated, {
        "fit on arrays": lambda _: model.fit(x, x, verbose=0),
        "fit with 2 worker processes": lambda _: model.fit(
            batches, verbose=0, **({} if keras_3 else workers)
        ),
        "tight loop over range()": lambda _: sum(1 for _ in numbers),
        "tight loop over from_generator()": lambda data: sum(1 for _ in data),
        "creating 20 iterators": lambda _: sum(iter(numbers) is None for _ in range(20)),
    }


def healthy_costs():
    import safe_ml

    generated, timed = workloads()

    def seconds(work, patched):
        safe_ml.patch(only=FIXES, strict=True) if patched else safe_ml.unpatch()
        data = generated()
        start = time.perf_counter()
        work(data)
        return time.perf_counter() - start

    return {name: paired_times(partial(seconds, work), SECONDS_PER_TIMING) for name, work in timed.items()}


def main():
    stock, fixed = (measure(__file__, "loop", variant) for variant in ("stock", "patched"))
    print(f"{ROUNDS} models built, fitted and dropped")
    report("growth of resident memory", fixed["mb"], stock["mb"], "MB", target="under 0.1x")
    report("growth in live graphs", fixed["graphs"], stock["graphs"], "graphs", target="0")
    if fixed["weights"] != stock["weights"]:
        raise SystemExit("the weights differ from stock's")
    print("  the weights of every model equal stock's bit for bit")
    print("Time of a healthy run")
    for name, (patched, baseline) in measure(__file__, "costs").items():
        target = "1.10x" if "iterators" in name else "1.02x"
        report(name, patched * 1000, baseline * 1000, "ms", target=f"under {target}")


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        print(json.dumps(model_loop(sys.argv[2]) if sys.argv[1] == "loop" else healthy_costs()))
