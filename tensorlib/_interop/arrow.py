"""Arrow arrays and tables.

Values are read straight from the buffers: pyarrow's own tensor conversions give wrong values for
permuted, sliced and null-holding columns.
"""

from typing import Any

import numpy as np

from .._core.dtype import Array, DType, check_axes, kind_of
from .._core.dtype import import_pyarrow as import_pyarrow
from .._core.errors import CopyRequired, InvalidInput, UnsupportedType
from .._core.index import Shape
from . import dlpack

NULLS = (
    "the column has nulls, which a tensor cannot hold (pandas writes NaN as null too); "
    "fill or drop them first"
)
RAGGED = "the column's lists differ in length; pad them, or leave the column out"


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


def is_plain_list(kind: Any) -> bool:
    """Whether it is a list of numbers whose length the type does not tell, as pandas writes."""
    import pyarrow as pa

    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind)
    return bool(is_list and not kind.value_type.num_fields)


def row_format(kind: Any, width: int = 0) -> tuple[DType, Shape, Shape]:
    """A column's dtype, the physical shape of a row, and the axes that make it the logical one.

    `width` is the length of each row of a plain list.
    """
    import pyarrow as pa

    shape: list[int] = []
    axes: list[int] = []
    element = kind
    if isinstance(kind, pa.FixedShapeTensorType):
        shape, axes, element = kind.shape, kind.permutation or [], kind.value_type
    elif is_plain_list(kind):
        shape, element = [width], kind.value_type
    while pa.types.is_fixed_size_list(element):
        shape, element = [*shape, element.list_size], element.value_type
    if pa.types.is_boolean(element):
        dtype = np.dtype(np.bool_)
    elif pa.types.is_integer(element):
        sign = "i" if pa.types.is_signed_integer(element) else "u"
        dtype = np.dtype(f"{sign}{element.byte_width}")
    elif pa.types.is_floating(element):
        dtype = np.dtype(f"f{element.byte_width}")
    else:
        raise UnsupportedType(
            f"the Arrow type {str(kind)[:200]!r} is not a tensor: only numbers, booleans, "
            "lists of them of one length, and fixed-shape tensors are; convert it"
        )
    axes = [*axes, *range(len(axes), len(shape))]
    return dtype, tuple(shape), (0, *(axis + 1 for axis in axes))


def to_array(value: Any, may_copy: bool) -> Array:
    import pyarrow as pa

    if isinstance(value, pa.Tensor):
        return np.asarray(value.to_numpy())
    if isinstance(value, pa.Buffer):
        return np.frombuffer(value, np.uint8)
    if isinstance(value, (pa.Table, pa.RecordBatch)):
        raise UnsupportedType(
            "a table is not one array; put it on its own, or pass a column or a dict of columns"
        )
    if not isinstance(value, (pa.Array, pa.ChunkedArray)):
        raise UnsupportedType(f"pyarrow's {type(value).__name__} is not an array")
    width = _width(value) if is_plain_list(value.type) else 0
    dtype, row_shape, axes = row_format(value.type, width)
    check_axes(len(axes))
    chunks = value.chunks if isinstance(value, pa.ChunkedArray) else [value]
    if not may_copy and (len(chunks) > 1 or dtype == np.bool_):
        raise CopyRequired("Arrow booleans and chunked arrays cannot be viewed; use Store.put")
    parts = [_elements(chunk, dtype) for chunk in chunks] or [np.empty(0, dtype)]
    flat = parts[0] if len(parts) == 1 else np.concatenate(parts)
    return flat.reshape(len(value), *row_shape).transpose(axes)


def _width(column: Any) -> int:
    import pyarrow.compute as pc

    lengths = pc.unique(pc.list_value_length(column)).drop_null().to_pylist()
    if len(lengths) > 1:
        raise InvalidInput(RAGGED)
    return int(lengths[0]) if lengths else 0


def _elements(column: Any, dtype: DType) -> Array:
    import pyarrow as pa

    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    while True:
        if column.null_count:
            raise InvalidInput(NULLS)
        if not (pa.types.is_fixed_size_list(column.type) or is_plain_list(column.type)):
            break
        column = column.flatten()  # unlike .values, it honours a slice
    if dtype == np.bool_ or not len(column):
        return np.asarray(column.to_numpy(zero_copy_only=False), dtype)
    flat = np.frombuffer(column.buffers()[1], dtype, len(column), column.offset * dtype.itemsize)
    flat.flags.writeable = False
    return flat


def from_stream(value: Any) -> Any:
    """The table or column of a library that exports Arrow streams, such as Polars."""
    pa = import_pyarrow()
    try:
        column = pa.chunked_array(value)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise UnsupportedType(f"{type(value).__name__} cannot export its values: {error}") from None
    if pa.types.is_struct(column.type):
        return pa.table(column.flatten(), names=[field.name for field in column.type])
    return column


def columns(value: Any) -> dict[str, Any] | None:
    """The columns of a table or record batch; None for any other pyarrow value."""
    import pyarrow as pa

    if isinstance(value, pa.RecordBatchReader):
        value = value.read_all()
    if not isinstance(value, (pa.Table, pa.RecordBatch)):
        return None
    if len(set(value.column_names)) < value.num_columns:
        raise InvalidInput("the table has two columns of one name; rename one")
    return dict(zip(value.column_names, value.columns, strict=True))
