"""Tables of every kind of column, and checks that one is the same as another."""

import datetime
import decimal
from contextlib import contextmanager
from importlib.util import find_spec

import numpy as np
import pyarrow as pa

import tensorlib as tl
from support import address, need
from support.files import tensors

ROWS = 21


def others():
    """A column of each layout that the reader must step over."""
    numbers = pa.array([None, *range(1, ROWS)], pa.int32())
    texts = [None, *(f"longer than the twelve bytes that fit a view {i}" for i in range(1, ROWS))]
    lists = [None, *([i] * (i % 3) for i in range(1, ROWS))]
    codes = pa.array([i % 2 for i in range(ROWS)], pa.int8())
    views = pa.concat_arrays([pa.array([text], pa.string_view()) for text in texts])
    return [
        numbers,
        pa.nulls(ROWS),
        views,
        pa.StructArray.from_arrays([views, pa.nulls(ROWS), numbers], ["v", "n", "i"]),
        *(pa.array(texts, kind) for kind in (pa.string(), pa.large_binary(), pa.binary_view())),
        *(pa.array(lists, of(pa.int8())) for of in (pa.list_, pa.large_list, pa.list_view)),
        pa.array(lists, pa.large_list_view(pa.int8())),
        pa.array([[text] for text in texts], pa.list_(pa.string_view(), 1)),
        pa.array(texts).dictionary_encode(),
        pa.DictionaryArray.from_arrays(codes, views),
        pa.FixedSizeListArray.from_arrays(pa.array(texts).dictionary_encode(), 1),
        pa.StructArray.from_arrays([pa.array(texts).dictionary_encode(), numbers], ["d", "i"]),
        pa.array([[("k", 1)]] * ROWS, pa.map_(pa.string(), pa.int8())),
        pa.UnionArray.from_sparse(codes, [numbers, views]),
        pa.UnionArray.from_dense(codes, pa.array(range(ROWS), pa.int32()), [numbers, views]),
        pa.RunEndEncodedArray.from_arrays([5, ROWS], ["a", None]),
        pa.array([decimal.Decimal(1)] * ROWS),
        pa.array([b"x" * 16] * ROWS, pa.uuid()),
        pa.array([{}] * ROWS, pa.struct([])),
        numbers.cast(pa.date32()),
    ]


def every_type():
    """Those, and the types that share their layouts, with metadata on the schema and on fields."""
    numbers = pa.array([None, *range(1, ROWS)], pa.int64())
    grid = np.arange(ROWS * 24).reshape(ROWS, 2, 3, 4)
    unit = "ns" if find_spec("pandas") else "us"  # pyarrow needs pandas for a row of nanoseconds
    kinds = [pa.timestamp("s"), pa.timestamp(unit, "Europe/Paris"), pa.duration("ms")]
    columns = [
        *others(),
        *(numbers.cast(kind) for kind in (*kinds, pa.time64("us"), pa.float64(), pa.bool_())),
        pa.array([datetime.date(2020, 1, 1)] * ROWS, pa.date64()),
        pa.array([(1, 2, 3)] * ROWS, pa.month_day_nano_interval()),
        pa.array([decimal.Decimal("1.5")] * ROWS, pa.decimal256(50, 2)),
        pa.array([b"ab"] * ROWS, pa.binary(2)),
        pa.array([[[1.5], []], None, [None]] * 7),
        pa.array([["a"], ["b", None], None] * 7, pa.large_list(pa.string_view())),
        pa.DictionaryArray.from_arrays([2, 0, None] * 7, [30, 10, 20], ordered=True),
        *(pa.array(np.arange(ROWS).astype(dtype)) for dtype in ("?", "u8", "f2")),
        pa.array(grid.tolist()),
        pa.array([[True, False]] * ROWS, pa.large_list(pa.bool_())),
        tensors(grid),
        tensors(grid, [2, 0, 1]),
    ]
    fields = [pa.field(f"c{i}", c.type, metadata={"n": str(i)}) for i, c in enumerate(columns)]
    return pa.Table.from_arrays(columns, schema=pa.schema(fields, {"source": "here"}))


def frames():
    """pandas frames by what is hard about them."""
    pd = need("pandas")
    days, base = pd.date_range("2024", periods=3), {"x": [1.5, np.nan, 3], "t": ["a", None, "c"]}
    levels = pd.MultiIndex.from_arrays([[*"aab"], [5, 1, 5], days[[2, 0, 1]]], names=["k", None, 7])

    def objects(**columns):
        return pd.DataFrame({k: pd.Series(rows, dtype=object) for k, rows in columns.items()})

    noted = pd.DataFrame(base)
    noted.attrs = {"unit": "m"}
    typed = {
        dtype: pd.Series([1, None, 0], dtype=object).astype(dtype)
        for dtype in ("Int8", "UInt64", "Float32", "boolean", "string[python]", "int16[pyarrow]")
    }
    return {
        "ordinary": pd.DataFrame(base),
        "attributes": noted,
        "range": pd.DataFrame(base, pd.RangeIndex(10, 4, -2, name="n")),
        "named": pd.DataFrame(base, pd.Index([907, 13, 55], name="user")),
        "floats": pd.DataFrame(base, [0.5, np.nan, 2]),
        "text": pd.DataFrame(base, ["p", "q", "r"]),
        "like a column": pd.DataFrame(base, pd.Index([3, 2, 1], name="x")),
        "days": pd.DataFrame(base, days.tz_localize("Asia/Tokyo")),
        "frequency": pd.DataFrame({"x": [1, 2, 3]}, days),
        "periods": pd.DataFrame(base, days.to_period()),
        "categories": pd.DataFrame(base, pd.CategoricalIndex(["b", "a", "b"])),
        "levels": pd.DataFrame(base, levels),
        "numbered": pd.DataFrame(np.eye(3)),
        "mixed labels": pd.DataFrame(np.eye(3), columns=[7, "a", 1.5]),
        "day labels": pd.DataFrame(np.eye(3), columns=days),
        "level labels": pd.DataFrame(np.eye(3), columns=levels),
        "no rows": pd.DataFrame(base | {"o": [{}, {}, {}]})[:0],
        "dtypes": pd.DataFrame(
            typed
            | {
                "whole": pd.array([1, 2, 2**60 + 1], "Int64"),
                "half": np.array([1, np.nan, 2], "f2"),
                "flag": [True, False, True],
                "arrow text": pd.array(["a", None, ""], pd.ArrowDtype(pa.string())),
                "arrow lists": pd.array([[1], [2], [3]], pd.ArrowDtype(pa.list_(pa.int8()))),
                "seconds": days.as_unit("s").insert(0, pd.NaT)[:3],
                "spans": days - days[0],
                "periods": days.to_period("M"),
                "intervals": pd.interval_range(0, 3),
                "sparse": pd.arrays.SparseArray([0, 0, 4]),
                "words": pd.Categorical(["b", None, "a"], ["z", "b", "a"], ordered=True),
                "codes": pd.Categorical([20, 10, 20], [30, 20, 10], ordered=True),
                "bins": pd.cut([1, 5, 9], 2),
                "gaps": pd.Categorical([2**60 + 1, None, 1]),
            }
        ),
        "objects": objects(
            text=["a", None, np.nan],
            data=[b"\xff", pd.NA, b""],
            numbers=[1, 2, 3],
            large=[2**60 + 1, None, 3],
            flags=[True, None, False],
            nothing=[None] * 3,
            mixed=[1, "a", 2.5],
            dicts=[{"a": 1}, {"b": [1.5, 2]}, None],
            alike=[{"a": 1, "b": ["x"]}, {"a": 2, "b": []}, None],
            lists=[[1, 2], [], [3]],
            square=[[1, 2], [3, 4], [5, 6]],
            pairs=[("a", 1), ("b", 2), ("c", 3)],
            dates=[datetime.date(2020, 1, 1), None, datetime.date(1, 1, 1)],
            money=[decimal.Decimal("1.50"), None, decimal.Decimal("2.25")],
            ragged=[np.array([1, np.nan], "f4"), None, np.ones(0, "f4")],
            words=[np.array(["a"], object), np.array(["b", "c"], object), None],
            vectors=list(np.array([[1, np.nan]] * 3, "f4")),
            images=list(np.ones((3, 2, 2), "u1")),
            boxes=[np.ones((n, 4)) for n in range(3)],
        ),
    }


def same_table(ours, theirs):
    ours.validate()
    assert ours.schema.equals(theirs.schema, check_metadata=True), (ours.schema, theirs.schema)
    for name, a, b in zip(ours.column_names, ours.columns, theirs.columns, strict=True):
        assert a.equals(b) or ("nan" in str(b) and repr(a.to_pylist()) == repr(b.to_pylist())), name
    assert len(ours) == len(theirs)


def same_frame(ours, theirs):
    options = {"check_index_type": True, "check_column_type": True, "check_exact": True}
    need("pandas").testing.assert_frame_equal(ours, theirs, **options)
    assert ours.attrs == theirs.attrs
    for label in theirs.columns[theirs.dtypes == np.dtype(object)]:  # pandas takes 1 for 1.0
        assert list(map(repr, ours[label])) == list(map(repr, theirs[label])), label


def kinds(bundle):
    return [(key, type(member)) for key, member in bundle.items()]


def is_shared(bundle, buffer):
    """Whether a buffer lies in the mapping of the store's file that a bundle has."""
    inside = address(next(m for m in bundle.values() if isinstance(m, tl.Tensor)).numpy())
    with open("/proc/self/maps") as maps:
        spans = (range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in maps)
        return buffer.address in next(span for span in spans if inside in span)


@contextmanager
def subtest(name):
    """Names the case in a failure, where cases share one test to spare its setting up."""
    try:
        yield
    except Exception as error:
        error.add_note(f"in the case {name!r}")
        raise
