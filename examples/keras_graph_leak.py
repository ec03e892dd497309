"""Fits and drops a model per learning rate, as a tuner does, and checks that their graphs are freed."""

import gc

import numpy as np
import tensorflow as tf

x = np.linspace(-1, 1, 64, dtype="float32").reshape(16, 4)
live_graphs = []
for rate in (0.1, 0.03, 0.01, 0.003):
    model = tf.keras.Sequential([tf.keras.Input((4,)), tf.keras.layers.Dense(4, "swish")])
    model.compile(tf.keras.optimizers.Adam(rate), "mse")
    model.fit(x, x, verbose=0)
    del model
    tf.keras.backend.clear_session()
    gc.collect()
    live_graphs.append(sum(type(each).__name__ == "FuncGraph" for each in gc.get_objects()))

if live_graphs[-1] > live_graphs[1]:
    raise SystemExit(f"dropped models left their graphs behind: {live_graphs} live after each round")
print(f"live graphs after each of {len(live_graphs)} models: {live_graphs}")
