"""With every fix on, healthy programs give stock's results. The two-worker fit is with strategy-pools."""

import os

import pytest

from tests.helpers import AUTOPATCH, needs, run


@needs("tensorflow", since=(2, 7))
def test_a_seeded_keras_fit_is_bit_for_bit_and_silent():
    script = """
        import hashlib
        import numpy as np
        import tensorflow as tf

        tf.keras.utils.set_random_seed(1)
        x = np.random.rand(128, 8).astype("float32")
        signature = (tf.TensorSpec([8]), tf.TensorSpec([8]))
        data = tf.data.Dataset.from_generator(lambda: zip(x, x), output_signature=signature)
        data = data.apply(tf.data.experimental.assert_cardinality(128)).shuffle(64)
        data = data.map(lambda a, b: (a * 2, b), num_parallel_calls=-1).batch(16).prefetch(-1)
        layers = tf.keras.layers
        stack = [tf.keras.Input((8,)), layers.Dense(16), layers.Dropout(0.2), layers.Dense(8)]
        model = tf.keras.Sequential(stack)
        model.compile("adam", "mse")
        model.fit(data, validation_data=(x, x), epochs=3, verbose=0)
        model.fit(x, x, epochs=1, verbose=0)
        weights = b"".join(each.tobytes() for each in model.get_weights())
        print(hashlib.sha256(weights).hexdigest(), np.random.rand())
        print("DONE")
    """
    # A task limit that leaves the arithmetic's pools alone, so that thread-budget is on as well.
    patched = run(script, first=AUTOPATCH, env={"SAFE_ML_MAX_THREADS": 6 * os.cpu_count() + 100})
    assert patched.assert_clean().stdout == run(script).stdout
    assert "safe_ml:" not in patched.stderr


@needs("mxnet")
def test_a_seeded_gluon_run_is_bit_for_bit_and_silent():
    script = """
        import hashlib, random
        import mxnet as mx
        import numpy as np
        from mxnet import autograd, gluon

        random.seed(1), np.random.seed(1), mx.random.seed(1)
        x = np.random.rand(64, 3).astype("float32")
        net = gluon.nn.Sequential()
        net.add(gluon.nn.Dense(8), gluon.nn.Dense(1))
        net.initialize()
        trainer = gluon.Trainer(net.collect_params(), "adam")
        loader = gluon.data.DataLoader(gluon.data.ArrayDataset(x, x.sum(1)), 8, shuffle=True, num_workers=2)
        for _ in range(3):
            for a, b in loader:
                a = a.as_in_context(mx.cpu()) + mx.nd.random.normal(shape=a.shape)
                with autograd.record():
                    loss = gluon.loss.L2Loss()(net(a), b.as_in_context(mx.cpu()))
                loss.backward()
                trainer.step(8)
        weights = b"".join(each.data().asnumpy().tobytes() for each in net.collect_params().values())
        print(hashlib.sha256(weights).hexdigest(), np.random.rand(), random.random())
        print("DONE")
    """
    stock = run(script, first="import safe_ml; safe_ml.patch(only='mxnet-import')")
    patched = run(script, first=AUTOPATCH).assert_clean()
    assert patched.stdout == stock.stdout and "safe_ml:" not in patched.stderr


@pytest.mark.parametrize(
    "imports",
    [
        pytest.param("import tensorflow as tf; tf.keras.Model", marks=needs("tensorflow")),
        pytest.param("import mxnet", marks=needs("mxnet")),
    ],
)
def test_patched_callables_keep_signature_and_docstring_and_pickle(imports):
    script = f"""
        import gc, inspect, pickle, types
        {imports}

        def pickles(function):
            try:
                return pickle.loads(pickle.dumps(function)) is function
            except (pickle.PicklingError, AttributeError, TypeError):
                return False

        wrappers = [
            each for each in gc.get_objects()
            if type(each) is types.FunctionType and each.__code__.co_filename.endswith("patches.py")
            and isinstance(getattr(each, "__wrapped__", None), types.FunctionType)
        ]
        assert wrappers
        for wrapper in wrappers:
            original = wrapper.__wrapped__
            assert inspect.signature(wrapper) == inspect.signature(original), original
            assert (wrapper.__doc__, wrapper.__name__) == (original.__doc__, original.__name__)
        # Where two fixes wrap one function, only the outer wrapper can be reached by name.
        pickled = {{inspect.unwrap(wrapper) for wrapper in wrappers if pickles(wrapper)}}
        safe_ml.unpatch()
        originals = [wrapper.__wrapped__ for wrapper in wrappers]
        assert pickled and pickled >= {{inspect.unwrap(each) for each in originals if pickles(each)}}
        print("DONE")
    """
    run(script, first=AUTOPATCH, env={"SAFE_ML_MAX_THREADS": 500}).assert_clean()
