"""Arrow IPC files and streams.

pyarrow reads a mapping of the file, so an uncompressed batch takes no memory, however large. A
compressed one is decompressed whole, apart from the columns that are not wanted.
"""

import math
import mmap
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np

from .._core.dtype import Array, check_axes
from .._core.errors import InvalidInput, LimitExceeded, UnsupportedType
from .._core.limits import KIB, MIB
from .._core.text import format_size
from .._interop import arrow
from . import batches, tables
from .structure import CHUNK, Encoded, Loaded, Metadata, ReadOptions
from .tables import Column

pa = arrow.import_pyarrow()

_SMALL = 16 * MIB  # memory that may be taken without asking the kernel whether it has any


def read(file: IO[bytes], options: ReadOptions) -> Loaded:
    open_table = partial(_Arrow, file, options.memory_limit)
    return tables.read(open_table, "the Arrow file", options.columns)


def write_file(value: Any, metadata: Metadata, immutable: bool) -> Encoded:
    return tables.write(value, metadata, pa.ipc.new_file)


def write_stream(value: Any, metadata: Metadata, immutable: bool) -> Encoded:
    return tables.write(value, metadata, pa.ipc.new_stream)


def _available_memory() -> int:
    return int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]) * KIB


def _check_memory(needed: int, limit: int | None = None) -> None:
    if needed > _SMALL and needed > (room := min(_available_memory(), limit or needed)):
        raise LimitExceeded(
            f"decompressing one batch needs {format_size(needed)} of memory, and "
            f"{format_size(room)} is available for it; write the file without compression, or in "
            "smaller batches (max_chunksize= in pyarrow)"
        )


def _without_dictionaries(kind: Any) -> Any:
    """A type that has the same buffers in a batch, with each dictionary's indexes in its place."""
    kind = kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind
    if pa.types.is_dictionary(kind):
        return kind.index_type
    children = [_without_dictionaries(kind.field(i).type) for i in range(kind.num_fields)]
    fields = [pa.field("", child) for child in children]
    if pa.types.is_union(kind):
        return pa.union(fields, kind.mode)
    if pa.types.is_run_end_encoded(kind):
        return pa.run_end_encoded(*children)
    if pa.types.is_struct(kind):
        return pa.struct(fields)
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(fields[0], kind.list_size)
    if pa.types.is_list_view(kind) or pa.types.is_large_list_view(kind):
        return pa.list_view(*fields)
    if pa.types.is_large_list(kind):
        return pa.large_list(*fields)
    return pa.list_(*fields) if fields else kind  # a map is a list too


class _Messages:
    """Buffers that each hold one whole message, as a stream that pyarrow reads with no copy."""

    closed = False

    def __init__(self, messages: Iterator[Any]) -> None:
        self._messages = messages
        self._rest = memoryview(b"")

    def read(self, size: int) -> memoryview:
        if size and not self._rest:
            self._rest = memoryview(next(self._messages, b""))
        data, self._rest = self._rest[:size], self._rest[size:]
        return data


class _Arrow:
    """An open file or stream, as a `tables.Table`."""

    def __init__(self, file: IO[bytes], memory_limit: int | None) -> None:
        self._mapping = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ)
        self._resident = 0
        self._data = pa.py_buffer(self._mapping)
        is_file = self._mapping[:6] == b"ARROW1"
        opener = pa.ipc.open_file if is_file else pa.ipc.open_stream
        options = pa.ipc.IpcReadOptions(ensure_native_endian=False)
        self.schema = opener(self._data, options=options).schema
        if not self.schema.equals(pa.schema(list(self.schema))):  # they can differ in nothing else
            raise UnsupportedType("the Arrow file is big-endian; rewrite it with pyarrow")
        self._batches: list[batches.Batch] = []
        for batch in (batches.in_file if is_file else batches.in_stream)(self._data):
            self._batches.append(batch)
            self._touched(batch.end - batch.start)
        self.rows = sum(batch.rows for batch in self._batches)
        self._largest = max((batch.decompressed for batch in self._batches), default=0)
        _check_memory(self._largest, memory_limit)
        # No dictionary is a tensor, and pyarrow would decode them all, wanted or not.
        kinds = map(_without_dictionaries, self.schema.types)
        self._schema_message = pa.schema(zip(self.schema.names, kinds, strict=True)).serialize()

    def _touched(self, nbytes: int) -> None:
        """Unmap the pages that have been read, now and then, or they count as this process's."""
        self._resident += nbytes
        if self._resident >= CHUNK:
            self._mapping.madvise(mmap.MADV_DONTNEED)
            self._resident = 0

    def record_batches(self, names: list[str]) -> Iterator[Any]:
        """These columns of each batch that has rows, checked against the sizes of their buffers.

        A file is read as a stream too. To leave columns out, pyarrow's reader of files copies the
        others, and in files from before Arrow 0.15 it can give wrong values for them.
        """
        fields = sorted(map(self.schema.get_field_index, names))
        messages = (self._data[batch.start : batch.end] for batch in self._batches)
        reader = pa.ipc.open_stream(
            pa.PythonFile(_Messages(chain([self._schema_message], messages)), "r"),
            options=pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False),
            memory_pool=pa.system_memory_pool(),  # the default one keeps what has been freed
        )
        for place in self._batches:
            batch = reader.read_next_batch()
            batch.validate()
            if batch.num_rows:
                yield batch
            del batch  # before the next is decompressed
            self._touched(place.end - place.start)

    def list_widths(self, names: list[str]) -> list[int]:
        for batch in self.record_batches(names):
            return [max(0, int(np.diff(_offsets(batch[name])[:2])[0])) for name in names]
        return [0] * len(names)

    def chunks(self, columns: list[Column]) -> Iterator[tuple[Column, Array]]:
        # Again, as the stored copy has been given its memory since the file was opened.
        row_bytes = sum(column.row_bytes for column in columns)
        sizes = (min(b.decompressed, b.rows * row_bytes) for b in self._batches)
        _check_memory(max(sizes, default=0))
        for batch in self.record_batches([column.name for column in columns]):
            for column in columns:
                with tables.explained("column", column.name):
                    for chunk in self._values(column, batch[column.name]):
                        # A view would keep this batch in memory beside the next.
                        yield column, chunk.copy() if self._largest > _SMALL else chunk
                        self._touched(chunk.nbytes)
                        del chunk
            del batch

    def _values(self, column: Column, array: Any) -> Iterator[Array]:
        dtype, total, start = column.dtype, len(array) * column.width, 0
        levels = [array]
        while levels[-1].type.num_fields:
            levels.append(levels[-1].values)
        if any(level.null_count for level in levels):
            raise InvalidInput(arrow.NULLS)
        if len(levels) > 1 and arrow.is_plain_list(array.type):
            offsets = _offsets(array)
            start, step = int(offsets[0]), max(1, CHUNK // 8)
            for first in range(0, len(array), step):
                if (np.diff(offsets[first : first + step + 1]) != column.width).any():
                    raise InvalidInput(arrow.RAGGED)
                self._touched(min(CHUNK, offsets.nbytes))
        elif math.prod(level.type.list_size for level in levels[:-1]) != column.width:
            raise ValueError("its rows do not have the shape that it says")  # pyarrow 18 allows it
        if len(levels[-1]) < start + total:
            raise ValueError("a batch has fewer values than it says")
        if not total:
            return
        permuted = list(column.axes) != sorted(column.axes)
        if permuted:
            check_axes(len(column.axes))
        unit = column.width if permuted else 1  # only whole rows can be put in their logical order
        step, data = max(1, CHUNK // dtype.itemsize // unit) * unit, levels[-1].buffers()[1]
        for first in range(start, start + total, step):
            flat = _elements(data, dtype, first, min(step, start + total - first))
            yield flat.reshape(-1, *column.row_shape).transpose(column.axes) if permuted else flat


def _offsets(lists: Any) -> Array:
    dtype = np.int64 if pa.types.is_large_list(lists.type) else np.int32
    return np.frombuffer(lists.buffers()[1], dtype, len(lists) + 1)


def _elements(data: Any, dtype: np.dtype[Any], first: int, count: int) -> Array:
    if dtype != np.bool_:
        return np.frombuffer(data, dtype, count, first * dtype.itemsize)
    byte, bit = divmod(first, 8)
    packed = np.frombuffer(data, np.uint8, math.ceil((bit + count) / 8), byte)
    return np.unpackbits(packed, bitorder="little")[bit : bit + count].view(dtype)
