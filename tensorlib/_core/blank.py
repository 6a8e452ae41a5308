"""Values that are laid out first and filled in place, as drafts and loans are."""

from collections.abc import Mapping
from typing import Any

import msgspec

from . import limits
from .dtype import native, resolve
from .errors import InvalidInput, LimitExceeded, TensorlibError
from .layout import Layout, checked_shape
from .manifest import (
    Entry,
    Manifest,
    decode_manifest,
    decode_metadata,
    encode_metadata,
    measure,
)
from .objectfile import PREFIX_SIZE, Header, data_start, pack_draft
from .payload import Payload, Region
from .text import format_size, quoted, warn

# Before a draft's first tensor, for its header to grow into. With a short header that is still less
# than a page, which a tensor of whole pages needs for its header anyway.
ROOM = (limits.SEAL_METADATA_BYTES + 127) & -64


def regions_of(shape: Any, dtype: object) -> Any:
    """A shape as a `Region`, or a nested dict of `(shape, dtype)` pairs as a dict of them."""
    if not isinstance(shape, Mapping):
        if dtype is None:
            raise InvalidInput("give a shape and a dtype, or a dict of such pairs")
        return _region(shape, dtype)
    if dtype is not None:
        raise InvalidInput("each member of a dict has its own dtype; leave out dtype")
    if any(type(member) is not tuple for member in shape.values()):
        measure(shape, "the dict")  # which may contain itself
    return _members(shape)


def _members(shapes: Mapping[Any, Any]) -> dict[Any, Any]:
    members: dict[Any, Any] = {}
    for key, member in shapes.items():
        if isinstance(member, (tuple, list)) and len(member) == 2:
            try:
                members[key] = _region(*member)
            except TensorlibError as error:
                raise type(error)(f"member {quoted(key)}, as (shape, dtype): {error}") from None
        elif isinstance(member, Mapping):
            members[key] = _members(member)
        else:
            raise InvalidInput(f"member {quoted(key)} must be a pair: (shape, dtype)")
    return members


def _region(shape: Any, dtype: object) -> Region:
    if not isinstance(shape, Layout):
        return Region(native(resolve(dtype)), checked_shape(shape), 0)
    if shape.order == "non-contiguous":
        warn(
            f"a stored tensor is compact, so this one is row-major, and does not have the "
            f"strides {shape.strides}; pass a shape or Layout.column_major(shape), and take a view"
        )
    return Region(native(resolve(dtype)), shape.shape, 0, shape.order == "column-major")


def _moved(entry: Entry, by: int) -> Entry:
    return Entry(entry.dtype, entry.shape, entry.offset + by, entry.column_major)


def _encoded(manifest: Manifest, by: int, metadata: bytes) -> bytes:
    entries = [_moved(entry, by) for entry in manifest.entries]
    changed = msgspec.structs.replace(manifest, entries=entries, metadata=metadata)
    if len(packed := msgspec.msgpack.encode(changed)) > limits.HEADER_BYTES:
        raise LimitExceeded(
            "the keys, shapes and metadata are over the limit of "
            f"{format_size(limits.HEADER_BYTES)}; split the dict, or shorten its keys"
        )
    return packed


def with_room(payload: Payload) -> Payload:
    """The same value, laid out so that `with_metadata` can add to it."""
    manifest = decode_manifest(payload.manifest, payload.data_size)
    parts = [(_moved(entry, ROOM), part) for entry, part in payload.parts]
    return Payload(_encoded(manifest, ROOM, manifest.metadata), payload.data_size + ROOM, parts)


def with_metadata(header: Header, metadata: Mapping[str, Any] | None) -> bytes:
    """All that comes before the first tensor in a draft that has room, with more metadata.

    No tensor moves. The data starts later instead, and their offsets fall by as much.
    """
    manifest, start = header.decode(), header.data_start
    added = decode_metadata(encode_metadata(metadata))
    encoded = encode_metadata(decode_metadata(manifest.metadata) | added)
    if (growth := len(encoded) - len(manifest.metadata)) > limits.SEAL_METADATA_BYTES:
        raise LimitExceeded(
            f"a seal can add {limits.SEAL_METADATA_BYTES} bytes of metadata, and this adds "
            f"{growth}; give it when the draft is created, or update the name after the seal"
        )
    name_size = len(header.name)
    taken = max(0, data_start(name_size, len(_encoded(manifest, 0, encoded))) - start)
    packed = _encoded(manifest, -taken, encoded)
    if (spare := start + taken - PREFIX_SIZE - name_size - len(packed)) >= 64:
        # Shorter than it was, which would start the data too soon. JSON may end in spaces.
        packed = _encoded(manifest, -taken, (encoded or b"{}") + b" " * (spare - 32))
    content = pack_draft(header.name, len(packed), header.data_size - taken) + packed
    return content.ljust(start + ROOM, b"\0")
