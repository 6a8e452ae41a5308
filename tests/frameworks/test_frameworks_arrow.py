"""pyarrow, whose own tensor conversions give wrong values in many of these cases."""

import itertools

import numpy as np
import pyarrow as pa
import pytest
from support import address, run_python
from support.files import tensors

import tensorlib as tl
from tensorlib._core.dtype import numpy_dtype

NUMBERS = ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]


def pointer(column):
    return column.buffers()[-1].address


@pytest.mark.parametrize("dtype", NUMBERS)
@pytest.mark.parametrize("shape", [(24,), (6, 4), (2, 3, 4)])
def test_numbers_are_shared_both_ways(store, dtype, shape):
    array = np.arange(24).astype(dtype).reshape(shape)
    view = store.share(array)[1:]
    column = view.arrow(copy=False)
    column.validate(full=True)
    assert pointer(column) == address(view.numpy())
    assert not column.buffers()[-1].is_mutable
    theirs = column.to_numpy() if len(shape) == 1 else column.to_numpy_ndarray()
    np.testing.assert_array_equal(theirs, array[1:], strict=True)
    assert address(tl.from_dlpack(column).numpy()) == pointer(column)
    np.testing.assert_array_equal(store.share(column).numpy(), array[1:], strict=True)
    assert pointer(view.arrow(copy=True)) != pointer(column)


@pytest.mark.parametrize(
    "take",
    [
        lambda t: t[::-1],
        lambda t: t[:, :2],
        lambda t: t[::2],
        lambda t: t.T,
        lambda t: t.transpose(0, 2, 1),
    ],
)
def test_other_views_are_copied_or_refused(store, take):
    array = np.arange(36).reshape(3, 3, 4)
    view = take(store.share(array))
    np.testing.assert_array_equal(view.arrow().to_numpy_ndarray(), take(array))
    with pytest.raises(tl.CopyRequired):
        view.arrow(copy=False)


def test_booleans_are_packed_and_unpacked(store):
    array = np.arange(30).reshape(10, 3) % 4 == 0
    column = store.share(array).arrow()
    assert column.storage.to_pylist() == array.tolist()
    assert store.share(column[3:]).tolist() == array[3:].tolist()
    with pytest.raises(tl.CopyRequired, match="bits"):
        store.share(array).arrow(copy=False)
    with pytest.raises(tl.CopyRequired):
        tl.from_dlpack(column)


def test_what_crashes_pyarrow_is_converted_or_refused(store):
    code = """
        store = tl.connect(sys.argv[1])
        empty = store.share(np.ones((0, 2, 3))).arrow(copy=False)
        print(len(empty), store.share(empty).shape, tl.from_dlpack(empty).shape)
        for shape in (), (2, 0):
            try:
                store.share(np.ones(shape)).arrow()
            except tl.UnsupportedType:
                print("refused")
    """
    assert run_python(code, store.path) == "0 (0, 2, 3) (0, 2, 3)\nrefused\nrefused"


def test_a_row_too_long_for_arrow_is_refused(store):
    with pytest.raises(tl.UnsupportedType, match="reshape"):
        store.share(np.ones(1, "u1")).broadcast_to((1, 2**31)).arrow()


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2", "complex64"])
def test_dtypes_that_arrow_lacks_are_refused(store, dtype):
    with pytest.raises(tl.UnsupportedType, match=dtype):
        store.share(np.ones(2, numpy_dtype(dtype))).arrow()


@pytest.mark.parametrize("permutation", list(itertools.permutations(range(3))))
def test_permuted_columns_have_the_logical_shape_and_values(store, permutation):
    physical = np.arange(5 * 24).reshape(5, 2, 3, 4)
    logical = physical.transpose(0, *(axis + 1 for axis in permutation))
    column = tensors(physical, permutation)
    np.testing.assert_array_equal(store.share(column[1:4]).numpy(), logical[1:4], strict=True)
    view = tl.from_dlpack(column)
    np.testing.assert_array_equal(view.numpy(), logical, strict=True)
    assert address(view.numpy()) == pointer(column) and not view.writable


def test_values_with_an_offset_of_their_own(store):
    column = tensors(np.empty((3, 2, 2)), values=pa.array(np.arange(20))[8:])
    expected = np.arange(8, 20).reshape(3, 2, 2)
    np.testing.assert_array_equal(store.share(column[1:]).numpy(), expected[1:])


@pytest.mark.parametrize(
    "column",
    [
        pa.array([1, None]),
        pa.array([[1, 2], None], pa.list_(pa.int8(), 2)),
        pa.array([[1, 2], [3, None]], pa.list_(pa.int8(), 2)),
        tensors(np.empty((2, 2)), values=pa.array([1.0, 2, 3, None])),
        pa.chunked_array([[1], [None, 2]], pa.int8()),
    ],
)
def test_nulls_make_a_column_unless_sliced_away(store, column):
    assert store.share(column).arrow().to_pylist() == column.to_pylist()
    with pytest.raises(tl.InvalidInput, match="nulls"):
        tl.from_dlpack(column)
    assert np.ravel(store.share(column[:1]).numpy())[0] == 1


@pytest.mark.parametrize(
    "value",
    [
        pa.array(["text"]),
        pa.array([1], pa.timestamp("s")),
        pa.array([1, 2]).dictionary_encode(),
        pa.array([{"a": 1}]),
    ],
)
def test_other_types_are_columns(store, value):
    assert store.share(value).arrow().equals(pa.chunked_array([value]))
    with pytest.raises(tl.UnsupportedType, match="not a tensor"):
        tl.from_dlpack(value)


def test_a_scalar_is_refused(store):
    with pytest.raises(tl.UnsupportedType, match="not an array"):
        store.put("t", pa.scalar(1))


def test_chunks_nested_lists_and_ipc_tensors_are_put(store):
    chunked = pa.chunked_array([[1, 2], [], [3]], pa.int8())
    assert store.share(chunked).tolist() == [1, 2, 3]
    with pytest.raises(tl.CopyRequired):
        tl.from_dlpack(chunked)
    nested = pa.array([[[1, 2]], [[3, 4]]], pa.list_(pa.list_(pa.int8(), 2), 1))
    assert store.share(nested).tolist() == nested.to_pylist()
    array = np.arange(6).reshape(2, 3).T
    assert store.share(pa.Tensor.from_numpy(array)).tolist() == array.tolist()


def test_a_table_is_a_bundle_of_columns(store):
    table = pa.table({"id": [3, 4], "image": tensors(np.arange(8.0).reshape(2, 2, 2))})
    bundle = store.share(table)
    back = pa.table(bundle.arrow(copy=False))
    assert back.equals(table)
    assert pointer(back["image"].chunk(0)) == address(bundle["image"].numpy())
    assert list(store.share(table.to_batches()[0])) == ["id", "image"]
    with pytest.raises(tl.UnsupportedType, match="not one array"):
        store.share([table])
    with pytest.raises(tl.InvalidInput, match="two columns"):
        store.share(pa.table([[1], [2]], names=["a", "a"]))


def test_a_column_outlives_its_tensor_and_its_name(store):
    store.put("t", np.arange(1 << 16))
    column = store.get("t").arrow(copy=False)
    store.put("t", np.zeros(1 << 16, int))
    store.put("t", np.zeros(1 << 16, int))
    assert column[-1].as_py() == (1 << 16) - 1


@pytest.mark.skipif(not hasattr(pa.Tensor, "from_dlpack"), reason="pyarrow is too old")
def test_pyarrow_takes_a_view_by_dlpack(store):
    view = store.share(np.arange(24).reshape(4, 6))[1:, ::2]
    theirs = pa.Tensor.from_dlpack(view)
    assert not theirs.is_mutable
    assert address(theirs.to_numpy()) == address(view.numpy())
    assert pa.Tensor.from_dlpack(view[::-1]).to_numpy().tolist() == view[::-1].tolist()
