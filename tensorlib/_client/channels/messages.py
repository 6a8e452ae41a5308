"""Messages: what goes into a slot, and the value that comes out of one."""

import os
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ..._core import limits, mapping, ring
from ..._core.control import fork_lock
from ..._core.dtype import Array, DType, numpy_dtype
from ..._core.errors import Damaged, InvalidInput, LimitExceeded
from ..._core.fill import flat_bytes
from ..._core.handle import Handle, Place
from ..._core.layout import Layout
from ..._core.manifest import Manifest, decode_manifest, format_of
from ..._core.objectfile import Header
from ..._core.payload import Payload
from ..._core.ring import FILE_HEADER_BYTES, INLINE_BYTES, Area
from ..._ingest import plan
from ..._source import Sourced
from ..._stored import Stored
from ..._tensor import make_tensor
from .member import Locked, Member

_CACHED_BYTES = 4 * limits.KIB


class Form(NamedTuple):
    """A decoded manifest. The messages of a stream mostly have the same one."""

    header: Header
    manifest: Manifest
    tensor: tuple[int, int, DType, Layout] | None  # if the message is one: as for make_tensor


def _decode(packed: bytes, data_size: int) -> Form:
    try:
        manifest = decode_manifest(packed, data_size)
    except InvalidInput as error:
        raise damaged(str(error)) from None
    header, tensor = Header("", 0, b"", packed, data_size, 0.0), None
    if type(member := manifest.tree) is int:
        entry = manifest.entries[member]
        tensor = member, entry.offset, numpy_dtype(entry.dtype), entry.layout
    else:
        header.format = format_of(manifest.tree)
    return Form(header, manifest, tensor)


_decode_cached = lru_cache(maxsize=256)(_decode)


def damaged(problem: str) -> Damaged:
    return Damaged(f"a message of the channel cannot be read, and is skipped: {problem}")


class Message(Stored):
    """The memory behind a received value or a loan: a private copy, or a message file."""

    start = 0
    copy_on_write = True

    def __init__(self, form: Form, memory: Array) -> None:
        self.header, self.manifest, _ = form
        self.memory = memory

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
    form = (_decode_cached if len(packed) < _CACHED_BYTES else _decode)(packed, len(memory))
    source = Message(form, memory)
    if not copy_on_write:
        source.copy_on_write = False
    return make_tensor(source, *form.tensor) if form.tensor else source.root()


def read_slot(member: Member, area: Area, slot: int) -> tuple[bytes, Array]:
    """A slot's manifest and data. Neither is checked, as the slot may be changing."""
    file, data_size, manifest_size = area.words[slot + ring.FILE : slot + ring.ATTEMPTS]
    body = 8 * slot + ring.SLOT_HEADER_BYTES
    if file:
        return _read_file(member, file, data_size, manifest_size, area.bytes[body:])
    if data_size + manifest_size > INLINE_BYTES:
        raise damaged("it is larger than its slot")
    end = body + data_size
    memory = area.memory[body:end].copy()
    memory.setflags(write=False)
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


# The manifests of plain arrays, by their dtype, shape and strides.
_manifests: dict[tuple[Any, ...], bytes] = {}


def encode(value: Any, metadata: Any) -> tuple[int, bytes, bytes] | Payload:
    """A small value as the size of its data, its data and its manifest; else its payload."""
    is_plain = type(value) is np.ndarray and metadata is None
    if is_plain and (packed := _manifests.get(key := (value.dtype, value.shape, value.strides))):
        return value.nbytes, value.tobytes(), packed
    payload = plan(value, metadata)
    if payload.data_size + len(payload.manifest) > INLINE_BYTES:
        return payload
    data = bytearray(payload.data_size)
    for entry, part in payload.parts:
        if not isinstance(part, np.ndarray):
            return payload
        flat = flat_bytes(part.T if entry.column_major else part).data
        data[entry.offset : entry.offset + len(flat)] = flat
    is_as_given = is_plain and payload.parts[0][1] is value
    if is_as_given and value.dtype.isnative and not value.flags.fnc:
        if len(_manifests) >= 256:
            _manifests.clear()
        _manifests[key] = payload.manifest
    return len(data), bytes(data), payload.manifest
