"""NumPy's removed aliases in GluonCV and GluonNLP."""

import re

import pytest

from tests.helpers import AUTOPATCH, ROOT, needs, record_proof, run

pytestmark = [needs("gluoncv"), needs("numpy", since=(1, 24))]
# Gets stock MXNet past its import, and leaves NumPy as it was.
IMPORTED_FIRST = "import numpy; numpy.bool = bool; import mxnet, gluoncv; del numpy.bool\n"


def test_faster_rcnn_fails_on_stock_and_trains_when_patched():
    example = ROOT / "examples" / "gluoncv_faster_rcnn.py"
    stock = run(example, first=IMPORTED_FIRST)
    assert "module 'numpy' has no attribute 'float'" in stock.stderr and "anchor.py" in stock.stderr, stock
    patched = run(example, first=AUTOPATCH)
    assert (patched.status, patched.stderr) == (0, ""), patched
    first, *_, last = map(float, re.findall(r"loss (\S+)", patched.stdout))
    assert last < first, patched
    record_proof("mxnet-import")


def test_workers_that_import_gluoncv_themselves():
    run(
        """
        import multiprocessing, sys
        import mxnet as mx

        def anchors(_):
            from gluoncv.model_zoo.rcnn.rpn.anchor import generate_base_anchors
            return generate_base_anchors(16, (32,), (1,))

        if __name__ == "__main__":
            for start in ("fork", "spawn"):
                multiprocessing.set_start_method(start, force=True)
                dataset = mx.gluon.data.SimpleDataset([0]).transform(anchors)
                (batch,) = mx.gluon.data.DataLoader(dataset, 1, num_workers=1)
                assert batch.asnumpy().tolist() == [[[-8, -8, 23, 23]]], batch
            assert "gluoncv" not in sys.modules
            print("DONE")
        """,
        first=f"if __name__ == '__main__':\n    {AUTOPATCH}",
    ).assert_clean()


LATE_MODULE = """
    import importlib, pathlib, sys, tempfile, warnings
    import numpy as np

    # Stands for any of the package's modules that a program imports late.
    package = importlib.import_module(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        package.__path__.append(folder)
        pathlib.Path(folder, "late.py").write_text(
            "from numpy import object as kind\\n"
            "def kinds():\\n"
            "    import numpy as np\\n"
            "    return kind, np.bool, np.int, np.float, np.complex, np.str, np.long, np.unicode\\n"
        )
        late = importlib.import_module(sys.argv[1] + ".late")
    assert late.kinds() == (object, bool, int, float, complex, str, int, str)

    import mxnet as mx
    assert mx.np.arange(3)[mx.np.arange(3) > 1].tolist() == [2]

    # Everybody else gets NumPy's own errors, and warnings that point at their own line.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        line, found = sys._getframe().f_lineno, [hasattr(np, "float"), hasattr(np, "bool"), np.bool8]
    assert found == [False, False, np.bool_], found
    assert [(each.filename, each.lineno) for each in caught] == [(__file__, line)] * 2, caught

    assert safe_ml.status()["mxnet-import"].state == "applied"
    safe_ml.unpatch()
    assert not hasattr(np.__getattr__, "__wrapped__")
    print("DONE")
"""


@pytest.mark.parametrize(
    ("package", "first"),
    [
        pytest.param("gluoncv", IMPORTED_FIRST + AUTOPATCH, id="imported before the patch"),
        pytest.param("gluonnlp", AUTOPATCH, id="gluonnlp", marks=needs("gluonnlp")),
    ],
)
def test_aliases_work_for_the_toolkits_and_nobody_else(package, first):
    run(LATE_MODULE, package, first=first).assert_clean()
