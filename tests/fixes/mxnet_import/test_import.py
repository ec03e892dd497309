import pytest

from tests.helpers import AUTOPATCH, needs, record_proof, run, version

pytestmark = needs("mxnet")
BROKEN = version("mxnet") >= (1, 9) and version("numpy") >= (1, 24)
needs_the_fault = pytest.mark.skipif(not BROKEN, reason="needs mxnet >= 1.9 with numpy >= 1.24")

BEFORE = """
import importlib.util, sys, numpy

def namespace():  # Less the submodules that NumPy loads when they are first used.
    return {name: value for name, value in vars(numpy).items() if "numpy." + name not in sys.modules}

before, had_distutils = namespace(), importlib.util.find_spec("distutils") is not None
"""

TRAIN = """
    import mxnet as mx
    from mxnet import autograd, gluon

    assert namespace() == before, set(namespace()) ^ set(before)
    assert had_distutils or not [name for name in sys.modules if name.startswith("distutils")]

    if __name__ == "__main__":
        import multiprocessing
        multiprocessing.set_start_method(sys.argv[1])
        x = numpy.random.RandomState(0).rand(64, 3).astype("float32")
        Loader = globals().get("SafeDataLoader", gluon.data.DataLoader)
        loader = Loader(gluon.data.ArrayDataset(x, x.sum(1)), 8, shuffle=True, num_workers=1)
        net = gluon.nn.Dense(1)
        net.initialize()
        net.hybridize()
        trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.2})
        for epoch in range(10):
            for data, label in loader:
                with autograd.record():
                    loss = gluon.loss.L2Loss()(net(data), label)
                loss.backward()
                trainer.step(8)
        assert loss.mean().asscalar() < 0.05
        print("DONE")
"""


@needs_the_fault
def test_fails_on_stock_and_trains_when_patched():
    stock = run(TRAIN, "fork", first=BEFORE)
    assert stock.status == 1 and "module 'numpy' has no attribute 'bool'" in stock.stderr, stock
    assert run(TRAIN, "fork", first=BEFORE + AUTOPATCH).assert_clean().stderr == ""
    record_proof("mxnet-import")


@needs_the_fault
@pytest.mark.parametrize(
    ("first", "start"), [("import safe_ml.mxnet", "fork"), ("from safe_ml import SafeDataLoader", "spawn")]
)
def test_other_ways_in(first, start):
    run(TRAIN, start, first=BEFORE + first).assert_clean()


@needs_the_fault
def test_code_that_needs_the_names_later_still_has_them():
    run(
        """
        import mxnet as mx, numpy, safe_ml
        assert safe_ml.status()["mxnet-import"].state == "applied" and "bool" not in vars(numpy)
        mx.npx.set_np()
        x = mx.np.arange(4)
        x[x > 1] = 9
        assert x[x < 9].tolist() == [0, 1] and x[True].shape == (1, 4)
        assert mx.np.full((2,), True).dtype == bool and mx.np.allclose(x, x)
        assert type(numpy.sum(x)) is mx.np.ndarray and mx.np.empty_like(x).shape == (4,)
        mx.test_utils.assert_almost_equal(x, x)
        mx.npx.waitall()  # empty_like is a custom op, and MXNet hangs at exit if one is still pending.
        print("DONE")
        """,
        first=AUTOPATCH,
    ).assert_clean()


@needs_the_fault
def test_import_succeeds_after_a_failed_one():
    """As in a notebook, where the fix is added once the error has been seen."""
    first = f"try:\n    import mxnet\nexcept AttributeError:\n    {AUTOPATCH}\n"
    run(TRAIN, "fork", first=BEFORE + first).assert_clean()


@pytest.mark.skipif(BROKEN, reason="needs an MXNet that imports as it is")
def test_stays_out_where_it_is_not_needed():
    outcome = run("import mxnet; print(safe_ml.status()['mxnet-import'].state, 'DONE')", first=AUTOPATCH)
    assert outcome.assert_clean().stdout == "not needed DONE\n"
