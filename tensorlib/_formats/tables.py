"""What Arrow and Parquet share: a table is a bundle of columns."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from .._core.dtype import Array
from .._core.errors import InvalidInput, TensorlibError, UnsupportedType
from .._core.layout import checked_shape
from .._core.payload import Stream
from .._core.text import quoted
from .._interop import arrow
from .structure import (
    CHUNK,
    NOTE,
    Columns,
    Encoded,
    Loaded,
    Metadata,
    Segment,
    Sink,
    choose,
    flatten,
    refusal,
    unflatten,
)

pa = arrow.import_pyarrow()


class Table(Protocol):
    """An open file. Its methods raise ValueError, or an error of pyarrow's, if it is damaged."""

    schema: Any
    rows: int

    def list_width(self, name: str) -> int:
        """The length of the first row of a plain list. ``chunks`` checks the others."""

    def chunks(self, name: str, list_width: int) -> Iterator[Array]:
        """A column's values, in their logical order."""


@contextmanager
def _explained(what: str) -> Iterator[None]:
    """Turn any error of reading into one of ours that says what was being read."""
    try:
        yield
    except TensorlibError as error:
        raise type(error)(f"{what}: {error}") from None
    except (pa.ArrowException, OSError, ValueError, LookupError, OverflowError) as error:
        if str(error).endswith("had size=0"):  # how older pyarrow reads a null fixed-size list
            raise InvalidInput(f"{what}: {arrow.NULLS}") from None
        raise InvalidInput(f"{what} is truncated or damaged: {quoted(str(error))}") from None


def read(open_table: Callable[[], Table], what: str, columns: Columns) -> Loaded:
    with _explained(what):
        table = open_table()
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
    return unflatten({name: _stream(table, name) for name in names}, texts, columns)


def _stream(table: Table, name: str) -> Stream:
    what, kind = f"column {quoted(name)}", table.schema.field(name).type
    with _explained(what):
        width = table.list_width(name) if arrow.is_plain_list(kind) else 0
    dtype, physical, axes = arrow.row_format(kind, width)

    def chunks() -> Iterator[Array]:
        with _explained(what):
            yield from table.chunks(name, width)

    shape = checked_shape([(table.rows, *physical)[axis] for axis in axes])
    return Stream(dtype, shape, chunks)


def write(
    value: Any, metadata: Metadata, new_writer: Callable[..., Any], copy: bool | None = None
) -> Encoded:
    """``new_writer`` makes one of pyarrow's writers from a file and a schema."""
    arrays, texts = flatten(value, metadata)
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
    step = max(1, CHUNK // sum(math.prod(a.shape[1:]) * a.itemsize for a in arrays.values()))

    def segments() -> Iterator[Segment]:
        sink = Sink()
        with new_writer(sink, schema) as writer:
            for first in range(0, min(lengths), step):
                columns = [arrow.export(a[first : first + step], copy) for a in arrays.values()]
                writer.write_batch(pa.record_batch(columns, schema=schema))
                yield b"".join(sink.take())
        yield b"".join(sink.take())

    return Encoded(segments(), None)
