"""Property: any structure of arrays comes back from a worker, and from a pipe, as it was made."""

import multiprocessing

from loaders import MODERN, SHARED, Loader, assert_same, mx, np
from tests.in_script import main, scenario
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

KINDS = ["dense", "shared", "slice", "shared slice", "csr", "row_sparse", "numpy"] + ["mx.np"] * MODERN
DTYPES = ["float16", "float32", "float64", "uint8", "int32", "int64"]
# Up to sizes that go through shared memory and are handed over without a copy.
SHAPES = st.lists(
    st.integers(0 if MODERN else 1, 4), min_size=0 if MODERN else 1, max_size=3
) | st.sampled_from([[3, 9001], [2, 70_001], [5, 1 << 16]])
ARRAYS = st.tuples(st.sampled_from(KINDS), SHAPES, st.sampled_from(DTYPES), st.integers(0, 99))
RECIPES = st.recursive(
    st.tuples(st.just("array"), ARRAYS) | st.tuples(st.just("plain"), st.none() | st.integers() | st.text()),
    lambda parts: st.tuples(st.sampled_from(["list", "tuple", "dict"]), st.lists(parts, max_size=4)),
    max_leaves=8,
)


def make_array(kind, shape, dtype, seed):
    values = np.random.RandomState(seed).randint(0, 5, shape).astype(dtype)
    if kind == "numpy":
        return values
    if kind == "mx.np":
        return mx.np.array(values, dtype=dtype)
    array = mx.nd.array(values, SHARED if "shared" in kind and values.size else mx.cpu(), dtype)
    if "slice" in kind and values.size and shape and shape[0] > 1:
        return array[1:]
    if kind in ("csr", "row_sparse") and len(shape) == 2 and values.size:
        return array.astype("float32").tostype(kind)
    return array


def build(recipe):
    form, content = recipe
    if form in ("array", "plain"):
        return make_array(*content) if form == "array" else content
    parts = [build(part) for part in content]
    return {"list": parts, "tuple": tuple(parts), "dict": dict(enumerate(parts))}[form]


class Recipes:
    """Its indices are the recipes, so that on newer versions one worker serves every example."""

    def __getitem__(self, recipe):
        return build(recipe)


@scenario
def through_a_worker():
    if MODERN:
        mx.set_np_shape(True)
    plan = []
    loader = Loader(Recipes(), batch_sampler=plan, batchify_fn=list, num_workers=1)

    @settings(
        max_examples=120,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.lists(st.lists(RECIPES, max_size=2), min_size=1, max_size=4))
    def check(batches):
        plan[:] = batches
        assert_same(list(loader), [[build(recipe) for recipe in batch] for batch in batches])

    check()


@scenario
def through_a_pipe():
    if MODERN:
        mx.set_np_shape(True)
    pickler = multiprocessing.reduction.ForkingPickler

    @settings(
        max_examples=120,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(ARRAYS.filter(lambda recipe: recipe[0] not in ("numpy", "csr", "row_sparse")))
    def check(recipe):
        want = make_array(*recipe)
        got = pickler.loads(pickler.dumps(want))
        assert_same(got.copyto(mx.cpu()) if got.size else got, want)

    check()


if __name__ == "__main__":
    main()
