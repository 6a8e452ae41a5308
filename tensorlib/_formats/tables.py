"""Arrow IPC, Feather and Parquet, as bundles of columns."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any

from .._core.dtype import Array
from .._core.errors import InvalidInput, TensorlibError, UnsupportedType
from .._core.layout import checked_shape
from .._core.payload import Stream
from .._core.text import quoted
from .._interop import arrow
from .ipc import Batches
from .structure import CHUNK, NOTE, Encoded, Sink, choose, refusal

pa = arrow.import_pyarrow()


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except TensorlibError as error:
        raise type(error)(f"{what}: {error}") from None
    except (pa.ArrowException, OSError, ValueError, LookupError, OverflowError) as error:
        if str(error).endswith("had size=0"):  # how older pyarrow reads a null fixed-size list
            raise InvalidInput(f"{what}: {arrow.NULLS}") from None
        raise InvalidInput(f"{what} is truncated or damaged: {quoted(str(error))}") from None


class _Parquet:
    def __init__(self, file: IO[bytes]) -> None:
        import pyarrow.parquet as pq

        # Without the first two it would read each column of a row group whole.
        self._file = pq.ParquetFile(
            file, pre_buffer=False, buffer_size=1 << 20, page_checksum_verification=True
        )
        self.schema = self._file.schema_arrow
        self.rows = self._file.metadata.num_rows
        self._leaves = {path[0]: i for i, path in enumerate(self._file.reader.column_paths)}

    def list_width(self, name: str) -> int:
        """The length of the first row of a plain list. ``chunks`` checks the others."""
        # Not from the column's own count of values: pyarrow aborts if that record is damaged.
        return next((row.size for row in self._read(name, 1)), 0)

    def _read(self, name: str, rows: int) -> Iterator[Array]:
        found = 0
        if self._file.num_row_groups:  # some releases of pyarrow fail on a file with none
            for batch in self._file.iter_batches(rows, columns=[name], use_threads=False):
                found += len(batch)
                yield arrow.to_array(batch.column(name), may_copy=True)
        if found != self.rows:
            raise ValueError(f"it has {found} rows, and the file says {self.rows}")

    def chunks(self, name: str, list_width: int) -> Iterator[Array]:
        kind = self.schema.field(name).type
        width = math.prod(arrow.row_format(kind, list_width)[1])
        rows = max(1, CHUNK // 16 // max(1, width))  # decoding a list takes several times its size
        # A plain list's later rows may turn out to be far longer than its first.
        for chunk in self._read(name, min(rows, 1024) if arrow.is_plain_list(kind) else rows):
            if chunk.size != len(chunk) * width:
                raise InvalidInput(arrow.RAGGED)
            yield chunk
        # pyarrow stops at the last row, so damage to where rows begin would lose the values after.
        if width and (stored := self._stored_values(name)) > self.rows * width:
            raise ValueError(
                f"its rows have {self.rows * width} values, and the file says {stored}"
            )

    def _stored_values(self, name: str) -> int:
        """Safe only once the column has been read, which shows that its records are sound."""
        groups = map(self._file.metadata.row_group, range(self._file.num_row_groups))
        return sum(g.column(self._leaves[name]).num_values for g in groups if g.num_rows > 0)


def describe(
    file: IO[bytes], kind: str, columns: Iterable[str] | None
) -> tuple[dict[str, Stream], dict[str, str]]:
    with _explained(f"the {kind.title()} file"):
        table = _Parquet(file) if kind == "parquet" else Batches(file)
        present = Counter(table.schema.names)
        # Only our own note: what pandas and others keep there describes their own types.
        note = (table.schema.metadata or {}).get(NOTE.encode())
        texts = {NOTE: note.decode()} if note else {}
    names = list(present) if columns is None else choose(present, columns)
    refused: dict[str, str] = {}
    for name in names:
        if present[name] > 1:
            raise InvalidInput(
                f"two columns are named {quoted(name)}; choose others, or rename one"
            )
        try:
            arrow.row_format(table.schema.field(name).type)
        except UnsupportedType as error:
            refused[name] = f"column {quoted(name)}: {error}"
    if refused:
        raise refusal([*refused.values()], [name for name in names if name not in refused])
    return {name: _stream(table, name) for name in names}, texts


def _stream(table: _Parquet | Batches, name: str) -> Stream:
    what, kind = f"column {quoted(name)}", table.schema.field(name).type
    with _explained(what):
        width = table.list_width(name) if arrow.is_plain_list(kind) else 0
    dtype, physical, axes = arrow.row_format(kind, width)

    def chunks() -> Iterator[Array]:
        with _explained(what):
            yield from table.chunks(name, width)

    return Stream(dtype, checked_shape([(table.rows, *physical)[axis] for axis in axes]), chunks)


def encode(arrays: dict[str, Array], texts: dict[str, str], kind: str) -> Encoded:
    fields = []
    for name, array in arrays.items():
        try:
            fields.append(pa.field(name, arrow.column_type(array.dtype, array.shape)))
        except UnsupportedType as error:
            raise UnsupportedType(f"column {quoted(name)}: {error}") from None
    lengths = {len(array) for array in arrays.values()}
    if len(lengths) != 1:
        raise UnsupportedType(
            f"a table needs columns of one length, and these have {quoted(sorted(lengths))} rows; "
            "use safetensors"
        )
    schema = pa.schema(fields, metadata=texts)
    return Encoded(_write(list(arrays.values()), schema, kind), None)


def _write(arrays: list[Array], schema: Any, kind: str) -> Iterator[bytes]:
    sink = Sink()
    if kind == "parquet":
        import pyarrow.parquet as pq

        writer = pq.ParquetWriter(sink, schema, use_dictionary=False, write_page_checksum=True)
    else:
        writer = (pa.ipc.new_stream if kind == "arrows" else pa.ipc.new_file)(sink, schema)
    row_bytes = sum(math.prod(array.shape[1:]) * array.itemsize for array in arrays)
    step = max(1, CHUNK // row_bytes)
    with writer:
        for first in range(0, len(arrays[0]), step):
            # Parquet reads values twice, for their statistics too, and a mutable tensor may change.
            columns = [
                arrow.export(a[first : first + step], kind == "parquet" or None) for a in arrays
            ]
            writer.write_batch(pa.record_batch(columns, schema=schema))
            yield sink.take()
    yield sink.take()
