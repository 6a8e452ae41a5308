"""Turning a user's value into a payload."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np

from ._convert import large_rows
from ._core import limits
from ._core.dtype import DType, kind_of
from ._core.errors import InvalidInput, LimitExceeded, UnsupportedType
from ._core.index import Shape
from ._core.manifest import (
    Entry,
    Manifest,
    Path,
    dotted,
    encode_metadata,
    measure,
    module_metadata_of,
    pack_tree,
    path_key,
)
from ._core.memory import address_of
from ._core.packing import Packed
from ._core.payload import Part, Payload, Stream
from ._core.specs import encode_spec
from ._core.tables import Table
from ._core.text import format_size, quoted, warn
from ._members import to_member, unpack_table

LeaveOut = Callable[[Any, Path], bool]  # chooses the members in whose place None is stored

_encode = msgspec.msgpack.Encoder().encode
_ARRAY_OF_SIX = b"\x96"  # in MessagePack


def _is_column_major(part: Part) -> bool:
    return part.flags.fnc if isinstance(part, np.ndarray) else part.column_major


def _entry(part: Part, offset: int) -> Entry:
    return Entry(kind_of(part.dtype).name, part.shape, offset, _is_column_major(part))


class _Table:
    """Gives each tensor of a bundle its place, and one place to tensors that are tied."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.parts: list[tuple[Entry, Part]] = []
        self.size = 0
        self._count = 0
        self._positions: dict[Entry, int] = {}
        # Addresses stay unique, as `parts` keeps every array alive.
        self._offsets: dict[object, int] = {}
        self._packed: dict[int, tuple[Any, Any]] = {}  # by id, with the value that keeps it unique

    def add(self, value: Any) -> Any:
        """The value's node in the tree."""
        if value is None:
            return None
        if known := self._packed.get(id(value)):
            return known[1]
        member = to_member(value)
        if not isinstance(member, Packed):
            return self._add_tensor(member)
        data, index = self._add_tensor(member.data), self._add_tensor(member.chunks)
        node = encode_spec(msgspec.structs.replace(member.spec, data=data, index=index))
        self._packed[id(value)] = value, node
        return node

    def _add_tensor(self, part: Part) -> int:
        self._count += 1
        if self._count > limits.MEMBERS:
            raise LimitExceeded(f"a bundle holds at most {limits.MEMBERS} tensors; split it")
        key: object = id(part)
        if isinstance(part, np.ndarray) and part.size:
            extent = part.nbytes if part.flags.forc else (part.shape, part.strides)
            key = (address_of(part), part.dtype, extent)
        known = key in self._offsets
        entry = _entry(part, self._offsets.setdefault(key, (self.size + 63) & -64))
        if not known:
            self.parts.append((entry, part))
            self.size = entry.offset + entry.nbytes
        if entry not in self._positions:
            self._positions[entry] = len(self.entries)
            self.entries.append(entry)
        return self._positions[entry]


def plan(
    value: Any, metadata: Mapping[str, Any] | None = None, leave_out: LeaveOut | None = None
) -> Payload:
    """Lay a value out. Nothing is copied, unless a framework must convert it."""
    encoded = encode_metadata(metadata)
    if type(value) is not np.ndarray or value.dtype.kind not in "biufc":
        value = unpack_table(value)
        if isinstance(value, Mapping):
            return _plan_bundle(value, encoded, leave_out)
        if rows := large_rows(value):  # not stacked first, so a full store refuses them at once
            value = Stream(rows[0].dtype, (len(rows), *rows[0].shape), rows.__iter__)
        if isinstance(value := to_member(value), Packed):
            table = _Table()
            manifest = Manifest(table.entries, table.add(value), encoded)
            return Payload(pack_manifest(manifest, table.size), table.size, table.parts)
    lay_out = _lay_out if encoded else _lay_out_once
    entry, packed, size = lay_out(value.dtype, value.shape, _is_column_major(value), encoded)
    return Payload(packed, size, [(entry, value)])


def _lay_out(
    dtype: DType, shape: Shape, column_major: bool, metadata: bytes
) -> tuple[Entry, bytes, int]:
    entry = Entry(kind_of(dtype).name, shape, 0, column_major)
    return entry, pack_manifest(Manifest([entry], 0, metadata), entry.nbytes), entry.nbytes


_lay_out_once = lru_cache(maxsize=256)(_lay_out)  # as a stream of puts repeats a few shapes


def _plan_bundle(value: Mapping[Any, Any], metadata: bytes, leave_out: LeaveOut | None) -> Payload:
    if measure(value, "the bundle") > limits.HEADER_BYTES:
        raise _header_too_large()
    table = _Table()
    found: dict[Path, Any] = {}
    tables: dict[Path, Table] = {}

    def branch(node: Any, path: Path) -> Any:
        if type(node) is dict:
            return node
        if leave_out and leave_out(node, path):
            return None
        node = unpack_table(node)
        if isinstance(node, Table):
            tables[path] = node
        elif isinstance(node, Mapping) and (versions := module_metadata_of(node)) is not None:
            found[path] = versions
        return node

    tree = pack_tree(value, table.add, branch)
    beside = {path_key(path): [*map(table.add, each.encode())] for path, each in tables.items()}
    manifest = Manifest(table.entries, tree, metadata, tables=beside or None)
    packed = pack_manifest(manifest, table.size)
    if found:
        _add_module_metadata(manifest, found, limits.HEADER_BYTES - len(packed))
        packed = pack_manifest(manifest, table.size)
    return Payload(packed, table.size, table.parts)


def _add_module_metadata(manifest: Manifest, found: dict[Path, Any], room: int) -> None:
    """What cannot be kept is left out with a warning, as the tensors are sound without it."""
    for path, metadata in found.items():
        key = path_key(path)
        room -= len(key.encode()) + 16  # MessagePack's own bytes
        try:
            encoded = encode_metadata(metadata, max(room, 0))
        except (InvalidInput, UnsupportedType) as error:
            owner = f"member {quoted(dotted(path))}" if path else "the state dict"
            warn(
                f"the _metadata of {owner} is not stored, so torch will take it for an old "
                f"checkpoint: {error}"
            )
            if isinstance(error, LimitExceeded):
                return
        else:
            manifest.module_metadata[key] = encoded
            room -= len(encoded)


def pack_manifest(manifest: Manifest, data_size: int) -> bytes:
    if data_size >= 1 << 62:
        raise LimitExceeded("the value has more bytes than this machine can address")
    try:
        packed = _encode(manifest)
    except UnicodeError as error:
        raise InvalidInput(f"a key or string is not valid Unicode: {error}") from None
    if not manifest.tables:  # it ends an item sooner, and so is what release 1 wrote, to the byte
        packed = _ARRAY_OF_SIX + packed[1:-1]
    if len(packed) > limits.HEADER_BYTES:
        raise _header_too_large()
    return packed


def _header_too_large() -> LimitExceeded:
    return LimitExceeded(
        "the keys, shapes and plain values are over the limit of "
        f"{format_size(limits.HEADER_BYTES)}; turn long lists into arrays, or into columns with "
        "tl.column"
    )
