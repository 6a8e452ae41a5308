"""Messages: what goes into a slot, and the value that comes out of one."""

import os
import struct
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import pairwise
from operator import attrgetter
from types import NoneType
from typing import Any, TypeAlias

import msgspec
import numpy as np

from ..._bundle import make_bundle
from ..._core import limits, mapping, ring
from ..._core.control import fork_lock
from ..._core.dtype import KINDS, Array, DType, numpy_dtype
from ..._core.errors import Damaged, InvalidInput, LimitExceeded
from ..._core.fill import flat_bytes
from ..._core.handle import Handle, Place
from ..._core.index import Shape
from ..._core.layout import Layout
from ..._core.manifest import (
    Entry,
    Manifest,
    decode_manifest,
    encode_metadata,
    format_of,
    pack_integer,
)
from ..._core.memory import address_of, aligned_bytes
from ..._core.native import native
from ..._core.nodes import BundleNode
from ..._core.objectfile import Header
from ..._core.payload import Payload
from ..._core.ring import FILE_HEADER_BYTES, INLINE_BYTES, Area
from ..._ingest import pack_manifest, plan
from ..._source import Sourced
from ..._stored import Stored
from ..._tensor import make_tensor
from .member import Locked, Member

_CACHED_BYTES = 4 * limits.KIB
_FLAT_MEMBERS = 64
_owns_memory = attrgetter("flags.owndata")


class Form(msgspec.Struct, frozen=True):
    """A decoded manifest. The messages of a stream mostly have the same one."""

    header: Header
    manifest: Manifest
    # If the message is one: as for make_tensor, and then its shape and whether it is column-major.
    tensor: tuple[int, int, DType, Layout, Shape, bool] | None


_header_of = partial(Header, "", 0, b"", created=0.0)


def _decode(packed: bytes, data_size: int) -> Form:
    try:
        manifest = decode_manifest(packed, data_size)
    except InvalidInput as error:
        raise damaged(str(error)) from None
    header, tensor = _header_of(packed, data_size), None
    if type(member := manifest.tree) is int:
        entry = manifest.entries[member]
        dtype = numpy_dtype(entry.dtype)
        tensor = member, entry.offset, dtype, entry.layout, entry.shape, entry.column_major
    else:
        header.format = format_of(manifest.tree)
    return Form(header, manifest, tensor)


_decode_cached = lru_cache(maxsize=256)(_decode)


def form_of(packed: bytes, data_size: int) -> Form:
    return (_decode_cached if len(packed) < _CACHED_BYTES else _decode)(packed, data_size)


def damaged(problem: str) -> Damaged:
    return Damaged(f"a message of the channel cannot be read, and is skipped: {problem}")


class Message(Stored):
    """The memory behind a received value or a loan: a private copy, or a message file."""

    __slots__ = ("header", "manifest", "memory")  # which `_c/messages.c` fills too
    start = 0
    copy_on_write = True

    def __init__(self, form: Form, memory: Array) -> None:
        self.header = form.header
        self.manifest = form.manifest
        self.memory = memory

    def root(self) -> Any:
        if type(tree := self.manifest.tree) is dict:
            return make_bundle(self, (), BundleNode(self.manifest, tree, ()))
        return super().root()

    def handle(self, place: Place) -> Handle:
        raise InvalidInput("a channel's message has no handle; pickle it, or put or share it first")

    def reduce(self, value: Sourced) -> tuple[Any, ...] | None:
        """A view or a member is pickled alone. All else keeps its metadata."""
        place = self.node_at(value.__tensorlib_part__()[1]).place
        if place.view is not None or place.member is not None:
            return None
        return _unpickle, (self.header.manifest, self.memory.copy(), place.path)


def _unpickle(packed: bytes, memory: Array, path: Any) -> Any:
    """Pickles name this function."""
    memory.setflags(write=False)
    return Message(_decode(packed, len(memory)), memory).load(Place(path))


def open_message(packed: bytes, memory: Array, copy_on_write: bool = True) -> Any:
    form = form_of(packed, len(memory))
    source = Message(form, memory)
    if not copy_on_write:
        source.copy_on_write = False
    return make_tensor(source, *form.tensor[:4]) if form.tensor else source.root()


def blank_message(form: Form, copy_on_write: bool) -> tuple[Any, memoryview]:
    """A tensor, and the only way to fill it."""
    memory = aligned_bytes(form.header.data_size)
    target = memory.data
    memory.setflags(False)  # type: ignore[call-arg]
    source = Message(form, memory)
    if not copy_on_write:
        source.copy_on_write = False
    tensor = make_tensor(source, *form.tensor[:4])  # type: ignore[index]
    tensor.numpy()  # which it keeps
    return tensor, target


def read_slot(member: Member, area: Area, slot: int) -> tuple[bytes, Array]:
    """A slot's manifest and data. Neither is checked, as the slot may be changing."""
    words = area.words
    data_size, manifest_size = words[slot + ring.DATA_SIZE], words[slot + ring.MANIFEST_SIZE]
    body = 8 * slot + ring.SLOT_HEADER_BYTES
    if file := words[slot + ring.FILE]:
        return _read_file(member, file, data_size, manifest_size, area.bytes[body:])
    if data_size + manifest_size > INLINE_BYTES:
        raise damaged("it is larger than its slot")
    end = body + data_size
    memory = aligned_bytes(data_size)
    memory.data[:] = area.bytes[body:end]
    memory.setflags(False)  # type: ignore[call-arg]  # read-only; a keyword takes twice as long
    return area.bytes[end : end + manifest_size].tobytes(), memory


def _read_file(
    member: Member, file: int, data_size: int, manifest_size: int, body: memoryview
) -> tuple[bytes, Array]:
    if mapping.nearly_exhausted():
        raise LimitExceeded(
            "this process is close to the kernel's limit on mappings (vm.max_map_count); "
            "let go of some messages"
        )
    is_beside = manifest_size > INLINE_BYTES
    end = FILE_HEADER_BYTES + data_size
    with fork_lock:
        fd = open_held(member, file)
        try:
            size = os.fstat(fd).st_size
            if manifest_size > limits.HEADER_BYTES or size < end + manifest_size * is_beside:
                raise damaged("it is larger than its file")
            mapped = mapping.Mapping(fd, size, copy_on_write=member.link.directory.copy_on_write)
        finally:
            os.close(fd)
    memory = mapped.array(writable=False)
    packed = (memory[end:].data if is_beside else body)[:manifest_size].tobytes()
    return packed, memory[FILE_HEADER_BYTES:end]


def open_held(member: Member, file: int) -> int:
    """A new descriptor of a message file. Nobody reuses the file while that is mapped."""
    name = ring.file_name(member.ring.id, "message", file)
    try:
        fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=member.folder)
    except FileNotFoundError:
        raise damaged("its file was removed") from None
    try:
        if not ring.try_lock(fd, ring.SHARED):
            raise Locked
    except BaseException:
        os.close(fd)
        raise
    return fd


# Sending. Arrays, and flat dicts of arrays and numbers, get the manifest that `plan` would give
# them, but from what is remembered of their shapes.

Small: TypeAlias = tuple[int, bytes, bytes]  # the size of the data, the data and the manifest


class _Places(msgspec.Struct, frozen=True):
    """Where some arrays go in a message."""

    entries: list[Entry]
    size: int
    join: Callable[..., bytes] | None  # from their bytes to the data, if that fits a slot
    manifest: bytes  # of the first array alone, with no metadata


@lru_cache(maxsize=256)
def _name_of(dtype: DType) -> str | None:
    """None unless the bytes of such an array are those of a tensor."""
    return dtype.name if dtype.name in KINDS and dtype.isnative and not dtype.names else None


@lru_cache(maxsize=256)
def _places(*arrays: tuple[DType, Shape, bool]) -> _Places | None:
    """Each array is its dtype, its shape and whether it is column-major. None if one is unusual."""
    entries, size = [], 0
    for dtype, shape, column_major in arrays:
        if (name := _name_of(dtype)) is None:
            return None
        entries.append(entry := Entry(name, shape, (size + 63) & -64, column_major))
        size = entry.offset + entry.nbytes
    join = None
    if size <= INLINE_BYTES:
        spans = pairwise([*(entry.offset for entry in entries), size])
        join = struct.Struct("".join(f"{end - start}s" for start, end in spans)).pack
    return _Places(entries, size, join, pack_manifest(Manifest(entries[:1]), size))


@lru_cache(maxsize=256)
def plain_slot(dtype: DType, shape: Shape, column_major: bool) -> tuple[int, bytes, bytes] | None:
    """An array's slot, after the number: its size, and what comes before and after the data."""
    places = _places((dtype, shape, column_major))
    if not places or places.size + len(places.manifest) > INLINE_BYTES or not ring.IS_ORDERED:
        return None
    before = struct.pack("3Q32x", 0, places.size, len(places.manifest))
    return len(before) + places.size + len(places.manifest), before, places.manifest


def encode(value: Any, metadata: Any) -> Small | Payload:
    """A value's bytes if it fits a slot, and else its payload."""
    if type(value) is np.ndarray:
        if places := _places((value.dtype, value.shape, value.flags.fnc)):
            manifest = places.manifest
            if metadata is not None:
                described = Manifest(places.entries, 0, encode_metadata(metadata))
                manifest = pack_manifest(described, places.size)
            if places.size + len(manifest) <= INLINE_BYTES:
                return places.size, value.tobytes("A"), manifest
            return Payload(manifest, places.size, [(places.entries[0], value)])
    elif type(value) is dict and (encoded := _encode_flat(value, metadata)):
        return encoded
    return _encode_planned(plan(value, metadata))


def _encode_flat(value: dict[Any, Any], metadata: Any) -> Small | Payload | None:
    if len(value) > _FLAT_MEMBERS:
        return None
    arrays: list[Array] = []
    tree, forms = value.copy(), []
    for key, item in tree.items():  # of the copy, as another thread may change the value
        kind = type(item)
        if type(key) is not str:
            return None
        if kind is np.ndarray:
            tree[key] = len(arrays)
            arrays.append(item)
            forms.append((item.dtype, item.shape, item.flags.fnc))
        elif kind is int:
            tree[key] = pack_integer(item, (key,))
        elif kind not in (float, bool, NoneType) and (kind is not str or len(item) > INLINE_BYTES):
            return None
    if not (places := _places(*forms)) or _may_be_tied(arrays):
        return None
    manifest = pack_manifest(Manifest(places.entries, tree, encode_metadata(metadata)), places.size)
    if places.join and places.size + len(manifest) <= INLINE_BYTES:
        return places.size, places.join(*[array.tobytes("A") for array in arrays]), manifest
    return Payload(manifest, places.size, list(zip(places.entries, arrays, strict=True)))


def _may_be_tied(arrays: list[Array]) -> bool:
    """Addresses are slow to get, and arrays that each own their memory have no need of them."""
    identity = id if all(map(_owns_memory, arrays)) else address_of
    return len(set(map(identity, arrays))) < len(arrays)


def _encode_planned(payload: Payload) -> Small | Payload:
    if payload.data_size + len(payload.manifest) > INLINE_BYTES:
        return payload
    data = bytearray(payload.data_size)
    for entry, part in payload.parts:
        if not isinstance(part, np.ndarray):
            return payload
        flat = flat_bytes(part.T if entry.column_major else part).data
        data[entry.offset : entry.offset + len(flat)] = flat
    return len(data), bytes(data), payload.manifest


if native:
    _unchecked = msgspec.msgpack.Decoder(Manifest).decode
    _given = _name_of, encode_metadata, form_of, _unchecked, _header_of, msgspec.msgpack.Ext
    native.know_messages(Message, Form, Manifest, (*_given, Damaged))
