"""Turning a pandas frame into a `Table`, with the recipes that _interop/frames.py follows."""

import datetime
import json
import sys
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ._convert import framework_of, to_array
from ._core.chunks import unwrapped
from ._core.columns import ArrowData
from ._core.dtype import Array, import_pyarrow, kind_of, native
from ._core.errors import InvalidInput, TensorlibError, UnsupportedType
from ._core.manifest import is_key
from ._core.packing import in_memory
from ._core.tables import Axis, Description, Field, Frame, Table, encode_schema
from ._core.text import quoted, warn
from ._from_rows import from_rows
from ._from_table import checked_column
from ._interop.dense import Dense
from ._interop.tables import to_column

_OBJECT = np.dtype(object)
_SIMPLE = {str, bytes, bool, int, float, type(None)}
_MISSING = ("NoneType", "float", "NAType", "NaTType")  # in the order of frames.py's markers


class _Column(NamedTuple):
    member: Array | ArrowData
    field: Any
    recipe: list[Any]
    is_native: bool = True  # whether pyarrow converts it too

    @property
    def nan_is_null(self) -> bool:
        is_float = isinstance(self.member, np.ndarray) and self.member.dtype.kind == "f"
        return is_float and (self.recipe[0] == "numpy" or self.recipe[:2] == ["objects", "rows"])


def is_pandas_column(value: Any) -> bool:
    if framework_of(type(value)) != "pandas":  # type: ignore[arg-type]
        return False
    pd = sys.modules["pandas"]
    return isinstance(value, (pd.Series, pd.Index, pd.api.extensions.ExtensionArray))


def from_series(value: Any) -> Array | ArrowData:
    """The values of a series, an index or an array."""
    index: Any = getattr(value, "index", None)
    if hasattr(index, "dtype") and (index.dtype.kind not in "iu" or index.name is not None):
        warn("a series is stored without its index; to keep that, put series.to_frame()")
    series = _as_series(value)
    tensor = _tensor(series)
    return _encode(series, None).member if tensor is None else tensor


def _as_series(values: Any) -> Any:
    return sys.modules["pandas"].Series(values, dtype=values.dtype, copy=False)


def _tensor(series: Any) -> Array | None:
    if series.dtype.kind not in "biufc":
        # The first row spares making one array of all the text, only to refuse it.
        first = series.iloc[0] if len(series) else None
        if first is None or isinstance(first, (str, bytes, Mapping)) or series.dtype.kind in "Mm":
            return None
    try:
        return to_array(series)
    except (InvalidInput, UnsupportedType):
        return None


def _of_tensor(tensor: Array, recipe: list[Any]) -> _Column:
    pa = import_pyarrow()
    if tensor.dtype.kind == "c" or kind_of(tensor.dtype).extended:
        return _Column(tensor, pa.field("", pa.null()), recipe, False)
    kind = pa.from_numpy_dtype(native(tensor.dtype))
    for _ in tensor.shape[1:]:
        kind = pa.list_(kind)
    return _Column(tensor, pa.field("", kind), recipe, tensor.dtype.isnative and tensor.ndim < 3)


def _of_arrow(array: Any, recipe: list[Any], is_native: bool = True) -> _Column:
    field = import_pyarrow().field("", array.type)
    return _Column(checked_column(field, array), field, recipe, is_native)


def _encode(series: Any, tensor: Array | None) -> _Column:
    """`tensor` has its values, if they are numbers."""
    pd, pa, dtype = sys.modules["pandas"], import_pyarrow(), series.dtype
    if isinstance(dtype, pd.SparseDtype):
        dense = _encode(_as_series(series.array.to_dense()), tensor)
        fill = None if pd.isna(dtype.fill_value) else np.asarray(dtype.fill_value).item()
        return dense._replace(recipe=["sparse", dense.recipe, fill], is_native=False)
    if isinstance(dtype, pd.CategoricalDtype):
        inner, codes = _encode(_as_series(dtype.categories), None), series.array.codes
        values = unwrapped(to_column(inner.member, inner.field).combine_chunks())
        array = pa.DictionaryArray.from_arrays(codes, values, codes < 0, dtype.ordered)
        return _of_arrow(array, ["category", inner.recipe], inner.is_native)
    if dtype == _OBJECT:
        return _objects(series.to_numpy(), tensor)
    if isinstance(dtype, np.dtype) and dtype.kind not in "MmS":
        return _of_tensor(to_array(series) if tensor is None else tensor, ["numpy"])
    if isinstance(dtype, pd.StringDtype):
        recipe = ["string", dtype.storage, dtype.na_value is not pd.NA]
    else:
        recipe = ["arrow"] if isinstance(dtype, pd.ArrowDtype) else ["dtype", str(dtype)]
    try:
        return _of_arrow(pa.array(series), recipe)
    except (pa.ArrowException, TypeError, ValueError) as error:
        if tensor is None:
            raise UnsupportedType(f"Arrow cannot hold {dtype} ({error}); convert it") from None
        warn(f"a column of {quoted(str(dtype))} is stored as {tensor.dtype}")
        return _of_tensor(tensor, ["numpy"])._replace(is_native=False)


def _objects(values: Array, tensor: Array | None) -> _Column:
    """As Arrow has them if that gives the same values back, and else as `tl.column` has them."""
    pd, pa = sys.modules["pandas"], import_pyarrow()
    is_missing = pd.isna(values)
    present = values if tensor is not None else values[~is_missing]
    kinds = set(map(type, present))
    how = "tuples" if kinds == {tuple} else "python"
    if tensor is not None:
        how = "rows" if hasattr(values[0], "ndim") else how
        others = set(map(type, values[~is_missing])) if is_missing.any() else None
        if others in ({bool}, {int}):  # which NaN among them has made floats
            how = others.pop().__name__
        column = _of_tensor(tensor, ["objects", how, b""])
        is_native = column.is_native and kinds <= {np.ndarray, list, *_SIMPLE}
        return column._replace(is_native=is_native and _is_one_type(values))
    names = (type(value).__name__ for value in values[is_missing])
    markers = bytes(_MISSING.index(name if name in _MISSING else "float") for name in names)
    markers = markers[:1] if len(set(markers)) == 1 else markers
    rows = np.where(is_missing, np.array(None), values)
    with suppress(pa.ArrowException, TypeError, ValueError, OverflowError):
        array = pa.array(rows, from_pandas=True)
        if len(kinds) < 2 and kinds <= _SIMPLE:
            return _of_arrow(array, ["objects", how, markers])
        valid = array.drop_null()
        if all(map(_same, present, valid.to_pylist())):
            return _of_arrow(array, ["objects", how, markers])
        if all(map(_same, present, valid.to_pandas())):
            return _of_arrow(array, ["objects", "pandas", markers])
    data = from_rows(rows)
    if data.type == "records":
        how = "tuple records" if how == "tuples" else "records"
    elif hasattr(present[0], "ndim"):
        how = "rows"
    return _Column(data, data.field, ["objects", how, markers], False)


def _is_one_type(values: Array) -> bool:
    """Whether pyarrow finds one for them. Unlike NumPy, it does not mix booleans with numbers."""
    pa = import_pyarrow()
    try:
        pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        return False
    return True


def _same(ours: Any, theirs: Any) -> bool:
    """Equal, and of one type at every depth. A tuple counts as a list, as in `tl.column`."""
    if isinstance(ours, np.ndarray):
        if not isinstance(theirs, np.ndarray) or ours.shape != theirs.shape:
            return False
        if ours.dtype.kind in "OUS":
            return _same(ours.tolist(), theirs.tolist())
        return ours.dtype == theirs.dtype and np.array_equal(ours, theirs, equal_nan=True)
    if isinstance(ours, (list, tuple)):
        if type(theirs) is not list or len(ours) != len(theirs):
            return False
        kinds = list(map(type, ours))
        is_flat = _SIMPLE.issuperset(kinds) and kinds == list(map(type, theirs))
        return (is_flat and list(ours) == theirs) or all(map(_same, ours, theirs))
    if isinstance(ours, dict):
        is_alike = isinstance(theirs, dict) and ours.keys() == theirs.keys()
        return is_alike and all(_same(item, theirs[key]) for key, item in ours.items())
    if isinstance(ours, datetime.datetime) and isinstance(theirs, datetime.datetime):
        return ours.utcoffset() == theirs.utcoffset() and ours == theirs
    ours = ours.item() if isinstance(ours, np.generic) else ours
    return type(ours) is type(theirs) and bool(
        ours == theirs or (ours != ours and theirs != theirs)
    )


def _levels(index: Any) -> list[Any]:
    positional = index.set_names(range(index.nlevels)) if hasattr(index, "levels") else index
    return [positional.get_level_values(i) for i in range(index.nlevels)]


def _axis(index: Any, levels: list[Any]) -> Axis:
    names = msgspec.to_builtins(list(index.names), builtin_types=[bytes], enc_hook=str)
    return Axis(levels, names, hasattr(index, "levels"), getattr(index, "freqstr", None))


def _range(level: Any) -> list[int] | None:
    is_range = isinstance(level, sys.modules["pandas"].RangeIndex)
    return [level.start, level.stop, level.step] if is_range else None


def _labels(level: Any) -> list[Any]:
    column = _encode(_as_series(level), None)
    data = ArrowData.of(column.field, to_column(column.member, column.field).chunks)
    _, packed, index = in_memory(data.pack())
    return [column.recipe, [piece.tobytes() for piece in np.split(packed, index[1:-1, 1])]]


def _attributes(frame: Any) -> str:
    try:
        return json.dumps(frame.attrs)
    except (TypeError, ValueError) as error:
        warn(f"the frame is stored without its attrs, which are not JSON: {error}")
        return "{}"


def _named(what: str, series: Any, tensor: Array | None) -> _Column:
    try:
        return _encode(series, tensor)
    except TensorlibError as error:
        raise type(error)(f"{what}: {error}") from None


def _schema(frame: Any, columns: list[_Column], index: list[_Column]) -> Any:
    """As pyarrow would make it, with our types for the values that it cannot convert."""
    pd, pa, plain = sys.modules["pandas"], import_pyarrow(), frame.copy(deep=False)
    blank = np.broadcast_to(np.array(None), len(frame))
    for i, column in enumerate(columns):
        if not column.is_native:
            plain.isetitem(i, blank)
    if not all(level.is_native for level in index):
        plain.index = pd.MultiIndex.from_arrays([blank] * len(index), names=frame.index.names)
    if not all(name is None or isinstance(name, (str, int)) for name in frame.columns.names):
        plain.columns = frame.columns.set_names(list(map(str, frame.columns.names)))
    with warnings.catch_warnings():  # of what pyarrow alone would not give back
        warnings.filterwarnings("ignore", "The DataFrame has|Could not serialize")
        try:
            schema = pa.Schema.from_pandas(plain)
        except (pa.ArrowException, TypeError, ValueError) as error:
            raise UnsupportedType(f"Arrow cannot describe this frame: {error}") from None
    fields = zip(schema.names, [*columns, *index], strict=True)
    return pa.schema([column.field.with_name(name) for name, column in fields], schema.metadata)


def _is_ordinary(frame: Any, columns: list[_Column]) -> bool:
    """Whether pyarrow alone gives it back, so that its files need no note of ours."""
    text = sys.modules["pandas"].Index(["text"]).dtype
    plain = zip(frame.dtypes, columns, strict=True)
    return (
        _range(frame.index) is not None
        and not frame.attrs
        and (frame.index.name, *frame.columns.names, frame.columns.dtype) == (None, None, text)
        and frame.columns.inferred_type == "string"
        and all(
            column.is_native and (column.recipe == ["numpy"] or dtype == text != _OBJECT)
            for dtype, column in plain
        )
    )


def from_frame(frame: Any) -> Table:
    if not frame.columns.is_unique:
        raise InvalidInput("the data frame has two columns of one name; rename one")
    labels, columns, tensors = frame.columns.tolist(), [], []
    for label, (_, series) in zip(labels, frame.items(), strict=True):
        tensors.append(_tensor(series))
        columns.append(_named(f"column {quoted(label)}", series, tensors[-1]))
    try:
        levels = _levels(frame.index)
        index = [_named("it", _as_series(level), None) for level in levels if not _range(level)]
    except (InvalidInput, UnsupportedType) as error:
        warn(f"the frame is stored without its index, as {error}")
        frame, index = frame.reset_index(drop=True), []
        levels = [frame.index]
    schema, members, fields, hidden = _schema(frame, columns, index), {}, [], []
    axes = None
    if not _is_ordinary(frame, columns):
        names = [_range(level) or _labels(level) for level in _levels(frame.columns)]
        rows = _axis(frame.index, list(map(_range, levels)))
        axes = Frame(rows, _axis(frame.columns, names), _attributes(frame))
    for i, (label, tensor, column) in enumerate(zip(labels, tensors, columns, strict=True)):
        key = label if is_key(label) else schema.field(i).name
        key = str.__str__(key) if isinstance(key, str) else key  # as NumPy's cannot be encoded
        if key in members:
            raise InvalidInput(f"two columns would both have the key {quoted(key)}; rename one")
        members[key] = column.member if tensor is None else tensor
        # Numbers in categories are a tensor, from which the categories could not be told.
        is_hidden = tensor is not None and not _is_rebuilt(tensor, column)
        hidden += [column.member] * is_hidden
        recipe = (column.recipe, i) if axes else ()
        fields.append(Field(key, is_hidden, column.nan_is_null, True, *recipe))
    fields += [Field(None, True, level.nan_is_null, True, level.recipe) for level in index]
    description = Description(encode_schema(schema), fields, len(frame), axes)
    return Table(members, description, hidden + [level.member for level in index])


def _is_rebuilt(tensor: Array, column: _Column) -> bool:
    """Whether the tensor alone gives the column's Arrow values."""
    dense = Dense.of(column.field.type)
    if isinstance(column.member, np.ndarray) or dense is None:
        return isinstance(column.member, np.ndarray)
    is_dense = all(map(dense.accepts, column.member.arrow().chunks))
    return is_dense and (dense.dtype, dense.shape(len(tensor))) == (tensor.dtype, tensor.shape)
