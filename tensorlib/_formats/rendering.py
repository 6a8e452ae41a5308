"""Tensors and the rows of columns as strict JSON, a small piece at a time.

Arrow values are walked as scalars, which copy nothing. Converting a batch of them could take any
amount of memory, since dictionaries, views and runs repeat their values.
"""

import base64
import codecs
import itertools
import json
import math
import operator
import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import numpy as np

from .._core.columns import ArrowData, ColumnData, NumpyData
from .._core.dtype import KINDS, Array, DType
from .._core.errors import Damaged
from .._core.index import Shape
from .._core.limits import KIB
from .._core.rowreaders import encoding_of

_BATCH = 1 << 14  # numbers and lists that exist as objects at one time
_PIECE = 48 * KIB  # a multiple of 3, so that pieces of base64 can be joined
_TEXT_ROWS = 256
_STRING_OR_FLOAT = re.compile(r'"(?:[^"\\]|\\.)*"?|(-?\d+\.\d+(?:e[-+]?\d+)?)')

_encode = msgspec.json.Encoder().encode
_quote = json.JSONEncoder(ensure_ascii=False).encode


def _number(value: float) -> float | str:
    return value if math.isfinite(value) else "NaN" if math.isnan(value) else json.dumps(value)


def plain(node: Any) -> Any:
    """A plain value, or nested lists of them, in terms that strict JSON has."""
    if isinstance(node, list):
        return [plain(item) for item in node]
    return _number(node) if isinstance(node, float) else node


def node_count(shape: Shape) -> int:
    """How many lists and numbers a tensor is as JSON. Axes of length 1 add lists alone."""
    return sum(itertools.accumulate(shape, operator.mul, initial=1))


def _lists(array: Array) -> bytes:
    if array.size and node_count(array.shape) > 3 * array.size > 3:
        # Mostly brackets, which are far cheaper as text than as lists.
        template = b"%b"
        for length in reversed(array.shape):
            template = b"[%b]" % b",".join([template] * length)
        return template % tuple(_lists(array.reshape(-1))[1:-1].split(b","))
    wide = array if array.dtype.kind in "biu" else array.astype(np.float64)
    return _encode(wide.tolist() if np.isfinite(wide).all() else plain(wide.tolist()))


def _numbers(array: Array) -> Iterator[bytes]:
    if node_count(array.shape) <= _BATCH:
        yield _lists(array)
        return
    count = _BATCH // node_count(array.shape[1:])
    for first in range(0, len(array), count or 1):
        yield b"," if first else b"["
        yield from [_lists(array[first : first + count])[1:-1]] if count else _numbers(array[first])
    yield b"]"


def sequence(items: Iterable[Iterable[bytes]], brackets: bytes = b"[]") -> Iterator[bytes]:
    yield brackets[:1]
    for i, item in enumerate(items):
        if i:
            yield b","
        yield from item
    yield brackets[1:]


def mapping(items: Iterable[tuple[Any, Iterable[bytes]]]) -> Iterator[bytes]:
    def key_of(key: Any) -> Iterator[bytes]:
        return text(key if isinstance(key, (str, bytes)) else b"".join(text(key)).decode())

    return sequence((itertools.chain(key_of(key), [b":"], item) for key, item in items), b"{}")


def _cut(value: Any) -> Iterator[Any]:
    return (value[first : first + _PIECE] for first in range(0, len(value), _PIECE))


def _string(value: str | memoryview) -> Iterator[bytes]:
    yield b'"'
    for piece in _cut(value) if isinstance(value, str) else codecs.iterdecode(_cut(value), "utf-8"):
        # NumPy's strings may hold surrogates, which JSON can escape and UTF-8 cannot encode.
        yield _quote(piece)[1:-1].encode(errors="backslashreplace")
    yield b'"'


def _binary(value: bytes | memoryview) -> Iterator[bytes]:
    return itertools.chain([b'"'], map(base64.b64encode, _cut(value)), [b'"'])


def text(value: Any) -> Iterator[bytes]:
    """A value of Python or NumPy, or a column."""
    if value is None or type(value) in (bool, int, float):
        return iter([_encode(plain(value))])
    if isinstance(value, str):
        return _string(value)
    if isinstance(value, bytes):
        return _binary(value)
    if isinstance(value, dict):
        return mapping((key, text(item)) for key, item in value.items())
    if isinstance(value, (list, tuple)):
        return sequence(map(text, value))
    if isinstance(value, (np.ndarray, np.generic)):
        return _from_numpy(value)
    if isinstance(value, ColumnData):
        return sequence(_items(value))
    return _string(str(value))


def _from_numpy(value: Any) -> Iterator[bytes]:
    dtype = value.dtype
    if dtype.name in KINDS and dtype.kind != "c":
        return _numbers(np.asarray(value))
    if isinstance(value, np.ndarray):
        return text(value[()]) if not value.ndim else sequence(map(text, value))
    if dtype.names is not None:
        return mapping((name, text(value[name])) for name in dtype.names)
    if dtype.kind == "c":
        return text([value.real, value.imag])
    if dtype.kind == "V":
        return _binary(value.tobytes())
    return text(None if dtype.kind in "Mm" and np.isnat(value) else str(value))


def _time(scalar: Any) -> str:
    """By way of NumPy, as Python's times have no nanoseconds and end with the year 9999."""
    import pyarrow as pa

    kind, number = scalar.type, scalar.value
    if pa.types.is_duration(kind):
        return str(np.timedelta64(number, kind.unit))
    if pa.types.is_date(kind):
        return str(np.datetime64(number // (86_400_000 if kind.bit_width == 64 else 1), "D"))
    moment = str(np.datetime64(number, kind.unit))
    return moment.partition("T")[2] if pa.types.is_time(kind) else moment + "Z" * bool(kind.tz)


def _from_scalar(scalar: Any) -> Iterator[bytes]:
    import pyarrow as pa

    if scalar is None or not scalar.is_valid:
        return text(None)
    if isinstance(scalar, pa.BinaryScalar):
        render = _string if isinstance(scalar, pa.StringScalar) else _binary
        return render(memoryview(scalar.as_buffer()))
    if isinstance(scalar, pa.MapScalar):
        pairs = zip(scalar.values.field(0), scalar.values.field(1), strict=True)
        return sequence(sequence(map(_from_scalar, pair)) for pair in pairs)
    if isinstance(scalar, pa.ListScalar):
        return sequence(_from_array(scalar.values))
    if isinstance(scalar, pa.StructScalar):
        return mapping((field.name, _from_scalar(scalar[i])) for i, field in enumerate(scalar.type))
    if getattr(scalar.type, "extension_name", "") in ("arrow.uuid", "arrow.bool8"):
        return text(scalar.as_py())
    wrappers = pa.DictionaryScalar, pa.RunEndEncodedScalar, pa.UnionScalar, pa.ExtensionScalar
    if isinstance(scalar, wrappers):
        return _from_scalar(scalar.value)
    if pa.types.is_temporal(scalar.type) and not pa.types.is_interval(scalar.type):
        return _string(_time(scalar))
    return text(scalar.as_py())


def _from_array(array: Any) -> Iterator[Iterable[bytes]]:
    """The items of a sequence. Numbers and short text go many to an item, for speed."""
    import pyarrow as pa

    kind = array.type
    is_text = kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
    is_number = pa.types.is_integer(kind) or kind in (pa.float32(), pa.float64(), pa.bool_())
    for first in range(0, len(array), _TEXT_ROWS):
        batch = array.slice(first, _TEXT_ROWS)
        if is_number or (is_text and batch.nbytes <= _PIECE):
            yield [_encode(plain(batch.to_pylist()))[1:-1]]
        else:
            yield from map(_from_scalar, batch)


def _from_record(record: Any) -> Iterable[bytes]:
    """The encoder is many times quicker, but it lacks some keys, and writes NaN as null."""
    try:
        encoded = _encode(record)
    except TypeError:
        return text(record)
    return text(record) if b"null" in encoded else [encoded]


def _items(data: ColumnData) -> Iterator[Iterable[bytes]]:
    if isinstance(data, NumpyData) or encoding_of(data.field):
        render = _from_record if data.type == "records" else text
        return map(render, map(data.read, range(len(data))))
    return itertools.chain.from_iterable(map(_from_array, data.arrow().chunks))


def _checked(pieces: Iterable[bytes]) -> Iterator[bytes]:
    try:
        yield from pieces
    except (ValueError, SystemError, RecursionError) as error:  # as for a code point past Unicode
        raise Damaged(f"a row of the column is not a value of its type: {error}") from None


def joined(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """The same bytes, in pieces that are worth a system call."""
    gathered = bytearray()
    for piece in pieces:
        gathered += piece
        if len(gathered) >= _PIECE:
            yield bytes(gathered)
            gathered.clear()
    yield bytes(gathered)


def rows(data: Array | ColumnData) -> Iterator[bytes]:
    """The JSON array of a column's rows, or of a tensor's numbers."""
    return text(data) if isinstance(data, np.ndarray) else joined(_checked(sequence(_items(data))))


def cell(data: Array | ColumnData | list[Any], row: int, most: int = 80) -> str:
    """One row as JSON for people to read, cut to ``most`` characters. The rest is not rendered."""
    if isinstance(data, ColumnData):
        one = _items(data.slice(range(row, row + 1)))
    else:
        one = iter([text(data[row])])
    found, enough = "", 8 * most  # as its numbers get shorter
    for piece in _checked(itertools.chain.from_iterable(one)):
        if len(found := found + piece.decode()) > enough:
            break
    found = _STRING_OR_FLOAT.sub(_shortest, found[:enough])
    return found if len(found) <= most else found[: most - 3] + "..."


def _shortest(found: re.Match[str]) -> str:
    """A float32 by its own digits: 0.1, not 0.10000000149011612."""
    if len(found[1] or "") > 12 and abs(number := float(found[1])) < 1e38:
        return str(narrow) if float(narrow := np.float32(number)) == number else found[0]
    return found[0]


def count(data: Array | ColumnData) -> int:
    """How many values it has, from its sizes. A record of `tensorlib.column` counts as one."""
    if isinstance(data, ArrowData):
        return sum(map(_arrow_count, data.arrow().chunks))
    array = data.numpy(False) if isinstance(data, NumpyData) else data
    return math.prod(filter(None, array.shape)) * _dtype_count(array.dtype)


def _dtype_count(dtype: DType) -> int:
    fields = (_dtype_count(dtype.base[name]) for name in dtype.base.names or ())
    return math.prod(filter(None, dtype.shape)) * (sum(fields) or 1)


def _arrow_count(array: Any) -> int:
    """Rows that share their values are taken to have an average share."""
    import pyarrow as pa

    def share(values: Any, uses: int) -> int:
        return max(len(array), uses * _arrow_count(values) // max(len(values), 1))

    if not len(array):
        return 0
    if isinstance(array, pa.ExtensionArray):
        return _arrow_count(array.storage)
    if isinstance(array, (pa.StructArray, pa.UnionArray)):
        fields = (array.field(i) for i in range(array.type.num_fields))
        return max(len(array), sum(share(field, len(array)) for field in fields))
    if isinstance(array, (pa.ListArray, pa.LargeListArray)):
        return share(array.values, array.offsets[-1].as_py() - array.offsets[0].as_py())
    if isinstance(array, (pa.ListViewArray, pa.LargeListViewArray)):
        return share(array.values, int(np.nansum(array.sizes.to_numpy(False), dtype=float)))
    if isinstance(array, pa.FixedSizeListArray):
        return share(array.values, len(array) * array.type.list_size)
    if isinstance(array, pa.DictionaryArray):
        return share(array.dictionary, len(array))
    return share(array.values, len(array)) if hasattr(array, "run_ends") else len(array)
