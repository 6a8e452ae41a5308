"""Parquet."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import IO, Any

import numpy as np

from .._core.chunks import (
    contains,
    has_dictionary,
    has_offsets,
    levels,
    offsets_of,
    size_of,
    without_views,
)
from .._core.columns import ArrowData
from .._core.dtype import import_pyarrow
from .._core.errors import UnsupportedType
from .._core.text import quoted
from . import table_note, tables
from .structure import CHUNK, Encoded, Loaded, Metadata, ReadOptions
from .table_writing import Output

pa = import_pyarrow()  # explains it if pyarrow does not load
import pyarrow.parquet as pq  # noqa: E402

_MOST_ROWS = 1 << 18  # in a chunk
_DICTIONARY_ROWS = 1 << 20  # as in pyarrow's own row groups; each chunk repeats the dictionary
_GROWTH = 16


def _open(file: IO[bytes], metadata: Any = None) -> Any:
    # Without these two it would read each column of a row group whole.
    unbuffered = {"pre_buffer": False, "buffer_size": 1 << 20}
    return pq.ParquetFile(file, metadata=metadata, page_checksum_verification=True, **unbuffered)


class Parquet:
    """A file, as a `tables.Source`.

    The record of a column in a row group is read only after the column itself, which shows that
    it is sound. pyarrow aborts if it is asked for a damaged one, so its count of nulls is no help.
    """

    adds_index = True

    def __init__(self, opener: tables.Opener, options: ReadOptions) -> None:
        self._opener = opener
        with opener() as file:
            opened = _open(file)
            self.schema, self._metadata = opened.schema_arrow, opened.metadata
            self._leaves = defaultdict(list)
            for i, path in enumerate(opened.reader.column_paths):
                self._leaves[path[0]].append(i)
        self.rows = self._metadata.num_rows
        self._groups = list(map(self._metadata.row_group, range(self._metadata.num_row_groups)))
        counts = [group.num_rows for group in self._groups]
        if sum(counts) != self.rows or min(counts, default=0) < 0:
            raise ValueError(f"its row groups have {sum(counts)} rows, and it says {self.rows}")

    def touched(self, nbytes: int) -> None:
        pass

    def chunks(self, wanted: set[int]) -> Iterator[tuple[int, Any]]:
        with self._opener() as file:
            reader = _open(file, self._metadata).reader
            for position in sorted(wanted) if self.rows else ():
                field = self.schema.field(position)
                with tables.explained("column", field.name):
                    for chunk in self._read(reader, field):
                        yield position, chunk
                        if position not in wanted:
                            break

    def _read(self, reader: Any, field: Any) -> Iterator[Any]:
        """Chunks of a few megabytes. The size of a row is known only from those before it."""
        leaves, is_coded = self._leaves[field.name], has_dictionary(field.type)
        is_fixed = pa.types.is_primitive(field.type)
        batches = reader.iter_batches(1, range(len(self._groups)), leaves, use_threads=False)
        spans = (
            [(self.rows, 0)]
            if is_fixed
            else [(g.num_rows, g.total_byte_size) for g in self._groups]
        )
        rows, most_values = _DICTIONARY_ROWS if is_coded else _MOST_ROWS if is_fixed else 1, 0
        for left, nbytes in spans:
            most = rows if is_coded else max(1, 8 * CHUNK * left // max(nbytes, 1))
            while left:
                reader.set_batch_size(min(rows, most, left))
                batch = next(batches, None)
                if batch is None or not 0 < len(batch) <= left:
                    raise ValueError("it has other rows than the file says")
                chunk, left = batch.column(0), left - len(batch)
                most_values += _most_values(chunk)
                if not (is_coded or is_fixed):
                    # Decoding takes several times the size of a small number.
                    size = max(size_of(chunk), 16 * max(map(len, levels(chunk))))
                    rows = max(1, min(CHUNK * len(chunk) // size, _GROWTH * rows, _MOST_ROWS))
                yield chunk
        # pyarrow stops at the last row, so damage to where rows begin would lose the values after.
        stored = sum(g.column(leaves[0]).num_values for g in self._groups if g.num_rows)
        if stored > most_values:
            raise ValueError(f"its rows have {most_values} values, and the file says {stored}")


def _most_values(chunk: Any) -> int:
    """As Parquet counts them in the first leaf, where a list that is empty or null is one too."""
    count = 0
    for level in levels(chunk):
        kind = level.type
        if not len(level):
            break
        if has_offsets(kind):
            count += int(np.count_nonzero(np.diff(offsets_of(level)) == 0))
        elif pa.types.is_list_view(kind) or pa.types.is_large_list_view(kind):
            return sys.maxsize
        elif not kind.num_fields or getattr(kind, "list_size", None) == 0:
            return count + len(level)
    return count


def read(file: IO[bytes], options: ReadOptions) -> Loaded:
    source = partial(Parquet, lambda: nullcontext(file), options)
    return tables.read(source, "the Parquet file", options)


def _read_back(field: Any, column: Any) -> Any:
    file = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_arrays([column], schema=pa.schema([field])), file)
    return pq.ParquetFile(pa.BufferReader(file.getvalue())).read(use_threads=False)


def _try_column(output: Output, position: int) -> Any:
    """The field that a reader will find. What Parquet holds depends on the version of pyarrow."""
    field, member = output.schema.field(position), output.members[position]
    given = output.given[position] = without_views(field)
    sample = output.sample(position)
    if isinstance(member, ArrowData):
        column = member.arrow()
        if column.null_count and not pa.types.is_union(field.type):
            sample = pa.chunked_array([*sample.chunks, pa.nulls(1, given.type)], given.type)
        if contains(field.type, pa.types.is_fixed_size_list):
            found = (level for chunk in column.chunks for level in levels(chunk))
            if any(level.null_count and hasattr(level.type, "list_size") for level in found):
                nulls = pa.nulls(1, pa.list_(pa.int8(), 1))
                _read_back(pa.field("lists", nulls.type), nulls)
    back = _read_back(given, sample)
    if pa.types.is_dictionary(field.type) and not pa.types.is_dictionary(back.field(0).type):
        output.dictionaries[position] = output.unify(position).chunk(0).dictionary
    for chunk in back.column(0).chunks:
        table_note.converted(chunk, field.type, output.dictionaries.get(position))
    return back.field(0)


def write(value: Any, metadata: Metadata, immutable: bool) -> Encoded:
    output = Output(value, metadata)
    for position, field in enumerate(output.schema):
        is_tensor = isinstance(output.members[position], np.ndarray)
        if is_tensor and pa.types.is_primitive(field.type):
            continue
        try:
            output.written[position] = _try_column(output, position)
        except (pa.ArrowException, OSError) as error:
            raise UnsupportedType(
                f"column {quoted(field.name)}: Parquet cannot hold these {quoted(str(field.type))} "
                f"values ({quoted(str(error))}); use arrow"
            ) from None
    has_columns = any(not isinstance(member, np.ndarray) for member in output.members)
    writer = partial(pq.ParquetWriter, use_dictionary=has_columns, write_page_checksum=True)
    # Parquet reads values twice, for their statistics too, and a mutable tensor may change.
    return output.encode(writer, copy=not immutable)
