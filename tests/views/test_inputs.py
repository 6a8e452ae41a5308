"""Values on their way in: odd ones are taken, changed ones warned of, oversized ones refused."""

import collections
import itertools
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from support import MIB, pattern

import tensorlib as tl

FLOATS, INTEGERS = np.ones(2, "f4"), np.arange(2, dtype="i8")


@pytest.mark.parametrize(
    "value",
    [
        (FLOATS, INTEGERS),
        [[FLOATS], [tl.from_dlpack(INTEGERS)]],
        [FLOATS, [0.5, 1.0]],
        [np.float32(1), np.int64(2)],
        collections.deque([FLOATS, INTEGERS]),
    ],
)
def test_stacking_that_changes_a_dtype_warns_at_the_callers_line(store, value):
    queue = store.queue("mixed")
    with pytest.warns(RuntimeWarning, match="float32.* to float64") as caught:
        store.put("a", value)
        store.get_or_put("b", lambda: value)
        queue.put(value)
    assert [warning.filename for warning in caught] == [__file__] * 3
    assert store.get("a").dtype == queue.get().dtype == np.float64


@pytest.mark.filterwarnings("error")
def test_stacking_that_changes_none_does_not_warn(store):
    for value in ([1, 2.5, True], (FLOATS, FLOATS.astype(">f4")), [INTEGERS, [3, 4]]):
        assert store.share(value).tolist() == np.asarray(value).tolist()
    assert store.share({"pair": (FLOATS, INTEGERS)})["pair"][0].dtype == np.float32


def test_an_integer_is_not_rounded_to_float8(store):
    with pytest.raises(tl.InvalidInput, match="77 would be rounded"):
        store.share([np.ones(1, ml_dtypes.float8_e4m3fn), np.array([77], "i1")])


def test_a_list_of_mappings_is_not_taken_for_their_keys(store):
    with pytest.raises(tl.UnsupportedType, match="list of dicts"):
        store.share([collections.UserDict({0: 5, 1: 6})])


@pytest.mark.parametrize("stride", [4, -3, 1001])
@pytest.mark.parametrize("shape", [(3, 1), (0, 2)])
def test_a_stride_that_is_never_used_may_be_anything(store, shape, stride):
    memory = np.arange(8.0)
    array = np.lib.stride_tricks.as_strided(memory, shape, (16, stride))
    for tensor in (tl.from_dlpack(array), store.share(array)):
        assert (tensor.shape, tensor.tolist()) == (shape, array.tolist())
    with pytest.raises(tl.CopyRequired, match="split"):
        tl.from_dlpack(np.lib.stride_tricks.as_strided(memory, (2,), (4,)))


TEXT, ROW = "x" * 100_000, np.zeros(MIB, "u1")


@pytest.mark.parametrize(
    ("value", "metadata"),
    [
        (1, {"texts": [TEXT] * 1000}),
        (1, {"keys": [{TEXT: 0}] * 1000}),
        (1, {"numbers": [10**4000] * 20_000}),
        ({"texts": [np.str_(TEXT)] * 1000}, None),
        ({"keys": [{TEXT: None}] * 1000}, None),
        ({"numbers": [1 << 4000] * 50_000}, None),
        ([[[0.0] * 100_000] * 100_000] * 100_000, None),
        ([[ROW] * 100_000] * 100_000, None),
        ({"range": range(10**15)}, None),
    ],
    ids=itertools.count(),
)
def test_an_oversized_value_is_refused_before_it_is_encoded(store, value, metadata):
    assert peak_while_refused(tl.LimitExceeded, store.put, "a", value, metadata=metadata) < MIB


def peak_while_refused(error, call, *args, **options):
    tracemalloc.start()
    try:
        with pytest.raises(error):
            call(*args, **options)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_an_oversized_shape_is_refused_before_it_is_read():
    assert peak_while_refused(tl.LimitExceeded, tl.Layout, range(10**6)) < MIB


def test_large_arrays_in_a_list_are_not_stacked_before_the_store_has_room(serve):
    store = serve("--capacity", "16MiB").connect()
    assert peak_while_refused(tl.StoreFull, store.put, "a", [ROW] * 100) < MIB
    rows = [pattern(MIB, seed).view(">u2").reshape(512, -1).T for seed in range(3)]
    assert np.array_equal(store.share(rows), np.stack(rows))
