"""The ways in, on the real frameworks."""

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
