"""Arrow IPC files and streams.

pyarrow reads a mapping of the file, so an uncompressed batch takes no memory, however large. A
compressed one is decompressed whole, apart from the columns that are not wanted.
"""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import IO, Any

from .._core.chunks import has_dictionary
from .._core.dtype import import_pyarrow
from .._core.errors import LimitExceeded, UnsupportedType
from .._core.limits import MIB
from .._core.memory import kernel_figure
from .._core.text import format_size
from . import batches, tables
from .structure import CHUNK, Encoded, Loaded, Metadata, ReadOptions
from .table_writing import Output

pa = import_pyarrow()

_SMALL = 16 * MIB  # memory that may be taken without asking the kernel whether it has any


def read(file: IO[bytes], options: ReadOptions) -> Loaded:
    source = partial(Arrow, lambda: nullcontext(file), options)
    return tables.read(source, "the Arrow file", options)


def write_file(value: Any, metadata: Metadata, immutable: bool) -> Encoded:
    output = Output(value, metadata)
    for position, field in enumerate(output.schema):
        if has_dictionary(field.type):  # unlike a stream, a file cannot replace one
            output.unify(position)
    return output.encode(pa.ipc.new_file)


def write_stream(value: Any, metadata: Metadata, immutable: bool) -> Encoded:
    return Output(value, metadata).encode(pa.ipc.new_stream)


def _available_memory() -> int:
    return kernel_figure("/proc/meminfo", "MemAvailable")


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


class Arrow:
    """A file or stream, as a `tables.Source`."""

    adds_index = False

    def __init__(self, opener: tables.Opener, options: ReadOptions) -> None:
        self._opener, self._memory_limit = opener, options.memory_limit
        self._mapping: mmap.mmap | None = None
        self._resident = 0
        with self._mapped() as data:
            self._is_file = data[:6].to_pybytes() == b"ARROW1"
            new = pa.ipc.open_file if self._is_file else pa.ipc.open_stream
            self.schema = new(
                data, options=pa.ipc.IpcReadOptions(ensure_native_endian=False)
            ).schema
            if not self.schema.equals(pa.schema(list(self.schema))):  # nothing else can differ
                raise UnsupportedType("the Arrow file is big-endian; rewrite it with pyarrow")
            self._batches: list[batches.Batch] = []
            for batch in (batches.in_file if self._is_file else batches.in_stream)(data):
                self._batches.append(batch)
                self.touched(batch.end - batch.start)
        self.rows = sum(batch.rows for batch in self._batches if not batch.is_dictionary)
        _check_memory(self._largest(False), self._memory_limit)
        self._plain_schema = pa.schema(
            (field.name, _without_dictionaries(field.type)) if has_dictionary(field.type) else field
            for field in self.schema
        ).serialize()

    @contextmanager
    def _mapped(self) -> Iterator[Any]:
        with self._opener() as file:
            self._mapping = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ)
        try:
            yield pa.py_buffer(self._mapping)
        finally:
            self._mapping = None  # which has a descriptor of its own

    def _largest(self, with_dictionaries: bool) -> int:
        sizes = [b.decompressed for b in self._batches if not b.is_dictionary]
        held = [b.decompressed for b in self._batches if b.is_dictionary and with_dictionaries]
        # A stream may replace its dictionaries, or add to them.
        return max(sizes, default=0) + sum(held)

    def touched(self, nbytes: int) -> None:
        """Unmap the pages that have been read, now and then, or they count as this process's."""
        self._resident += nbytes
        if self._resident >= CHUNK and self._mapping:
            self._mapping.madvise(mmap.MADV_DONTNEED)
            self._resident = 0

    def chunks(self, wanted: set[int]) -> Iterator[tuple[int, Any]]:
        """A file is read as a stream too.

        To leave columns out, pyarrow's reader of files copies the others, and in files from before
        Arrow 0.15 it can give wrong values for them.
        """
        fields = sorted(wanted)
        # pyarrow decodes all dictionaries, so it is told of none unless one is wanted.
        is_coded = any(has_dictionary(self.schema.field(i).type) for i in fields)
        # Each time, as the stored copy may have been given its memory since the file was opened.
        _check_memory(self._largest(is_coded), self._memory_limit)
        places = [batch for batch in self._batches if is_coded or not batch.is_dictionary]
        with self._mapped() as data:
            first = batches.schema_message(data, self._is_file) if is_coded else self._plain_schema
            messages = chain([first], (data[place.start : place.end] for place in places))
            reader = pa.ipc.open_stream(
                pa.PythonFile(_Messages(messages), "r"),
                options=pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False),
                memory_pool=pa.system_memory_pool(),  # the default one keeps what has been freed
            )
            for place in (place for place in places if not place.is_dictionary):
                if (batch := next(reader, None)) is None or len(batch) != place.rows:
                    raise ValueError("a batch has other rows than it says")
                batch.validate()
                yield from zip(fields, batch.columns, strict=True)
                del batch  # before the next is decompressed
                self.touched(place.end - place.start)
