"""The peak of memory in a shuffled fit, and what heap-trim costs runs that have little to give back."""

import json
import resource
import sys
import time
from functools import partial

from harness import compare, measure, paired_times, report

ROWS, WIDTH, EPOCHS = 5000, 8000, 8
BUFFER_MIB = ROWS * WIDTH * 4 / 2**20
SECONDS_PER_TIMING = 12


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def build(tf, width):
    model = tf.keras.Sequential([tf.keras.Input((width,)), tf.keras.layers.Dense(1)])
    model.compile("adam", "mse")
    return model


def shuffled_fit(variant):
    import safe_ml

    if variant == "patched":
        safe_ml.patch(only=["heap-trim"], strict=True)
    import tensorflow as tf

    rows = tf.data.Dataset.range(ROWS).map(lambda i: (tf.fill([WIDTH], tf.cast(i, tf.float32) / ROWS), 0.0))
    model = build(tf, WIDTH)
    before, start = peak_mib(), time.perf_counter()
    model.fit(rows.shuffle(ROWS).batch(100).prefetch(1), epochs=EPOCHS, verbose=0)
    return {"mib": peak_mib() - before, "seconds": time.perf_counter() - start}


def healthy_costs():
    import numpy as np
    import tensorflow as tf

    import safe_ml

    x = np.ones((1600, 32), "float32")
    model = build(tf, 32)
    small = tf.data.Dataset.from_tensor_slices((x, x[:, 0])).shuffle(1600).batch(32)
    timed = {
        "fit with a small shuffle buffer": lambda: model.fit(small, epochs=2, verbose=0),
        "predict on 8 rows": lambda: model.predict(x[:8], verbose=0),
    }

    def seconds(work, patched):
        safe_ml.patch(only=["heap-trim"], strict=True) if patched else safe_ml.unpatch()
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return {name: paired_times(partial(seconds, work), SECONDS_PER_TIMING) for name, work in timed.items()}


def main():
    fits = compare({name: lambda name=name: measure(__file__, name) for name in ("stock", "patched")})
    stock, fixed = fits["stock"], fits["patched"]
    print(f"{EPOCHS} epochs through a shuffle buffer of {BUFFER_MIB:.0f} MiB")
    report("peak growth of memory, stock", stock["mib"], BUFFER_MIB, "MiB", against="the buffer")
    report("peak growth, patched", fixed["mib"], BUFFER_MIB, "MiB", against="the buffer", target="under 1.3x")
    report("time of that fit", fixed["seconds"], stock["seconds"], "s")
    print("Time of a healthy run")
    for name, (patched, baseline) in measure(__file__, "costs").items():
        report(name, patched * 1000, baseline * 1000, "ms", target="under 1.02x")


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        print(json.dumps(healthy_costs() if sys.argv[1] == "costs" else shuffled_fit(sys.argv[1])))
