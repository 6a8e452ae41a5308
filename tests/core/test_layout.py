"""Layouts and views, with NumPy as the oracle for results and for errors."""

import gc
import math
import pickle
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from support import address

import tensorlib as tl

shapes = hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5)
bounds = st.none() | st.integers(-8, 8) | st.sampled_from([-(10**30), 10**30])
parts = st.integers(-6, 6) | st.builds(slice, bounds, bounds, bounds) | st.sampled_from([..., None])
indexes = st.lists(parts, max_size=5).map(tuple) | parts
axes = st.integers(-5, 5)


@st.composite
def views(draw):
    """An array of distinct values in any memory order, and a tensor of the same view."""
    shape = draw(shapes)
    array = np.arange(math.prod(shape), dtype="i4").reshape(
        shape, order=draw(st.sampled_from("CF"))
    )
    tensor = tl.from_dlpack(array)
    index = draw(hnp.basic_indices(shape, allow_newaxis=True))
    array, tensor = numpy_view(array, index), tensor[index]
    order = draw(st.permutations(range(array.ndim)))
    return array.transpose(order), tensor.transpose(order)


def numpy_view(array, index):
    """With an ellipsis, NumPy gives a 0-d view rather than a scalar."""
    index = index if isinstance(index, tuple) else (index,)
    return array[index if any(part is ... for part in index) else (*index, ...)]


def same(on_array, on_tensor):
    try:
        expected = on_array()
    except (IndexError, ValueError, TypeError) as error:
        with pytest.raises(type(error)):
            on_tensor()
        return
    tensor = on_tensor()
    found = tensor.numpy()
    np.testing.assert_array_equal(found, expected, strict=True)
    assert tensor.layout.is_row_major == expected.flags.c_contiguous
    assert tensor.layout.is_column_major == expected.flags.f_contiguous
    if expected.size:
        assert address(found) == address(expected)
        for length, ours, theirs in zip(found.shape, found.strides, expected.strides, strict=True):
            assert length == 1 or ours == theirs


def spell(part, space):
    if isinstance(part, slice):
        return f"{space}:".join(
            "" if b is None else str(b) for b in (part.start, part.stop, part.step)
        )
    return "..." if part is ... else str(part)


@settings(max_examples=1500)
@given(views(), indexes)
def test_indexing(view, index):
    array, tensor = view
    same(lambda: numpy_view(array, index), lambda: tensor[index])


@given(
    st.lists(parts, max_size=6),
    st.sampled_from(["", " "]),
    st.sampled_from(["{}", "[{}]", " ( {} ) "]),
)
def test_index_text(index, space, frame):
    text = frame.format(f",{space}".join(spell(part, space) for part in index))
    assert tl.parse_index(text) == tuple(index)


@pytest.mark.parametrize(
    ("text", "index"),
    [
        ("1:10:2, 2:10:3", np.s_[1:10:2, 2:10:3]),
        (":::", np.s_[:,]),
        ("[:::,-1]", np.s_[:, -1]),
        ("3,", (3,)),
        ("None:+4, np.newaxis", np.s_[:4, None]),
        ("", ()),
    ],
)
def test_spellings(text, index):
    array = np.arange(144).reshape(12, 12)
    np.testing.assert_array_equal(tl.from_dlpack(array).slice(text), array[index], strict=True)


@pytest.mark.parametrize(
    "text",
    ["a", "1.5", "1,,2", "1:2:3:4", "1 2", "__import__('os')", "[1", "\u0661", "1_0", "9" * 500],
)
def test_bad_text_is_named(text):
    with pytest.raises(tl.InvalidInput, match="index"):
        tl.parse_index(text)


@pytest.mark.parametrize(
    "index", [[0, 1], (0, [1]), np.array([0]), True, np.True_, np.array(True), ((0,),)]
)
def test_advanced_indexing_points_to_numpy(index):
    with pytest.raises(IndexError, match=r"\.numpy\(\)\[\.\.\.\]"):
        tl.from_dlpack(np.zeros((2, 2)))[index]


def test_advanced_text_points_to_numpy():
    with pytest.raises(IndexError, match=r"\.numpy\(\)\[\.\.\.\]"):
        tl.parse_index("[0, 1], 2")


@pytest.mark.parametrize(
    "index",
    [1.0, "0", slice(0.5), slice("a"), 10**30, np.int8(-1), slice(np.int64(1)), (None,) * 63],
)
def test_unusual_indexes(index):
    array = np.arange(6).reshape(2, 3)
    same(lambda: numpy_view(array, index), lambda: tl.from_dlpack(array)[index])


@st.composite
def reshapes(draw):
    array, tensor = draw(views())
    shape, left = [], array.size
    for _ in range(draw(st.integers(0, 3))):
        shape.append(draw(st.sampled_from([n for n in range(1, left + 1) if left % n == 0] or [2])))
        left //= shape[-1]
    shape.insert(
        draw(st.integers(0, len(shape))), draw(st.sampled_from([left, left, -1, left + 1]))
    )
    return array, tensor, tuple(shape)


@settings(max_examples=800)
@given(reshapes())
def test_reshape_copies_never_and_fails_only_where_numpy_must_copy(case):
    array, tensor, shape = case

    def in_place():
        if np.lib.NumpyVersion(np.__version__) >= "2.1.0":
            return array.reshape(shape, copy=False)
        if (result := array.reshape(shape)).size and not np.may_share_memory(result, array):
            raise ValueError("NumPy had to copy")
        return result

    same(in_place, lambda: tensor.reshape(shape))


@given(views(), st.data())
def test_transpose(view, data):
    array, tensor = view
    same(lambda: array.T, lambda: tensor.T)
    order = [axis - array.ndim for axis in data.draw(st.permutations(range(array.ndim)))]
    same(lambda: array.transpose(*order), lambda: tensor.transpose(*order))


@pytest.mark.parametrize("order", [(0,), (0, 0), (0, 2), (0, 1, 2)])
def test_transpose_needs_each_axis_once(order):
    with pytest.raises(ValueError, match=r"ax[ie]s"):
        tl.Layout((2, 3)).transpose(order)


@given(views(), st.none() | axes.map(lambda axis: (axis,)))
def test_squeeze(view, axis):
    array, tensor = view
    same(lambda: array.squeeze(axis), lambda: tensor.squeeze(axis))


@given(views(), axes)
def test_unsqueeze(view, axis):
    array, tensor = view
    same(lambda: np.expand_dims(array, axis), lambda: tensor.unsqueeze(axis))


@given(views(), st.data())
def test_broadcast(view, data):
    array, tensor = view
    fitting = st.tuples(*(st.integers(0, 3) if n == 1 else st.just(n) for n in (1, *array.shape)))
    shape = data.draw(shapes | fitting)
    same(lambda: np.broadcast_to(array, shape), lambda: tensor.broadcast_to(shape))


def test_strides_and_order():
    assert tl.Layout((2, 3, 4)).strides == (12, 4, 1)
    assert tl.Layout.column_major((2, 3, 4)).strides == (1, 2, 6)
    assert tl.Layout((2, 3)).order == "row-major"
    assert tl.Layout.column_major((2, 3)).order == "column-major"
    assert tl.Layout((2, 3))[:, :2].order == "non-contiguous"
    assert tl.Layout((1, 3), (99, 1)).order == tl.Layout((0, 3), (7, 7)).order == "row-major"
    assert tl.Layout((10, 10))[1:10:2, 2:10:3] == tl.Layout((5, 3), (20, 3), 12)
    assert (tl.Layout(()).size, tl.Layout(()).ndim) == (1, 0)
    assert {pickle.loads(pickle.dumps(tl.Layout(3, 2, 1)))} == {tl.Layout((3,), (2,), 1)}


@pytest.mark.parametrize(
    "layout",
    [
        ((5,), None, 0),
        ((4,), None, 1),
        ((2,), (-1,), 0),
        ((2, 2), (2**62, 2**62), 0),
        ((5,), (2**62,), 0),  # 4 * 2**62 wraps to 0 in 64 bits
        ((1,), (2**63,), 0),
        ((2**31, 2**31), (0, 0), 0),
        ((2**40, 2**40), (0, 0), 0),
        ((0, 2**62), None, 0),
        ((-1,), None, 0),
        ((1,), None, -1),
        ((2, 2), (1,), 0),
        ((1,) * 65, None, 0),
    ],
)
def test_no_view_is_made_of_a_layout_that_does_not_fit(layout):
    with pytest.raises(tl.InvalidInput):
        tl.from_buffer(bytes(16), "float32", tl.Layout(*layout))


def test_a_view_of_a_view_keeps_the_root_alive():
    root = np.arange(100)
    alive = weakref.ref(root)
    array = tl.from_dlpack(root)[10:][::2][1:].numpy()[:2]
    del root
    gc.collect()
    assert alive() is not None
    assert array.tolist() == [12, 14]
    del array
    assert alive() is None
