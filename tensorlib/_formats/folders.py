"""A folder of Parquet or Arrow shards as one table, and the folders of `save_to_disk`.

A folder at a URL is a `urls.Remote`, so use no more of `Path` here than that has.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar

import msgspec

from .._core import limits
from .._core.columns import type_name
from .._core.dtype import import_pyarrow
from .._core.errors import InvalidInput, UnsupportedType
from .._core.rowreaders import encoding_of
from .._core.text import quoted, warn
from . import ipc, parquet, shards, table_note, tables
from .registry import FORMATS, HEAD_BYTES, detect
from .structure import NOTE, Loaded, ReadOptions

pa = import_pyarrow()

T = TypeVar("T")

_SOURCES: dict[str, Any] = {"parquet": parquet.Parquet, "arrow": ipc.Arrow, "arrows": ipc.Arrow}
_SUFFIXES = {".parq", *(suffix for name in _SOURCES for suffix in FORMATS[name].suffixes)}
_NUMBERED = re.compile(r"(.+)-[0-9]+-of-([0-9]{1,9})\b.*")  # as in train-00000-of-00004.parquet


class _DataFile(msgspec.Struct):
    filename: str


class _State(msgspec.Struct):
    files: list[_DataFile] = msgspec.field(name="_data_files")
    indices: Any = msgspec.field(name="_indices_data_files", default=None)


class _Splits(msgspec.Struct):
    splits: list[str]


def read(folder: Path, options: ReadOptions) -> Loaded:
    if (splits := _listing(folder / "dataset_dict.json", _Splits)) is None:
        return _read_table(folder, options)
    found = {}
    for name in _plain(splits.splits):
        try:
            found[name] = _read_table(folder / name, options)[0]
        except (InvalidInput, UnsupportedType, FileNotFoundError) as error:
            raise InvalidInput(f"split {quoted(name)}: {error}") from None
    return found, {}


def _read_table(folder: Path, options: ReadOptions) -> Loaded:
    # Only the files that it lists, as `datasets` keeps its caches in the same folder.
    state = _listing(folder / "state.json", _State)
    if state and state.indices:
        raise UnsupportedType("its rows have an order of their own; put load_from_disk(folder)")
    names = _plain([each.filename for each in state.files]) if state else _shards_in(folder)
    if not names:
        raise InvalidInput(
            "it is a folder without Parquet or Arrow files, or one safetensors file or index; "
            "name a file"
        )
    return tables.read(partial(_Shards, folder, names, options), "the folder", options)


def _listing(path: Path, kind: type[T]) -> T | None:
    """None if there is no such file, or if it is another program's."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        text = file.read(limits.JSON_BYTES)
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.ValidationError:
        return None
    except (ValueError, msgspec.DecodeError, RecursionError):
        raise InvalidInput(f"its {path.name} is truncated or damaged; save it again") from None


def _plain(names: list[str]) -> list[str]:
    for name in names:
        if not shards.is_plain_name(name):
            raise InvalidInput(f"it lists {quoted(name)}, which is not a name in the folder")
    return names


def _is_shard(path: Path) -> bool:
    """Hive and Impala give theirs no suffix."""
    if path.suffix or not path.is_file():
        return path.suffix.lower() in _SUFFIXES and not path.is_dir()
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def _visible(folder: Path) -> list[Path]:
    """As for pyarrow, which leaves out such files as _SUCCESS, _metadata and .part-0.crc."""
    return [path for path in folder.iterdir() if not path.name.startswith(("_", "."))]


def _in_numeric_order(name: str) -> tuple[list[Any], str]:
    parts = re.split("([0-9]+)", name)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], name


def _shards_in(folder: Path) -> list[str]:
    paths = _visible(folder)
    for inner in sorted((path for path in paths if path.is_dir()), key=lambda path: path.name):
        if "=" in inner.name:
            raise UnsupportedType(
                f"it is partitioned into folders such as {quoted(inner.name)}, whose names hold "
                "values; put pyarrow.parquet.read_table(folder), or load one of them"
            )
        if any(map(_is_shard, _visible(inner))):
            raise InvalidInput(f"it has tables in the folder {quoted(inner.name)}; name that one")
    names = sorted((path.name for path in paths if _is_shard(path)), key=_in_numeric_order)
    series = {match.groups() for name in names if (match := _NUMBERED.fullmatch(name))}
    if len(series) > 1:
        found = sorted(f"{stem}-*-of-{count}" for stem, count in series)
        raise InvalidInput(
            f"it has several sets of shards, {quoted(found)}; move each to a folder of its own"
        )
    for _, count in series:
        if len(names) < int(count):
            warn(f"{quoted(str(folder))} has only {len(names)} of its {int(count)} shards")
    return names


class _File:
    """Opened for each pass, as there may be more shards than a process can have open."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._identity: object = None

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        if not self._path.is_file():
            raise InvalidInput("it is missing, or is not a regular file")
        with self._path.open("rb") as file:
            status = os.fstat(file.fileno())
            identity = status.st_ino, status.st_size, status.st_mtime_ns
            if self._identity not in (None, identity):  # what was checked would no longer hold
                raise InvalidInput("it changed while it was being read; load it again")
            self._identity = identity
            yield file


class _Shards:
    """Files with the same columns, as one `tables.Source`."""

    def __init__(self, folder: Path, names: list[str], options: ReadOptions) -> None:
        self._sources: dict[str, tables.Source] = {}
        for name in names:
            with tables.explained("shard", name):
                opener = _File(folder / name).open
                with opener() as file:
                    kind = detect(file.read(HEAD_BYTES))
                if kind not in _SOURCES:
                    raise UnsupportedType(f"it is {kind}, and not Parquet or Arrow")
                self._sources[name] = _SOURCES[kind](opener, options)
        self._current = first = self._sources[names[0]]
        self.rows = sum(source.rows for source in self._sources.values())
        self.adds_index = first.adds_index
        self.schema = first.schema
        for name, source in self._sources.items():
            if not source.schema.equals(self.schema) or _marks(source.schema) != _marks(
                self.schema
            ):
                self.schema = _merged(self.schema, source.schema, names[0], name, options)
            if options.columns is None and _tree(source) != _tree(first):
                raise InvalidInput(
                    f"the shards differ: {quoted(names[0])} and {quoted(name)} were saved from "
                    "dicts with other plain values or nesting; choose the columns with columns=, "
                    "or load each file"
                )
        if any(_notes(source) != _notes(first) for source in self._sources.values()):
            # Each describes its own shard, with categories that the others may lack.
            metadata = dict(self.schema.metadata or {})
            metadata.pop(table_note.KEY, None)
            self.schema = self.schema.with_metadata(metadata)

    def touched(self, nbytes: int) -> None:
        self._current.touched(nbytes)

    def chunks(self, wanted: set[int]) -> Iterator[tuple[int, Any]]:
        for name, source in self._sources.items():
            self._current, is_same = source, source.schema.names == self.schema.names
            find = source.schema.get_field_index
            ours = {i if is_same else find(self.schema.field(i).name): i for i in wanted}
            theirs = set(ours)
            with tables.explained("shard", name):
                for position, chunk in source.chunks(theirs):
                    i = ours[position]
                    yield i, table_note.converted(chunk, self.schema.field(i).type)
                    del chunk
                    if i not in wanted:
                        theirs.discard(position)


def _notes(source: tables.Source) -> Any:
    return (source.schema.metadata or {}).get(table_note.KEY)


def _tree(source: tables.Source) -> bytes:
    """The last part of a saved dict's note, which has what is not in its columns."""
    note: bytes = (source.schema.metadata or {}).get(NOTE.encode(), b"")
    _, found, tree = note.rpartition(b'"tree": ')
    return found and tree


def _marks(fields: Any) -> list[str | None]:
    """To Arrow, records and arrays of the dtypes that it lacks are all just bytes."""
    return [type_name(field) if encoding_of(field) else None for field in fields]


def _merged(ours: Any, theirs: Any, first: str, name: str, options: ReadOptions) -> Any:
    """Shards may differ only in ways that change no value, such as in the order of columns."""
    wanted = {*ours.names, *theirs.names} if options.columns is None else set(options.columns)
    remedy = "choose the columns that they share with columns=, or convert the shards"
    fields = []
    for column in sorted(wanted & ({*ours.names} ^ {*theirs.names})):
        has, lacks = (first, name) if column in ours.names else (name, first)
        raise InvalidInput(
            f"the shards differ: {quoted(has)} has the column {quoted(column)}, and "
            f"{quoted(lacks)} does not; {remedy}"
        )
    for field in ours:
        found = theirs.get_all_field_indices(field.name)
        merged = _merged_field(field, theirs.field(found[0])) if len(found) == 1 else None
        if merged is not None:
            fields.append(merged)
        elif field.name in wanted:
            raise InvalidInput(
                f"the shards differ: column {quoted(field.name)} is {quoted(type_name(field))} in "
                f"{quoted(first)} and {quoted(type_name(theirs.field(found[-1])))} in "
                f"{quoted(name)}; {remedy}"
            )
    return pa.schema(fields, ours.metadata)


def _merged_field(ours: Any, theirs: Any) -> Any:
    """A shard with only nulls has no type for them, and one with few categories narrow codes."""
    kinds = ours.type, theirs.type
    if pa.null() in kinds:
        return (theirs if ours.type == pa.null() else ours).with_nullable(True)
    if _marks([ours]) != _marks([theirs]):
        return None
    are_codes = (
        all(map(pa.types.is_dictionary, kinds)) and kinds[0].value_type == kinds[1].value_type
    )
    schemas = [pa.schema([ours]), pa.schema([theirs])]
    try:
        how = "permissive" if are_codes else "default"
        return pa.unify_schemas(schemas, promote_options=how).field(0)
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        return None
