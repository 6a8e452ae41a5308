"""Columns, with pyarrow, NumPy and the rows that went in as the oracles."""

import copy
import gc
import pickle
import random
from pathlib import Path

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import address, comparable, is_in_store, run_python
from support.columns import ARROW, NOW, NUMPY, exactly

import tensorlib as tl

SLICES = st.builds(
    slice, *[st.none() | st.integers(-14, 14)] * 2, st.sampled_from([None, 2, -1, -3])
)


def plain(row):
    return row.tolist() if isinstance(row, np.ndarray) else row


def mapped(store):
    return sum(store.path in line for line in Path("/proc/self/maps").read_text().splitlines())


@pytest.mark.parametrize("kind", ARROW)
def test_every_arrow_type_comes_back_by_row_slice_and_list(store, kind):
    array = ARROW[kind]
    original = pa.chunked_array([array, array[:0], array[1:], array[2:4]])
    store.put("c", original)
    column, rows = store.get("c", kind=tl.Column), original.to_pylist()
    assert column.arrow().equals(original)
    column.arrow().validate(full=True)
    assert [plain(column[i]) for i in range(-len(rows), len(rows))] == rows * 2

    @settings(max_examples=25)
    @given(SLICES, SLICES, st.lists(st.integers(-len(rows), len(rows) - 1), max_size=6))
    def check(first, second, ids):
        part, expected = column[first][second], rows[first][second]
        assert part.tolist() == list(map(plain, part)) == expected
        assert store.attach(part.handle).tolist() == store.share(part).tolist() == expected
        assert part.arrow().type == array.type
        assert column[::-1].take(ids).tolist() == [rows[::-1][i] for i in ids]

    check()


def test_rows_are_views_of_the_store_and_hold_it_without_a_collection(store):
    arrays = [np.full((n, 2, 3), n, np.float16) for n in (2, 0, 5)]
    store.put("d", {"x": tl.column(arrays), "s": tl.column(["a", "b", "c"]), "y": np.arange(3)})
    gc.collect()
    gc.disable()
    try:
        before, data = mapped(store), store.get("d")
        row, text = data.rows[2]["x"], data["s"].arrow()
        assert is_in_store(address(row), store)
        assert is_in_store(text.chunk(0).buffers()[2].address, store)
        del data, text
        store.delete("d")
        assert comparable(row) == comparable(arrays[2])
        assert (mapped(store), row.flags.writeable) == (before + 1, False)
        del row
        assert mapped(store) == before
    finally:
        gc.enable()


@pytest.mark.parametrize("dtype", ["u1", ">i4", "f2", "?", "c8", ml_dtypes.bfloat16])
@pytest.mark.parametrize("trailing", [(), (2, 3)])
def test_ragged_arrays_keep_their_dtype_and_shape(store, dtype, trailing):
    rng = np.random.default_rng(0)
    rows = [rng.integers(0, 9, (n, *trailing)).astype(dtype) for n in (3, 0, 1, 8)]
    column = store.share(tl.column(iter([*rows, None])))
    assert column[4] is None
    for found, row in zip(column[:4], rows, strict=True):
        assert comparable(found) == comparable(row.astype(row.dtype.newbyteorder("=")))


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.text()
    | st.binary(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@given(st.lists(JSON, max_size=6), st.integers(1, 3))
def test_python_values_come_back_exactly_however_they_are_batched(rows, batch):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tensorlib._from_rows._BATCH", batch)
        column = pickle.loads(pickle.dumps(tl.column(iter(rows))))
    assert repr(column.tolist()) == repr(list(map(plain, column))) == repr(rows)


def test_lists_of_numbers_are_arrays_and_numpy_numbers_are_plain_in_records():
    assert comparable(tl.column([[], [1, 2], (3,)])[1]) == comparable(np.array([1, 2]))
    assert tl.column([[[0.5, 1.0]], []])[1].shape == (0, 2)
    assert (
        repr(tl.column([{"a": np.float32(0.5), "b": (np.int8(1),)}])[0]) == "{'a': 0.5, 'b': [1]}"
    )


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([np.zeros(2), np.zeros(2, "f4")], "row 1 is float32"),
        ([np.zeros((2, 2)), None, np.zeros((2, 3))], "row 2 .* first axis"),
        ([np.zeros(2), "text"], "row 1"),
        ([np.array(1)], "row 0 .* need a first axis"),
        ([{"a": {1, 2}}], "row 0: .* not a set"),
        ([1, {"a": NOW}], "row 1: .* not a datetime"),
        ([{"a": np.zeros(1)}], "row 0: .* column of their own"),
        ([2**64], "row 0"),
        (["ok", "\ud800"], "row 1"),
        ("text", "not from a str"),
        ({"a": [1]}, "not from a dict"),
    ],
)
def test_what_would_change_is_refused_with_its_row(rows, message):
    with pytest.raises((tl.InvalidInput, tl.UnsupportedType), match=message):
        tl.column(rows)


@pytest.mark.parametrize("kind", NUMPY)
def test_numpy_strings_times_and_records_come_back_shared(store, kind):
    array = np.asarray(NUMPY[kind])
    for column in (store.share(NUMPY[kind]), store.share({"a": array})["a"]):
        found, rows = column.numpy(copy=False), np.atleast_1d(array)
        assert (exactly(found), found.flags.fnc) == (exactly(array), array.flags.fnc)
        assert not found.flags.writeable
        assert is_in_store(address(found), store) or not array.nbytes
        assert exactly(store.share(column[::-1]).numpy().reshape(rows.shape)) == exactly(rows[::-1])
        assert list(map(str, column)) == list(map(str, rows)) or array.dtype.kind == "S"
        assert repr(column.tolist()) == repr(rows.tolist())
        private = copy.deepcopy(column).numpy()
        assert exactly(private) == exactly(array) and not is_in_store(address(private), store)


def test_text_is_a_column_on_its_own_and_a_list_stays_a_list_in_a_dict(store):
    for text in (["a", None], (b"a", b""), np.array([None, "b"], object)):
        assert store.share(text, kind=tl.Column) == list(text)
    assert store.share({"names": ["a", "b"]})["names"] == ["a", "b"]
    with pytest.raises(tl.InvalidInput, match=r"tl\.column"):
        store.put("ragged", [[1], [2, 3]])
    with pytest.raises(tl.LimitExceeded, match=r"tl\.column"):
        store.put("long", {"names": ["a"] * 1_000_001})


def test_numpy_of_a_column_rounds_nothing():
    assert tl.column(ARROW["int"]).numpy().tolist() == ARROW["int"].to_pylist()
    assert np.isnan(tl.column([0.5, None]).numpy()).tolist() == [False, True]
    with pytest.raises(tl.UnsupportedType, match="row by row"):
        tl.column(["a"]) == "a"  # noqa: B015
    with pytest.raises(tl.CopyRequired):
        tl.column(["a"]).numpy(copy=False)


def test_bad_indices_and_handles_are_refused(store):
    column = store.share(["a", "b"])
    for index in (2, -3, [0], 0.0, None):
        with pytest.raises(IndexError):
            column[index]
    for ids in ([2], [-3], [True], [0.0], [[0]], np.array([2**64 - 1], "u8")):
        with pytest.raises(IndexError):
            column.take(ids)
    fields = pickle.loads(pickle.dumps(column.handle)).__reduce__()[1][:5]
    for view in (((3,), (1,), 0), ((2,), (0,), 0), ((2,), (-1,), 0), ((1, 1), (1, 1), 0)):
        with pytest.raises(tl.InvalidInput, match="do not fit"):
            tl.attach(tl.Handle(*fields, (), None, view))


def test_a_column_pickles_as_its_handle_and_follows_its_name(store):
    store.put("d", {"in": {"c": tl.column(map(str, range(10_000)))}})
    whole = store.get("d")["in"]["c"]
    part = whole[9_000::500]
    packed = pickle.dumps(part)
    assert len(packed) < 600
    code = "import pickle; print(pickle.loads(bytes.fromhex(sys.argv[1])).tolist())"
    assert run_python(code, packed.hex()) == "['9000', '9500']"
    store.put("d", {"in": {"c": tl.column(f"n{i}" for i in range(10_000))}})
    assert (part.latest().tolist(), part[0]) == (["n9000", "n9500"], "9000")
    store.put("d", {"in": {"c": tl.column(["short"])}})
    assert whole.latest() == ["short"] == copy.deepcopy(whole.latest())
    with pytest.raises(tl.VersionConflict):
        part.latest()
    del whole, part
    store.stats()
    gone = pickle.loads(packed)
    assert len(gone[1:]) == 1
    with pytest.raises(tl.NotFound):
        gone[0]


def test_rows_of_a_table(store):
    images = np.arange(24).reshape(4, 2, 3)
    table = {"x": images, "y": np.arange(4), "more": {"s": tl.column(["a", "b", "c", "d"])}}
    rows = pickle.loads(pickle.dumps((bundle := store.share(table)).rows))
    assert comparable(rows[-1]) == comparable(
        {"x": images[3], "y": np.int64(3), "more": {"s": "d"}}
    )
    for part in (rows[3:0:-2], rows.take([3, 1]), store.share(rows[3:0:-2])):
        assert comparable(part["x"]) == comparable(images[[3, 1]])
        assert part["more"]["s"] == ["d", "b"]
    assert [row["y"] for row in rows] == [0, 1, 2, 3]
    assert comparable(bundle["x"].take([2, -3], -1)) == comparable(images.take([2, -3], -1))
    assert bundle.numpy()["more"]["s"].tolist() == bundle.arrow()["more"]["s"].to_pylist()
    with pytest.raises(IndexError, match="4 rows"):
        rows[4]
    with pytest.raises(tl.InvalidInput, match="'x' has 4 rows and 'z' has 1"):
        len(store.share(table | {"z": np.zeros(1)}).rows)
    with pytest.raises(tl.UnsupportedType, match="'step' has no rows"):
        store.share(table | {"step": 1}).rows[0]


def test_a_long_list_is_built_once_and_is_still_the_callers_own(store):
    names = [str(i) for i in range(2000)]
    bundle = store.share({"in": {"names": names, "nested": [names]}})
    assert bundle["in"]["names"][1999] is bundle["in"]["names"][1999]
    first, second = bundle["in"]["names"], bundle["in"]["names"]
    random.Random(0).shuffle(second)
    assert first == names != second
    del first, second
    bundle["in"]["nested"][0].clear()
    assert (bundle["in"]["names"], bundle["in"]["nested"]) == (names, [names])
    assert type(pickle.loads(pickle.dumps(bundle["in"]["names"]))) is list


def test_only_what_release_1_could_not_write_has_format_2(serve, tmp_path):
    service = serve("--capacity", "4MiB", "--spill-dir", tmp_path)
    store, long = service.connect(), ["x" * 1000] * 1500
    values = {"old": {"s": ["a"], "n": 1}, "small": ["a"], "large": long, "object": tl.pickled(1)}
    for name, value in values.items():
        store.put(name, value)
    store.put("filler", np.zeros(3 << 20, "u1"))
    assert store.info("large").spilled
    service.restart()
    formats = [Path(store.path, "names", name).read_bytes()[8] for name in values]
    assert formats == [1, 2, 2, 2]
    assert (store.get("large") == long, store.get("object").unpickle()) == (True, 1)
    info = store.info("large")
    assert (info.dtype, info.shape, info.members) == ("column<large_string>", (1500,), None)
