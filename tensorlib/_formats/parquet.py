"""Parquet."""

from collections.abc import Iterator
from functools import partial
from typing import IO, Any

from .._core.dtype import Array
from .._core.errors import InvalidInput
from .._interop import arrow
from . import tables
from .structure import CHUNK, Encoded, Loaded, Metadata, ReadOptions
from .tables import Column

arrow.import_pyarrow()  # explains it if pyarrow does not load
import pyarrow.parquet as pq  # noqa: E402


class _Parquet:
    """An open file, as a `tables.Table`."""

    def __init__(self, file: IO[bytes]) -> None:
        # Without the first two it would read each column of a row group whole.
        self._file = pq.ParquetFile(
            file, pre_buffer=False, buffer_size=1 << 20, page_checksum_verification=True
        )
        self.schema = self._file.schema_arrow
        self.rows = self._file.metadata.num_rows
        self._leaves = {path[0]: i for i, path in enumerate(self._file.reader.column_paths)}

    def list_widths(self, names: list[str]) -> list[int]:
        # Not from the column's own count of values: pyarrow aborts if that record is damaged.
        widths = []
        for name in names:
            with tables.explained("column", name):
                widths.append(next((row.size for row in self._read(name, 1)), 0))
        return widths

    def _read(self, name: str, rows: int) -> Iterator[Array]:
        found = 0
        try:
            if self._file.num_row_groups:  # pyarrow 18 fails on a file with none
                for batch in self._file.iter_batches(rows, columns=[name], use_threads=False):
                    found += len(batch)
                    yield arrow.to_array(batch.column(name), may_copy=True)
        except ValueError as error:
            if str(error).endswith("had size=0"):  # how pyarrow 18 reads a null fixed-size list
                raise InvalidInput(arrow.NULLS) from None
            raise
        if found != self.rows:
            raise ValueError(f"it has {found} rows, and the file says {self.rows}")

    def chunks(self, columns: list[Column]) -> Iterator[tuple[Column, Array]]:
        for column in columns:
            with tables.explained("column", column.name):
                yield from ((column, chunk) for chunk in self._values(column.name, column.width))

    def _values(self, name: str, width: int) -> Iterator[Array]:
        kind = self.schema.field(name).type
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


def read(file: IO[bytes], options: ReadOptions) -> Loaded:
    return tables.read(partial(_Parquet, file), "the Parquet file", options.columns)


def write(value: Any, metadata: Metadata, immutable: bool) -> Encoded:
    writer = partial(pq.ParquetWriter, use_dictionary=False, write_page_checksum=True)
    # Parquet reads values twice, for their statistics too, and a mutable tensor may change.
    return tables.write(value, metadata, writer, copy=True)
