"""An array of each kind that becomes a column."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pyarrow as pa

NOW = dt.datetime(2024, 2, 29, 1, 2, 3)
ARROW = {
    "string": pa.array(["a", None, "", "héllo\0", "z"]),
    "large_string": pa.array(["a", "b", "", "c", "d"], pa.large_string()),
    "string_view": pa.array(["a" * 20, None, "", "b", "c" * 13], pa.string_view()),
    "binary": pa.array([b"\0\xff", None, b"", b"a", b"b"]),
    "fixed_binary": pa.array([b"ab", None, b"cd", b"ef", b"gh"], pa.binary(2)),
    "null": pa.nulls(5),
    "bool": pa.array([True, None, False, True, True]),
    "int": pa.array([2**63 - 1, None, 3, 4, 5]),
    "decimal": pa.array([Decimal("1.25"), None, 3, 4, 5], pa.decimal128(9, 2)),
    "timestamp": pa.array([NOW, None, NOW, NOW, NOW], pa.timestamp("us", "Europe/Paris")),
    "date": pa.array([NOW.date(), None, NOW.date(), None, None]),
    "list": pa.array([[1, 2], None, [], [3], [4, 5, 6]]),
    "list_with_nulls": pa.array([[1, None], None, [], [3], [4]]),
    "list_of_bools": pa.array([[True], None, [], [False, True], [True]]),
    "list_of_lists": pa.array([[[1], []], None, [], [[2, 3]], [None]]),
    "list_of_pairs": pa.array(
        [[[1, 2]], [], None, [[3, 4], [5, 6]], []], pa.list_(pa.list_(pa.int8(), 2))
    ),
    "fixed_list": pa.array([[1, 2], None, [3, 4], [5, 6], [7, 8]], pa.list_(pa.int8(), 2)),
    "list_view": pa.array([[1, 2], None, [], [3], [4]], pa.list_view(pa.int8())),
    "struct": pa.array([{"a": 1, "b": "x"}, None, {"a": 2}, {"b": "y"}, {}]),
    "map": pa.array([[("k", 1)], None, [], [("a", 2)], []], pa.map_(pa.string(), pa.int8())),
    "dictionary": pa.array(["x", None, "y", "x", "z"]).dictionary_encode(),
    "union": pa.UnionArray.from_sparse(
        pa.array([0, 1, 0, 1, 1], pa.int8()), [pa.array(range(5)), pa.array(list("abcde"))]
    ),
    "run_ends": pa.RunEndEncodedArray.from_arrays([2, 5], ["a", "b"]),
    "extension": pa.array([b"0123456789abcdef", None] * 2 + [None], pa.uuid()),
}
_FIELDS = [("i", ">i2"), ("s", "U2"), ("v", "f4", 2), ("in", [("t", "M8[s]")])]
_RECORDS = np.array([(1, "a", [2, 3], (7,)), (4, "b", [5, 6], (8,))], _FIELDS)
_NAMES = ["a1L", "back\\slash\n", "it's", "é", "名", "'descr': '|V2'"]
NUMPY = {
    "text": np.array(["a", "", "héllo", "a\0b"]),
    "fortran": np.array([[b"a", b"bc", b"e"], [b"", b"d", b"\xff"]]).T,
    "alone": np.array("alone"),
    "empty": np.zeros((0, 2), "U3"),
    "big-endian text": np.array(["a", "\ud800"], ">U2"),
    "times": np.array(["2024-01-01T00:00:00.000000001", "NaT"], "M8[ns]"),
    "strided": np.arange(6).astype(">m8[D]")[::2],
    "records": _RECORDS,
    "records in two axes": np.stack([_RECORDS] * 3).T,
    "gaps": np.ones(3, np.dtype("u1,f8", align=True)),
    "odd names": np.ones(2, [(name, "u1") for name in _NAMES]),
    "titles": np.ones(2, [(("Title", "mask"), "u1")]).view(np.recarray),
    "no fields": np.zeros(3, []),
    "no width": np.ndarray(3, "S0"),
}


def exactly(array):
    """Equal only if the dtype, with its byte order and fields, the shape and the values are."""
    fields = [exactly(array[name]) for name in array.dtype.names or ()]
    return array.dtype, array.shape, fields or array.tobytes()
