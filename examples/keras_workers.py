"""Fits a model while one data worker is killed, as the kernel does when memory runs out."""

import faulthandler
import os
import signal
import tempfile

import numpy as np
import tensorflow as tf

# Keras 3 takes these in the dataset's constructor, and Keras 2 in fit().
WORKERS = {"workers": 2, "use_multiprocessing": True}
KERAS_3 = hasattr(tf.keras.utils, "PyDataset")


class Batches(tf.keras.utils.Sequence):
    def __init__(self, mark):
        super().__init__(**(WORKERS if KERAS_3 else {}))
        self.mark = mark

    def __len__(self):
        return 12

    def __getitem__(self, index):
        if index == 7 and not os.path.exists(self.mark):
            os.mkdir(self.mark)
            os.kill(os.getpid(), signal.SIGKILL)
        return np.ones((4, 3), "float32"), np.ones((4, 1), "float32")


class Watchdog(tf.keras.callbacks.Callback):
    """Ends the process, with a stack dump, when a step has waited 10 seconds."""

    def on_train_batch_begin(self, batch, logs=None):
        faulthandler.dump_traceback_later(10, exit=True)

    def on_train_end(self, logs=None):
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    model = tf.keras.Sequential([tf.keras.Input((3,)), tf.keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    with tempfile.TemporaryDirectory() as folder:
        batches = Batches(os.path.join(folder, "killed"))
        model.fit(batches, callbacks=[Watchdog()], verbose=0, **({} if KERAS_3 else WORKERS))
    print(f"trained on {int(model.optimizer.iterations.numpy())} of 12 batches, although a worker was killed")
