"""Checking and trimming Arrow arrays, in time that follows a slice and not what it was cut from."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .dtype import Array, DType, import_pyarrow
from .errors import InvalidInput

_WASTE = 4096  # unused bytes or elements that are not worth a copy


def storage_of(kind: Any) -> Any:
    return getattr(kind, "storage_type", kind)


def unwrapped(chunk: Any) -> Any:
    return getattr(chunk, "storage", chunk)


def has_offsets(kind: Any) -> bool:
    """Whether it is a list or a map whose rows lie one after another."""
    types = import_pyarrow().types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_map(kind))


def is_list(kind: Any) -> bool:
    types = import_pyarrow().types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def number_dtype(kind: Any) -> DType | None:
    types = import_pyarrow().types
    if types.is_integer(kind):
        return np.dtype(f"{'i' if types.is_signed_integer(kind) else 'u'}{kind.byte_width}")
    if types.is_floating(kind):
        return np.dtype(f"f{kind.byte_width}")
    return np.dtype(np.bool_) if types.is_boolean(kind) else None


def offsets_of(chunk: Any) -> Array:
    dtype = np.dtype("i8" if import_pyarrow().types.is_large_list(chunk.type) else "i4")
    return np.frombuffer(chunk.buffers()[1], dtype, len(chunk) + 1, chunk.offset * dtype.itemsize)


def bits(buffer: Any, first: int, count: int) -> Array:
    byte, bit = divmod(first, 8)
    packed = np.frombuffer(buffer, np.uint8, (bit + count + 7) // 8, byte)
    return np.unpackbits(packed, bitorder="little")[bit : bit + count].view(np.bool_)


def contains(kind: Any, test: Callable[[Any], bool]) -> bool:
    """Whether a type, or one that is nested in it, passes a test."""
    kind = storage_of(kind)
    return test(kind) or any(contains(kind.field(i).type, test) for i in range(kind.num_fields))


def has_dictionary(kind: Any) -> bool:
    return contains(kind, import_pyarrow().types.is_dictionary)


def size_of(chunk: Any) -> int:
    """Its bytes, without those of a dictionary."""
    chunk = getattr(chunk, "indices", chunk)
    size: int = chunk.get_total_buffer_size() if contains(chunk.type, _is_loose) else chunk.nbytes
    return size


def _is_plain(kind: Any) -> bool:
    """Whether a slice of its rows refers to one slice of each child."""
    types = import_pyarrow().types
    return has_offsets(kind) or bool(types.is_fixed_size_list(kind) or types.is_struct(kind))


def levels(chunk: Any) -> Iterator[Any]:
    """An array, then the parts of its lists, maps and structs that its rows refer to."""
    yield (chunk := unwrapped(chunk))
    kind = chunk.type
    if not len(chunk) or not _is_plain(kind):
        return
    if has_offsets(kind):
        offsets = offsets_of(chunk)
        children = [chunk.values[int(offsets[0]) : int(offsets[-1])]]
    elif size := getattr(kind, "list_size", None):
        children = [chunk.values.slice(chunk.offset * size, len(chunk) * size)]
    else:
        children = [chunk.field(i) for i in range(kind.num_fields)] if size is None else []
    for child in children:
        yield from levels(child)


class Checker:
    """Checks the chunks of a column in turn, as readers trust their offsets and null counts.

    Unlike pyarrow's full validation it takes any decimal, date or time, as pyarrow's readers do.
    """

    _dictionary: Any = None  # the last one, which many chunks may share

    def check(self, chunk: Any) -> None:
        pa = import_pyarrow()
        try:
            chunk.validate()
            for level in filter(len, levels(chunk)):
                self._check_level(level)
        except MemoryError:
            raise
        except (pa.ArrowException, ValueError, IndexError) as error:
            raise InvalidInput(f"its Arrow data is damaged: {str(error)[:200]!r}") from None

    def _check_level(self, level: Any) -> None:
        pa, kind = import_pyarrow(), level.type
        if pa.types.is_dictionary(kind):
            if _place(level.dictionary) != _place(self._dictionary):
                Checker().check(level.dictionary)
                self._dictionary = level.dictionary
            level.indices.validate(full=True)
            pa.DictionaryArray.from_arrays(level.indices, level.dictionary)  # checks their range
        elif _is_plain(kind) or pa.types.is_decimal(kind) or pa.types.is_temporal(kind):
            valid = level.buffers()[0]
            found = int(bits(valid, level.offset, len(level)).sum()) if valid else len(level)
            if level.null_count != len(level) - found:
                raise ValueError("its count of nulls is wrong")
            if has_offsets(kind):
                offsets = offsets_of(level)
                is_within = offsets[0] >= 0 and offsets[-1] <= len(level.values)
                if not is_within or (offsets[1:] < offsets[:-1]).any():
                    raise ValueError("the offsets of its lists are out of order")
        else:
            level.validate(full=True)


def _place(array: Any) -> object:
    if array is None or array.type.num_fields:  # children have offsets of their own
        return object()
    return (
        array.type,
        array.offset,
        len(array),
        [b and (b.address, b.size) for b in array.buffers()],
    )


def _is_view(kind: Any) -> bool:
    types = import_pyarrow().types
    return bool(types.is_string_view(kind) or types.is_binary_view(kind))


def _is_list_view(kind: Any) -> bool:
    types = import_pyarrow().types
    return bool(types.is_list_view(kind) or types.is_large_list_view(kind))


def _is_loose(kind: Any) -> bool:
    """Whether its rows may refer to any part of its buffers."""
    return _is_view(kind) or _is_list_view(kind) or getattr(kind, "mode", None) == "dense"


def _is_wasteful(level: Any) -> bool:
    kind = level.type
    if not len(level) or not _is_loose(kind):
        return False
    if _is_view(kind):
        _, views, *data = level.buffers()
        lengths = np.frombuffer(views, "i4", 4 * len(level), 16 * level.offset)[::4]
        used, held = int(lengths.sum(dtype="i8")), sum(buffer.size for buffer in data if buffer)
    elif _is_list_view(kind):
        used, held = int(level.sizes.to_numpy().sum(dtype="i8")), len(level.values)
    else:
        used, held = len(level), sum(len(level.field(i)) for i in range(kind.num_fields))
    return held > 2 * used + _WASTE


def trimmed(chunk: Any) -> Any:
    """The same rows, apart from what they were cut from. Arrow would write all of that."""
    if not contains(chunk.type, _is_loose) or not any(map(_is_wasteful, levels(chunk))):
        return chunk
    pa, kind = import_pyarrow(), chunk.type
    if isinstance(kind, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(kind, trimmed(chunk.storage))
    if _is_view(kind):
        return chunk.cast(pa.large_binary()).cast(pa.binary_view()).view(kind)
    if _is_list_view(kind):
        valid = chunk.is_valid().to_numpy(zero_copy_only=False)
        sizes = chunk.sizes.to_numpy() * valid
        starts = sizes.cumsum(dtype=sizes.dtype) - sizes
        buffers = [*map(pa.py_buffer, (np.packbits(valid, bitorder="little"), starts, sizes))]
        children = [chunk.flatten()]
    elif _is_loose(kind):
        return chunk.take(np.arange(len(chunk)))
    else:
        chunk = pa.concat_arrays([chunk])  # which has no offset
        buffers = chunk.buffers()[: kind.num_buffers]
        is_struct = pa.types.is_struct(kind)
        children = [*map(chunk.field, range(kind.num_fields))] if is_struct else [chunk.values]
    return pa.Array.from_buffers(kind, len(chunk), buffers, children=[*map(trimmed, children)])


def without_views(field: Any) -> Any:
    """Polars has all its text in views. pyarrow cannot give nested ones to Parquet or to pandas."""
    pa, kind = import_pyarrow(), field.type
    inner = [without_views(kind.field(i)) for i in range(kind.num_fields)]
    if _is_view(kind):
        kind = pa.large_string() if pa.types.is_string_view(kind) else pa.large_binary()
    elif pa.types.is_dictionary(kind):
        values = without_views(field.with_type(kind.value_type)).type
        kind = pa.dictionary(kind.index_type, values, kind.ordered)
    elif pa.types.is_struct(kind):
        kind = pa.struct(inner)
    elif pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        kind = pa.list_(*inner, getattr(kind, "list_size", -1))
    elif pa.types.is_large_list(kind):
        kind = pa.large_list(*inner)
    elif pa.types.is_map(kind):
        kind = pa.map_(*inner[0].type, kind.keys_sorted)
    return field.with_type(kind)


def cast(column: Any, kind: Any) -> Any:
    """It copies first, as a cast may fail on a slice, or convert all that it was cut from."""
    pa = import_pyarrow()
    return pa.chunked_array([pa.concat_arrays([chunk]).cast(kind) for chunk in column.chunks], kind)
