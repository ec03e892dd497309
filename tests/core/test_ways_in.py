"""The ways in, on the real frameworks."""

import pytest

from tests.helpers import needs, run


@needs("tensorflow")
def test_swapped_tensorflow_is_tensorflow_at_any_depth():
    script = """
        import importlib, pickle, sys
        from safe_ml.tensorflow.distribute import MirroredStrategy
        import safe_ml.tensorflow as swapped
        import tensorflow as tf

        names = set(vars(tf))
        import safe_ml.tensorflow.data.experimental as experimental
        from safe_ml.tensorflow.compat.v1.train import MonitoredTrainingSession
        from safe_ml.tensorflow.keras.layers import Dense
        from safe_ml.tensorflow.python.framework.ops import Graph

        assert swapped is tf and experimental is tf.data.experimental
        assert importlib.import_module("safe_ml.tensorflow.nn") is tf.nn
        assert sys.modules["safe_ml.tensorflow.compat"] is tf.compat
        assert MirroredStrategy is tf.distribute.MirroredStrategy
        assert Dense is tf.keras.layers.Dense and Graph is tf.Graph
        assert MonitoredTrainingSession is tf.compat.v1.train.MonitoredTrainingSession
        assert pickle.loads(pickle.dumps(Dense)) is Dense
        assert ("python" in vars(tf)) == ("python" in names)
        try:
            import safe_ml.tensorflow.no_such_thing
        except ModuleNotFoundError as error:
            print(error)
        import safe_ml
        states = safe_ml.status()
        assert states["iterator-handles"].state == "applied" and states["mxnet-loader"].state == "disabled"
        assert not [fix for fix in states.values() if fix.state == "failed"]
        print("DONE")
    """
    assert "tensorflow.no_such_thing" in run(script).assert_clean().stdout


@needs("tensorflow-io")
def test_swapped_tensorflow_io():
    script = """
        from safe_ml.tensorflow_io.audio import resample
        import safe_ml.tensorflow_io as swapped, tensorflow_io as tfio
        assert swapped is tfio and resample is tfio.audio.resample
        print("DONE")
    """
    run(script).assert_clean()


@needs("mxnet")
def test_swapped_mxnet():
    script = """
        from safe_ml.mxnet.gluon.data import DataLoader
        from safe_ml.mxnet.nd import array
        import safe_ml.mxnet as swapped, mxnet as mx
        assert swapped is mx and DataLoader is mx.gluon.data.DataLoader and array is mx.nd.array
        print("DONE")
    """
    run(script).assert_clean()


@needs("tensorflow")
@pytest.mark.parametrize("start", ["", "patch", "patch unpatch", "patch unpatch patch"])
def test_every_order_around_the_real_import(start):
    """Whatever precedes the import, the steps after it must land on stock or on one layer of fixes."""
    script = """
        import sys, safe_ml
        for step in sys.argv[1:]:
            getattr(safe_ml, step)()
        import tensorflow as tf
        tf.keras.Model

        def wrappers():
            names = [name for name in sys.modules if name.startswith(("tensorflow", "keras"))]
            modules = [sys.modules[name] for name in names]
            members = [value for each in modules for value in vars(each).values()]
            owners = [value for value in members if issubclass(type(value), type)]
            found = set()
            for owner in modules + owners:
                for name, value in vars(owner).items():
                    value = value.__func__ if type(value) in (staticmethod, classmethod) else value
                    while type(value) is type(wrappers) and "safe_ml" in value.__code__.co_filename:
                        found.add(value)
                        value = getattr(value, "__wrapped__", None)
            return len(found)

        after_import = wrappers()
        safe_ml.patch(strict=True)
        layer = wrappers()
        assert layer and after_import == (layer if sys.argv[-1] == "patch" else 0)
        import safe_ml.autopatch, safe_ml.tensorflow
        assert wrappers() == layer
        for _ in range(2):
            safe_ml.unpatch()
            assert wrappers() == 0
            safe_ml.patch(strict=True)
            assert wrappers() == layer
        print("DONE")
    """
    run(script, *start.split(), env={"SAFE_ML_CPUS": 1}).assert_clean()
