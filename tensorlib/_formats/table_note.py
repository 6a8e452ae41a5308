"""What a table's file says only to us, so that loading it gives what was saved.

It is written only where the table itself would load as something else. Other programs keep a
file's metadata when they change its columns, so a note counts only for the fields that it lists.
"""

from __future__ import annotations

import ast
import base64
import math
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from .._core.chunks import Checker
from .._core.columns import is_column_dtype, numpy_to_arrow
from .._core.descr import dtype_of
from .._core.dtype import Array, DType, import_pyarrow
from .._core.index import Shape
from .._core.manifest import is_key
from .._core.specs import Length
from .._core.tables import Field, Frame, decode_schema, encode_schema
from .structure import CHUNK

pa = import_pyarrow()

KEY = b"tensorlib.table"
_ERRORS = (pa.ArrowException, OSError, ValueError, TypeError, LookupError, RecursionError)


class NumpyColumn(msgspec.Struct, array_like=True):
    descr: str
    row_shape: tuple[Length, ...] | None  # None for an array of no axes


class Note(msgspec.Struct):
    """Its dicts go by the position of a field."""

    written: bytes = b""  # the fields, as the file gives them
    original: bytes = b""  # and as they were, if Parquet changed any
    dictionaries: dict[int, bytes] = {}  # those that Parquet decodes, from `write_array`
    columns: dict[int, NumpyColumn | None] = {}  # those that were not tensors, or not Arrow's
    is_dict: bool = False  # which had no schema of its own
    fields: list[Field] | None = None
    frame: Frame | None = None

    def encode(self) -> bytes:
        return base64.b64encode(msgspec.msgpack.encode(self))


def serialized(fields: list[Any]) -> bytes:
    return encode_schema(pa.schema(fields))


def read_note(schema: Any) -> tuple[Note, list[Any], dict[int, Any]]:
    """The note, the original fields and the dictionaries. One that does not fit is ignored."""
    try:
        note = msgspec.msgpack.decode(base64.b64decode((schema.metadata or {})[KEY]), type=Note)
        written, original = map(decode_schema, (note.written, note.original or note.written))
        keys = [field.key for field in note.fields or () if field.key is not None]
        is_sound = note.fields is None or (
            len(note.fields) == len(schema)
            and len(set(filter(is_key, keys))) == len(keys)
            and all(field.hidden or field.key is not None for field in note.fields)
        )
        if is_sound and written.equals(schema) and original.names == schema.names:
            dictionaries = {i: read_array(each) for i, each in note.dictionaries.items()}
            return note, list(original if note.original else schema), dictionaries
    except (*_ERRORS, msgspec.DecodeError, StopIteration):
        pass
    return Note(), list(schema), {}


def write_array(array: Any) -> bytes:
    batch = pa.record_batch([array], [""])
    return msgspec.msgpack.encode([bytes(batch.schema.serialize()), bytes(batch.serialize())])


def read_array(data: bytes) -> Any:
    schema, batch = map(pa.py_buffer, msgspec.msgpack.decode(data, type=tuple[bytes, bytes]))
    array = pa.ipc.read_record_batch(batch, pa.ipc.read_schema(schema)).column(0)
    Checker().check(array)
    return array


def converted(chunk: Any, kind: Any, dictionary: Any = None) -> Any:
    """A chunk as another type that holds the same values."""
    if chunk.type == kind:
        return chunk
    Checker().check(chunk)
    if dictionary is None:
        return pa.nulls(len(chunk), kind) if chunk.type == pa.null() else chunk.cast(kind)
    import pyarrow.compute as pc

    indices = pc.index_in(chunk.cast(dictionary.type), dictionary).cast(kind.index_type)
    if indices.null_count > chunk.null_count:
        raise ValueError("a value is not among its categories")
    return pa.DictionaryArray.from_arrays(indices, dictionary, ordered=kind.ordered)


class AsNumpy:
    """As `Dense`, for a column that was saved from NumPy's strings, times or records."""

    has_nulls = False

    def __init__(self, dtype: DType, row_shape: Shape | None) -> None:
        self.dtype, self._row_shape = dtype, row_shape
        self._step = max(1, CHUNK // max(1, dtype.itemsize * math.prod(row_shape or ())))

    @classmethod
    def of(cls, column: NumpyColumn, rows: int) -> AsNumpy | None:
        try:
            dtype = dtype_of(ast.literal_eval(column.descr))
        except (*_ERRORS, SyntaxError, MemoryError):
            return None
        is_column = not dtype.hasobject and is_column_dtype(dtype)
        has_its_rows = column.row_shape is not None or rows == 1
        return cls(dtype, column.row_shape) if is_column and has_its_rows else None

    def shape(self, rows: int) -> Shape:
        return () if self._row_shape is None else (rows, *self._row_shape)

    def _arrays(self, chunk: Any) -> Iterator[tuple[Any, Array]]:
        for first in range(0, len(chunk), self._step):
            rows = chunk.slice(first, self._step)
            yield rows, _to_numpy(rows, self.dtype, self._row_shape or ())

    def accepts(self, chunk: Any) -> bool:
        """Whether the dtype still holds the values, which another program may have changed."""
        Checker().check(chunk)
        try:
            return all(_is_kept(rows, numpy_to_arrow(array)) for rows, array in self._arrays(chunk))
        except (*_ERRORS, AttributeError):
            return False

    def pieces(self, chunk: Any) -> Iterator[Array]:
        return (np.frombuffer(array.tobytes(), np.uint8) for _, array in self._arrays(chunk))


def _is_kept(rows: Any, again: Any) -> bool:
    """By their text if need be, as NaN is not equal to itself."""
    return bool(rows.equals(again) or repr(rows.to_pylist()) == repr(again.to_pylist()))


def _to_numpy(chunk: Any, dtype: DType, shape: Shape) -> Array:
    if shape:
        return _to_numpy(chunk.flatten(), dtype, shape[1:]).reshape(len(chunk), *shape)
    array = np.zeros(len(chunk), dtype)
    for name in dtype.names or ():
        array[name] = _to_numpy(chunk.field(name), dtype[name].base, dtype[name].shape)
    if not dtype.names:
        array[:] = chunk.to_numpy(zero_copy_only=False).astype(dtype)
    return array
