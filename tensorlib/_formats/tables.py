"""Reading a table, of Arrow or Parquet, with only a few of its chunks in memory at a time.

The store must know every size before it takes any byte, so a file is read twice: first to learn
which columns are tensors and to check and measure the others, and then to copy them. The first
reading can be left out where a caller allows the guess that all columns are tensors.
"""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from operator import itemgetter
from typing import IO, Any, Protocol, TypeAlias

import numpy as np
from msgspec.structs import replace

from .._core import limits
from .._core.chunks import Checker, levels
from .._core.columns import type_name
from .._core.dtype import import_pyarrow
from .._core.errors import InvalidInput, LimitExceeded, TensorlibError, UnsupportedType
from .._core.layout import checked_shape
from .._core.limits import MIB
from .._core.packing import Measure, Packed, pack_array
from .._core.payload import Stream
from .._core.tables import Description, Field, Table, encode_schema, index_names, nulls_are_nan
from .._core.text import format_size, quoted
from .._interop.dense import Dense
from . import structure, table_note
from .structure import NOTE, Loaded, ReadOptions
from .table_note import AsNumpy

pa = import_pyarrow()

# Columns are copied in one pass for each group of this size, which is held in memory. A pass for
# each column would take time that grows with the square of the table's width.
_GROUP_BYTES = 16 * MIB
_SAMPLE_ROWS = 256  # from which the length of a column's lists is guessed
_MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

Opener: TypeAlias = Callable[[], AbstractContextManager[IO[bytes]]]


class Source(Protocol):
    """A file or a folder. It raises ValueError, or an error of pyarrow's, if it is damaged."""

    schema: Any
    rows: int
    adds_index: bool  # whether pandas reads the index along with any columns that are chosen

    def chunks(self, wanted: set[int]) -> Iterator[tuple[int, Any]]:
        """The chunks of the fields at these positions, those of each in order, and always the same.

        A position may leave the set meanwhile, after which its chunks need not come.
        """

    def touched(self, nbytes: int) -> None:
        """Told of the bytes that have been read from the last chunk."""


@contextmanager
def explained(what: str, name: str | None = None) -> Iterator[None]:
    # An extension type that is written in Python may raise a TypeError for what a file says.
    with structure.explained((pa.ArrowException, OverflowError, TypeError), what, name):
        try:
            yield
        except TensorlibError:
            raise
        except MemoryError:
            raise LimitExceeded(
                "decoding a few of its rows takes more memory than is available for that; if "
                "they are really so large, write them to an uncompressed Arrow file"
            ) from None
        except pa.ArrowNotImplementedError as error:
            raise UnsupportedType(f"pyarrow cannot read it: {quoted(str(error))}") from None


class _Column:
    """One member on its way from a field. It has a `form` for as long as it may be an array."""

    def __init__(self, position: int, field: Any, convert: Callable[[Any], Any]) -> None:
        self.position, self.field, self.convert = position, field, convert
        self.form: Dense | AsNumpy | None = None
        self.nbytes = 0  # the least that it is known to take

    def pieces(self, chunk: Any) -> Iterator[Any]:
        chunk = self.convert(chunk)
        return self.form.pieces(chunk) if self.form else iter([chunk])


def _within_memory(nbytes: int) -> None:
    if nbytes > _MEMORY:
        raise LimitExceeded(
            f"it expands to more than this machine's {format_size(_MEMORY)} of memory; choose "
            "some columns with columns="
        )


class _Survey:
    """The first reading. It stops as soon as the columns are known to be too large."""

    def __init__(self, source: Source, columns: list[_Column], options: ReadOptions) -> None:
        self._source, self._columns = source, columns
        self._on_growth = options.on_growth or _within_memory
        self._on_guess = options.on_guess
        self._total = 0

    def _grow(self, column: _Column, nbytes: int) -> None:
        self._total += max(0, nbytes - column.nbytes)
        column.nbytes = max(nbytes, column.nbytes)
        self._on_growth(self._total)

    def _visit(self, columns: list[_Column], take: Callable[[_Column, Any], bool]) -> None:
        """`take` gets each chunk of a column until it gives False."""
        active = _by_position(columns)
        wanted = set(active)
        for position, chunk in self._source.chunks(wanted) if wanted else ():
            for column in [*active[position]]:
                with explained("column", column.field.name):
                    if not take(column, column.convert(chunk)):
                        active[position].remove(column)
            if not active[position]:
                wanted.discard(position)
            if not wanted:
                break
            del chunk  # before the next is decoded

    def run(self) -> dict[_Column, Measure]:
        self._on_growth(self._source.rows)  # even if there is no column
        for column in self._columns:
            self._grow(column, self._source.rows * _least_row_bytes(column))
        rows, values = Counter[_Column](), Counter[_Column]()

        def try_form(column: _Column, chunk: Any) -> bool:
            if column.form and column.form.accepts(chunk):
                rows[column] += len(chunk)
                self._grow(column, _array_bytes(column.form, rows[column]))
            else:
                column.form = None
            return column.form is not None

        def sample(column: _Column, chunk: Any) -> bool:
            return try_form(column, chunk) and rows[column] < _SAMPLE_ROWS

        if self._on_guess and all(isinstance(column.form, Dense) for column in self._columns):
            self._visit(
                [c for c in self._columns if not pa.types.is_primitive(c.field.type)], sample
            )
            forms = [c.form for c in self._columns if c.form and not c.form.has_nulls]
            if len(forms) == len(self._columns):
                self._on_guess()
                for column, form in zip(self._columns, forms, strict=True):
                    self._grow(column, _array_bytes(form, self._source.rows))
                return {}
            rows.clear()
        self._visit([column for column in self._columns if column.form], try_form)
        others = [column for column in self._columns if not column.form]
        join_below = min(MIB, _GROUP_BYTES // max(1, len(others)))
        measures = {column: Measure(column.field, join_below) for column in others}
        checkers = defaultdict[_Column, Checker](Checker)

        def measure(column: _Column, chunk: Any) -> bool:
            checkers[column].check(chunk)
            # Nulls and runs take no room, but whoever reads them takes time for each.
            values[column] += max(map(len, levels(chunk)))
            self._grow(column, values[column])
            measures[column].add(chunk)
            self._grow(column, measures[column].nbytes)
            return True

        self._visit(others, measure)
        return measures


def _by_position(columns: list[_Column]) -> dict[int, list[_Column]]:
    found = defaultdict(list)
    for column in columns:
        found[column.position].append(column)
    return found


def _array_bytes(form: Dense | AsNumpy, rows: int) -> int:
    return math.prod(form.shape(rows)) * form.dtype.itemsize


def _least_row_bytes(column: _Column) -> int:
    return max(1, _array_bytes(column.form, 1) if column.form else 1)


class _Group:
    """Columns that are copied together, and kept until each is asked for."""

    def __init__(self, source: Source, columns: list[_Column], what: str) -> None:
        self._source, self._columns, self._what = source, columns, what
        self._held: dict[_Column, list[Any]] = {}

    def _read(self) -> Iterator[tuple[_Column, Any]]:
        columns = _by_position(self._columns)
        with explained(self._what):
            for position, chunk in self._source.chunks(set(columns)):
                for column in columns[position]:
                    with explained("column", column.field.name):
                        for piece in column.pieces(chunk):
                            # A view would keep a large chunk in memory beside the next.
                            yield column, piece.copy() if column.form else piece
                            self._source.touched(piece.nbytes if column.form else 0)
                            del piece
                del chunk

    def pieces(self, column: _Column) -> Iterator[Any]:
        if len(self._columns) == 1:  # it may be of any size
            yield from map(itemgetter(1), self._read())
            return
        if column not in self._held:
            self._held = {each: [] for each in self._columns}
            for each, piece in self._read():
                self._held[each].append(piece)
        yield from self._held.pop(column)


def _members(
    source: Source, columns: list[_Column], what: str, options: ReadOptions
) -> dict[_Column, Stream | Packed]:
    measures = _Survey(source, columns, options).run()
    members: dict[_Column, Stream | Packed] = {}
    for together in structure.split(columns, lambda column: column.nbytes, _GROUP_BYTES):
        group = _Group(source, together, what)
        for column in together:
            pieces, order, form = partial(group.pieces, column), len(members), column.form
            if form is None:
                members[column] = measures[column].pack(pieces, type_name(column.field), order)
                continue
            shape = checked_shape(form.shape(source.rows))
            if isinstance(form, Dense):
                members[column] = Stream(form.dtype, shape, pieces, False, order)
            else:
                size = _array_bytes(form, source.rows)
                data = Stream(np.dtype(np.uint8), (size,), pieces, False, order)
                members[column] = pack_array(form.dtype, shape, data, False)
    return members


def _positions(schema: Any, wanted: structure.Columns) -> list[int]:
    if len(schema) > limits.MEMBERS:
        raise LimitExceeded(f"the table has more than {limits.MEMBERS} columns; split it")
    counts, positions = Counter(schema.names), {name: i for i, name in enumerate(schema.names)}
    names = list(counts) if wanted is None else structure.choose(counts, wanted)
    for name in names:
        if counts[name] > 1:
            raise InvalidInput(
                f"two columns are named {quoted(name)}; choose others, or rename one"
            )
    return [positions[name] for name in names]


def read(open_source: Callable[[], Source], what: str, options: ReadOptions) -> Loaded:
    with explained(what):
        return _read(open_source(), what, options)


def _read(source: Source, what: str, options: ReadOptions) -> Loaded:
    schema, chosen = source.schema, _positions(source.schema, options.columns)
    note, originals, dictionaries = table_note.read_note(schema)
    index, nan, added = set(index_names(schema)), nulls_are_nan(schema), []
    if source.adds_index or note.frame:
        others = sorted(set(range(len(schema))) - set(chosen))
        added = [i for i in others if schema.field(i).name in index]
    columns, decoded = {}, {}
    for i in chosen + added:
        field, noted = originals[i], note.fields[i] if note.fields else Field(None)
        convert = partial(table_note.converted, kind=field.type, dictionary=dictionaries.get(i))
        column = columns[i] = _Column(i, field, convert)
        if i not in note.columns:
            column.form = Dense.of(field.type, nan[i] or noted.nan_is_null)
        elif numpy := note.columns[i]:
            column.form = AsNumpy.of(numpy, source.rows)
        if noted.hidden and noted.key is not None and pa.types.is_dictionary(field.type):
            decoded[i] = _decoded(column)
    members = _members(source, [*columns.values(), *decoded.values()], what, options)

    flat, keyed, fields, hidden = {}, {}, [], []
    for i, column in columns.items():
        name, member = column.field.name, members[column]
        how = _field(column, note.fields[i] if note.fields else None, name in index)
        if options.columns is not None:
            key = None if i in added else name if how.key is None else how.key
            how = replace(how, key=key, hidden=key is None or i in decoded, in_table=i not in added)
        fields.append(how)
        hidden += [member] * how.hidden
        if how.key is not None:
            flat[name] = keyed[how.key] = members[decoded.get(i, column)]
    # Only our own note: what pandas and others keep there describes their own types.
    kept = dict(schema.metadata or {})
    texts = {NOTE: kept.pop(NOTE.encode()).decode()} if NOTE.encode() in kept else {}
    value, metadata = structure.unflatten(flat, texts, None if options.columns is None else flat)
    if note.is_dict or not _is_flat(value, flat):
        return value, metadata
    ours = {key.encode(errors="replace"): item for key, item in metadata.items()}
    kept = {k: v for k, v in kept.items() if ours.get(k) != v.decode(errors="replace")}
    kept.pop(table_note.KEY, None)
    schema = pa.schema([column.field for column in columns.values()], kept or None)
    description = Description(encode_schema(schema), fields, source.rows, note.frame)
    if len(keyed) < len(flat):
        raise InvalidInput("two of the columns have one key; choose others")
    return Table(keyed, description, hidden), metadata


def _is_flat(value: Any, flat: dict[str, Any]) -> bool:
    """Whether the note left the members as they were."""
    is_alike = type(value) is dict and len(value) == len(flat)
    return is_alike and all(flat.get(key, ...) is member for key, member in value.items())


def _decoded(column: _Column) -> _Column:
    """The tensor that stands beside a frame's categories, if those are numbers."""
    kind = column.field.type.value_type
    values = _Column(
        column.position,
        column.field.with_type(kind),
        lambda chunk: table_note.converted(column.convert(chunk), kind),
    )
    values.form = Dense.of(kind)
    return values


def _field(column: _Column, noted: Field | None, is_index: bool) -> Field:
    if noted is None:
        is_hidden = is_index and not column.form  # release 1 gave a key to those that are tensors
        noted = Field(None if is_hidden else column.field.name, is_hidden)
    return replace(noted, nan_is_null=bool(column.form and column.form.has_nulls))
