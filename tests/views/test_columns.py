"""Columns, with pyarrow, NumPy and the rows that went in as the oracles."""

import copy
import enum
import gc
import heapq
import pickle
import random
import signal
import tracemalloc
import weakref
from pathlib import Path

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import MIB, address, comparable, is_in_store, need, run_python
from support.columns import ARROW, NOW, NUMPY, exactly

import tensorlib as tl

LOOP: list[object] = []
LOOP += [LOOP, LOOP]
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


KEYS = st.text() | st.integers(0, 2) | st.booleans() | st.none() | st.tuples(st.binary())
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.text()
    | st.binary(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@given(st.lists(JSON, max_size=6), st.integers(1, 3))
def test_python_values_come_back_exactly_however_they_are_batched(rows, batch):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tensorlib._from_rows._BATCH", batch)
        column = pickle.loads(pickle.dumps(tl.column(iter(rows))))
    assert repr(column.tolist()) == repr(list(map(plain, column))) == repr(rows)
    assert repr(tl.column(rows).tolist()) == repr(rows)


def test_equal_values_of_other_types_stay_apart():
    for rows in ([True, 1], [1, 1.0], [0.0, -0.0], [[1], [True]], [[1, 1.0]], ["a\0", b"a\0"]):
        assert repr(tl.column(rows).tolist()) == repr(rows)
    kind = enum.StrEnum("Kind", ["cat"])
    assert (tl.column([kind.cat]).type, tl.column([kind.cat])[0]) == ("large_string", "cat")
    for number in (1.5, np.float64(1.5)):  # the quick way, and value by value
        assert repr(tl.column([{kind.cat: (number, signal.SIGINT)}])[0]) == "{'cat': [1.5, 2]}"


def test_nan_in_a_series_stays_a_number():
    series = need("pandas").Series([0.5, np.nan])
    assert repr(tl.column(series).tolist()) == "[0.5, nan]"


@pytest.mark.parametrize("dtype", ["i4", "c8"])
def test_empty_lists_go_with_any_arrays(dtype):
    rows = [[], None] * 10 + [np.ones((1, 2), dtype), ()]
    for column in (tl.column(rows), tl.column(iter(rows))):
        assert (column[0].dtype, column[0].shape, column[-1].shape) == (dtype, (0, 2), (0, 2))
        assert column == [*rows[:-1], []] and [[1, 1]] in column and [[1, 2]] not in column


def test_an_iterator_of_large_rows_is_never_held_whole():
    tl.column([np.zeros(1)])  # its imports
    tracemalloc.start()
    try:
        column = tl.column(np.zeros(MIB, "u1") for _ in range(160))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert column.nbytes <= peak < 200 * MIB
    chunks = tl.column(map(str, range(140_000))).arrow().chunks
    assert list(map(len, chunks)) == [65_536, 65_536, 8_928]


@pytest.mark.parametrize("shape", [(6,), (3, 2), (1, 2, 3), (0,), (2, 0)])
def test_strings_of_any_width_keep_their_shape(store, shape):
    text = np.array(["a\0", None, "", "é", "b" * 40, "c"], object)[: np.prod(shape)].reshape(shape)
    arrays = [text] if text.size else []
    if strings := getattr(np.dtypes, "StringDType", None):
        arrays += [text.astype(strings(na_object=None)), text.astype(strings(na_object=None)).T]
    for array in arrays:
        column = store.share(array)
        assert column.tolist() == column.numpy().tolist() == array.tolist()
        assert column.numpy().shape == array.shape


def test_numpy_times_reach_arrow_with_their_values():
    for unit in ("M8[10s]", "M8[h]", "M8[M]", ">M8[2D]", "m8[W]", "m8[3ms]"):
        times = np.array([3, "NaT"], unit)
        found = tl.column(times).arrow().to_numpy()
        assert np.array_equal(found, times, equal_nan=True), unit
    for unit, number in (("m8[M]", 1), ("M8[ps]", 1), ("M8[D]", 2**40), ("M8[h]", 2**62)):
        with pytest.raises(tl.UnsupportedType, match="Arrow cannot hold"):
            tl.column(np.array([number], unit)).arrow()
    assert tl.column(NUMPY["no fields"]).arrow().to_pylist() == [{}] * 3
    rows = tl.column(NUMPY["records in two axes"]).arrow().to_pylist()
    assert [row["s"] for row in rows[1]] == ["b"] * 3


@pytest.mark.parametrize("is_nested", [False, True])
def test_some_rows_of_string_views_leave_the_others_behind(store, is_nested):
    array = pa.array([f"{i:100}" for i in range(5000)], pa.string_view())
    if is_nested:
        array = pa.StructArray.from_arrays([pa.ListArray.from_arrays(range(5001), array)], ["a"])
    column, rows = store.share(array), array.to_pylist()
    assert 500_000 < column.nbytes < 1_500_000
    for part, expected in ((column[7:27], rows[7:27]), (column[::250], rows[::250])):
        store.put("part", part)
        assert store.get("part") == expected and store.info("part").nbytes < 5000
        assert store.get("part").arrow().type == array.type


def test_rows_that_are_arrays_or_records_compare_as_a_whole():
    column = tl.column([[1], [1, 2], None, [1, 2]])
    assert (column.index([1, 2]), column.index(np.array([1, 2]), 2), column.count([1, 1])) == (
        1,
        3,
        0,
    )
    with pytest.raises(ValueError, match="not in"):
        column.index([1], 1)
    for array in (NUMPY["records"], NUMPY["records in two axes"]):
        assert tl.column(array) == array.tolist() != tl.column(array[::-1])


def test_a_private_copy_shares_nothing(store):
    column = store.share(tl.column([[1], [2, 3]]))
    assert is_in_store(address(column.numpy()[1]), store)
    for row in (column.numpy(copy=True)[1], column.take([1])[0], copy.deepcopy(column)[1]):
        assert row.tolist() == [2, 3] and not is_in_store(address(row), store)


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
        ([np.zeros(2), [1, 0.5]], "row 1: .* one type of number"),
        ([np.zeros(2, "u1"), b"ab"], "row 1: .* this bytes is not"),
        ([np.array(["a"])], "row 0: .*tolist"),
        (iter([[1]] * 16 + [np.zeros(1)]), "from 0 on are large_list<item: int64>, .* from 16 on"),
        ([{"a": NOW.astimezone()}], "row 0: .* not a datetime; .* pyarrow.array"),
        ([LOOP], "row 0 .* contains itself"),
        ([2**64], "row 0 .* 64 bits"),
        (["ok", "\ud800"], "row 1 .*os.fsencode"),
        (np.array(["ok", "\ud800"], object), "row 1 .*os.fsencode"),
        (np.array(1), "one value"),
        (pa.table({"a": [1]}), "a table, not a column"),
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
    for ids in ([2], [-3], [True], [0.0], [[0]], [0, [1]], np.array([2**64 - 1], "u8")):
        with pytest.raises(IndexError):
            column.take(ids)
    assert column[:: 10**30].take([0]) == ["a"]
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


def test_indexing_a_long_list_builds_it_no_more_than_twice(store):
    names = [f"name {i}" for i in range(1000)]
    bundle = store.share({"in": [{"names": names}], "square": [names[:40]] * 40})
    for get in (lambda: bundle["in"][0]["names"], lambda: bundle["square"]):
        seen = []
        for _ in range(6):
            held = get()  # while the last one is still held
            seen.append(weakref.ref(held))
        assert all(ref() for ref in seen) and len({id(ref()) for ref in seen}) == 2
    for change in (heapq.heappop, heapq.heapify, lambda heap: heapq.heapreplace(heap, "z")):
        change(bundle["in"][0]["names"])
        assert bundle["in"][0]["names"] == names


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


@pytest.mark.parametrize("lengths", [(3, 3, 3), (3, 3, 1), (3, 3, 4), (3, 2, 3), (1, 5)])
def test_each_row_is_found_in_chunks_of_even_and_uneven_lengths(store, lengths):
    words = [str(number) for number in range(sum(lengths))]
    column = store.share(pa.chunked_array(np.split(words, np.cumsum(lengths)[:-1])))
    for part in (slice(None), slice(4), slice(2, None), slice(0, None, 2)):
        found, count = column[part], len(words[part])
        assert [found[i] for i in range(-count, count)] == words[part] * 2
        with pytest.raises(IndexError, match=f"no row {count} "):
            found[count]


def test_lists_of_numbers_are_read_without_importing_pandas(store):
    dtypes = ["bool", "int8", "uint16", "int64", "uint64", "float16", "float32", "float64"]
    rows = {
        name: [(np.arange(n) % 3 - 1).astype(name) for n in (3, 0, 15, 9, 1)] for name in dtypes
    }
    store.put("d", {name: tl.column(arrays) for name, arrays in rows.items()})
    code = """
        data = tl.connect(sys.argv[1]).get("d")
        print([[(row.dtype.name, row.tolist()) for row in column] for column in data.values()])
        assert "pandas" not in sys.modules
    """
    expected = [[(name, row.tolist()) for row in arrays] for name, arrays in rows.items()]
    assert run_python(code, store.path) == str(expected)
