"""Tensors as Arrow arrays, and back."""

import re
from typing import Any

import numpy as np

from .._core.dtype import Array, DType, kind_of
from .._core.dtype import import_pyarrow as import_pyarrow
from .._core.errors import CopyRequired, InvalidInput, UnsupportedType
from .._core.index import Shape
from . import dlpack
from .dense import Dense


def column_type(dtype: DType, shape: Shape) -> Any:
    """The Arrow type of a column with one row for each index of the first axis."""
    pa = import_pyarrow()
    if kind_of(dtype).extended or dtype.kind == "c":
        raise UnsupportedType(f"Arrow has no {dtype}; convert it, or use safetensors")
    if not shape:
        raise UnsupportedType("an Arrow array has rows, and a 0-d tensor has none; add an axis")
    element = pa.from_numpy_dtype(dtype)
    if len(shape) == 1:
        return element
    if not 0 < np.prod(shape[1:], dtype=object) < 2**31:
        raise UnsupportedType(
            f"an Arrow row holds 1 to 2**31 - 1 elements, not the shape {shape[1:]}; reshape it"
        )
    return pa.fixed_shape_tensor(element, shape[1:])


def export(array: Array, copy: bool | None) -> Any:
    pa = import_pyarrow()
    kind = column_type(array.dtype, array.shape)
    obstacle = None
    if array.dtype == np.bool_:
        obstacle = "Arrow packs booleans into bits"
    elif not array.flags.c_contiguous:
        obstacle = "Arrow shares only compact row-major views"
    flat = dlpack.shared_or_copied(array, copy, obstacle).reshape(-1)
    data = np.packbits(flat, bitorder="little") if array.dtype == np.bool_ else flat
    element = pa.from_numpy_dtype(array.dtype)
    values = pa.Array.from_buffers(element, flat.size, [None, pa.py_buffer(data)])
    if array.ndim == 1:
        return values
    rows = pa.Array.from_buffers(kind.storage_type, len(array), [None], children=[values])
    return pa.ExtensionArray.from_storage(kind, rows)


def to_array(value: Any, may_copy: bool) -> Array:
    import pyarrow as pa

    if isinstance(value, pa.Tensor):
        return np.asarray(value.to_numpy())
    if isinstance(value, pa.Buffer):
        return np.frombuffer(value, np.uint8)
    if isinstance(value, (pa.Table, pa.RecordBatch)):
        raise UnsupportedType("a table is not one array; put it on its own, or in a dict")
    if not isinstance(value, (pa.Array, pa.ChunkedArray)):
        raise UnsupportedType(f"pyarrow's {type(value).__name__} is not an array")
    dense, chunks = Dense.of(value.type), getattr(value, "chunks", [value])
    if dense is None:
        raise UnsupportedType(
            f"the Arrow type {str(value.type)[:200]!r} is not a tensor: only numbers, booleans, "
            "lists of them of one length, and fixed-shape tensors are; use Store.put"
        )
    if not all(map(dense.accepts, chunks)):
        raise InvalidInput("the column has nulls, or lists that differ in length; use Store.put")
    if not may_copy and (len(chunks) > 1 or dense.dtype == np.bool_):
        raise CopyRequired("Arrow booleans and chunked arrays cannot be viewed; use Store.put")
    return dense.array(chunks)


def from_stream(value: Any) -> Any:
    """The table or column of a library that exports Arrow streams, such as Polars."""
    pa = import_pyarrow()
    try:
        try:
            return pa.RecordBatchReader.from_stream(value).read_all()
        except pa.ArrowInvalid as error:  # only a table's own reader keeps its metadata
            if not re.search("non-struct|as RecordBatch", str(error)):
                raise
        column = pa.chunked_array(value)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise UnsupportedType(f"{type(value).__name__} cannot export its values: {error}") from None
    if pa.types.is_struct(column.type) and not column.null_count:
        return pa.Table.from_arrays(column.flatten(), schema=pa.schema(list(column.type)))
    return column
