"""JSON: {"data": [...], "dtype": ...}, for small tensors and columns."""

import base64
import itertools
import json
import math
import os
import re
from collections.abc import Iterator
from typing import IO, Any

import msgspec
import numpy as np

from .._core import limits
from .._core.columns import ArrowData, ColumnData, NumpyData
from .._core.dtype import Array, DType, check_axes, import_pyarrow, native, resolve
from .._core.errors import InvalidInput, LimitExceeded, UnsupportedType
from .._core.index import Shape
from .._core.layout import Layout
from .._core.manifest import leaves
from .._core.text import format_size, quoted
from . import rendering
from .shards import is_index
from .structure import Encoded, Loaded, Metadata, ReadOptions, refuse_columns

# JSON has no literals for these, so they are written as strings. Python's bare words are read too.
_SPECIAL = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_USE_BINARY = "use .npy or safetensors for large tensors"
_USE_ARROW = "use Arrow or Parquet, or .npy for a NumPy array"
_TEXT = re.compile(
    r"column<((?:large_)?(?:string|binary)|(?:string|binary)_view|[<>]U\d{1,8}|\|S\d{1,8})>"
)

_encode = msgspec.json.Encoder().encode


def check_size(size: int) -> None:
    if size > limits.JSON_BYTES:
        raise LimitExceeded(f"JSON is limited to {format_size(limits.JSON_BYTES)}; {_USE_BINARY}")


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError(f"{text[:40]} does not fit float64")
    return number


def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object. Python's parser would keep the last of two values without a word."""
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError("a key is repeated")
    return found


def parse(text: bytes) -> Any:
    check_size(len(text))
    # Counted before parsing, since each costs an object many times its size.
    if max(text.count(b","), (text.count(b"[") + text.count(b"{")) // 2) > limits.JSON_VALUES + 128:
        raise LimitExceeded(f"JSON is limited to {limits.JSON_VALUES} values; {_USE_BINARY}")
    try:
        decoded = text.decode(json.detect_encoding(text), "surrogatepass")
        del text  # usually the last reference, and up to 32 MiB
        return json.loads(decoded, parse_float=_finite, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"the JSON is malformed or truncated: {quoted(str(error))}") from None


def parse_file(fd: int) -> Any:
    return parse(os.pread(fd, min(os.fstat(fd).st_size, limits.JSON_BYTES + 1), 0))


def read(file: IO[bytes], options: ReadOptions) -> Loaded:
    refuse_columns(options.columns)
    return decode(parse_file(file.fileno()), options.dtype, options.shape)


def is_column(document: Any) -> bool:
    """Whether `decode` would make a column of it, which may import pyarrow."""
    return isinstance(document, dict) and str(document.get("dtype")).startswith("column<")


def _text_column(dtype: str, values: list[Any], shape: Shape) -> ColumnData:
    kind = dtype.removeprefix("column<").removesuffix(">")
    is_numpy = not kind[0].isalpha()
    if is_numpy and len(values) * np.dtype(kind).itemsize > 8 * limits.JSON_BYTES:
        raise LimitExceeded(f"padded to {kind}, this text is too large for JSON; use .npy")
    try:
        if not set(map(type, values)) <= ({str} if is_numpy else {str, type(None)}):
            raise ValueError("one is not a string")
        if "binary" in kind or "S" in kind:
            values = [v if v is None else base64.b64decode(v, validate=True) for v in values]
        if is_numpy:
            array = np.array(values, kind)
            if array.tolist() != values:
                raise ValueError("one is too long, or ends in a zero")
            return NumpyData(array.reshape(shape))
        if len(shape) != 1:
            raise ValueError("they are not one flat list")
        pa = import_pyarrow()
        field = pa.field("", getattr(pa, kind)())
        return ArrowData.of(field, [pa.array(values, field.type)])
    except ValueError as error:
        raise InvalidInput(f"the rows do not fit {dtype}: {quoted(str(error))}") from None


def decode(document: Any, dtype: str | None = None, shape: Shape | None = None) -> Loaded:
    """The array and metadata of a parsed document. A bare list stands for its data."""
    if is_index(document):
        raise InvalidInput(
            "this is the index of sharded safetensors; send a zip of the index and its shards"
        )
    fields = document if isinstance(document, dict) else {"data": document}
    if "data" not in fields or fields.keys() - {"data", "dtype", "shape", "metadata"}:
        raise InvalidInput(
            'the JSON must have "data", and may have "dtype", "shape" and "metadata"; '
            f"it has {quoted(list(fields))}"
        )
    if is_column(fields) and not _TEXT.fullmatch(fields["dtype"]):
        raise UnsupportedType(
            f"the JSON of a {quoted(fields['dtype'])} is for display, and only that of text can be "
            f"loaded again; to save the column, {_USE_ARROW}"
        )
    found, values = _rows(fields["data"])
    name, metadata = fields.get("dtype") or dtype, fields.get("metadata") or {}
    if not isinstance(name, str | None) or not isinstance(metadata, dict):
        raise InvalidInput('"dtype" must be a name, and "metadata" an object')
    if is_column(fields):
        found = Layout(found).reshape(fields.get("shape", found)).shape
        return _text_column(fields["dtype"], values, found), metadata
    array = _convert(values, None if name is None else native(resolve(name)))
    for wanted in (fields.get("shape"), shape):
        if wanted is not None:
            nested, found = found, Layout(found).reshape(wanted).shape
            if len(nested) > 1 and array.size and nested != found:
                raise InvalidInput(
                    f"the data is nested as {nested}, and the shape says {found}; "
                    "make them agree, or give the data flat"
                )
    Layout(found).check(array.nbytes, array.itemsize)
    check_axes(len(found))
    return array.reshape(found), metadata


def _rows(data: Any) -> tuple[tuple[int, ...], list[Any]]:
    shape: list[int] = []
    level = [data]
    while any(type(item) is list for item in level):
        lengths = {len(item) if type(item) is list else None for item in level}
        if len(lengths) > 1:
            found = sorted("a number" if n is None else f"{n} items" for n in lengths)[:3]
            raise InvalidInput(
                f"the rows are ragged: at depth {len(shape)} there are {' and '.join(found)}; "
                "pad them to one length"
            )
        shape.append(len(level[0]))
        level = [item for row in level for item in row]
    return Layout(shape).shape, level


def _convert(values: list[Any], dtype: DType | None) -> Array:
    values = [_SPECIAL.get(value, value) if type(value) is str else value for value in values]
    kinds = set(map(type, values))
    if not kinds <= {bool, int, float}:
        bad = next(value for value in values if type(value) not in (bool, int, float))
        found = "null" if bad is None else quoted(bad, 40)
        raise InvalidInput(
            f'the data has {found}, which is not a number; write numbers without quotes, and "NaN" '
            "for a missing one"
        )
    inferred = dtype is None
    if dtype is None:
        unsigned = kinds == {int} and max(values) >= 1 << 63
        whole = "bool" if kinds == {bool} else "uint64" if unsigned else "int64"
        dtype = np.dtype("float64" if float in kinds or not kinds else whole)
    if dtype.kind in "biu":
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        for value in values:
            # Beyond 2**53 a float no longer tells which integer was written.
            if (
                not low <= value <= high
                or value % 1
                or (type(value) is float and abs(value) > 2**53)
            ):
                raise InvalidInput(f"{quoted(value, 40)} does not fit {dtype}; use another dtype")
        return np.array(list(map(int, values)), dtype)
    try:
        wide = np.array(values, np.float64)
    except OverflowError:
        raise InvalidInput(f"an integer in the data does not fit {dtype}") from None
    if inferred and any(type(value) is int and float(value) != value for value in values):
        raise InvalidInput('an integer in the data would be rounded; give the "dtype"')
    with np.errstate(all="ignore"):
        array = wide.astype(dtype)
        lost = (np.isfinite(wide) != np.isfinite(array)) | (np.isnan(wide) != np.isnan(array))
    if lost.any():
        raise InvalidInput(f"{wide[lost][0]} does not fit {dtype}; use a wider dtype")
    return array


def _text(node: Any) -> Iterator[bytes]:
    if isinstance(node, dict):
        return rendering.mapping((key, _text(item)) for key, item in node.items())
    if isinstance(node, list):
        return rendering.sequence(map(_text, node))
    if isinstance(node, np.ndarray):
        facts = {"dtype": node.dtype.name, "shape": node.shape}
    elif isinstance(node, ColumnData):
        shape = node.numpy(False).shape if isinstance(node, NumpyData) else (len(node),)
        facts = {"dtype": f"column<{node.type}>", "shape": shape}
    else:
        return rendering.text(node)
    return itertools.chain([_encode(facts)[:-1] + b',"data":'], rendering.rows(node), [b"}"])


def write(value: Any, metadata: Metadata, immutable: bool) -> Encoded:
    members = [leaf for _, leaf in leaves(value) if isinstance(leaf, np.ndarray | ColumnData)]
    if sum(map(rendering.count, members)) > limits.JSON_VALUES:
        has_column = any(isinstance(member, ColumnData) for member in members)
        raise LimitExceeded(
            f"JSON is limited to {limits.JSON_VALUES} values; take a slice, or "
            f"{_USE_ARROW if has_column else _USE_BINARY}"
        )
    for member in members:
        if isinstance(member, np.ndarray) and member.dtype.kind == "c":
            raise UnsupportedType(f"JSON cannot hold {member.dtype}; use .npy or raw")
    return Encoded(_text(value), None)
