"""Checking the manifest that an origin sent. A helper process does it for a large one."""

import os

import msgspec

from tensorlib._core import limits
from tensorlib._core.errors import InvalidInput
from tensorlib._core.fill import write_frame
from tensorlib._core.handle import Handle, place_of
from tensorlib._core.manifest import Manifest, decode_manifest, decode_metadata
from tensorlib._core.nodes import TensorNode, root
from tensorlib._core.payload import Payload

from ..work import workers
from .frame import Head


def checked(packed: bytes, head: Head, came_from: str | None, wanted: Handle | None) -> bytes:
    """The manifest for the local copy."""
    manifest = decode_manifest(packed, head.data_size)
    decode_metadata(manifest.metadata)
    if head.is_view and not (wanted and _is_view(manifest, wanted)):
        raise InvalidInput("it is not what the handle names")
    packed = msgspec.msgpack.encode(msgspec.structs.replace(manifest, origin=came_from))
    if len(packed) > limits.HEADER_BYTES:
        raise InvalidInput("its header is too large")
    return packed


def _is_view(manifest: Manifest, wanted: Handle) -> bool:
    place, sent = place_of(wanted), root(manifest)
    if place.member is None or not isinstance(sent, TensorNode) or len(manifest.entries) != 1:
        return False
    return place.view is None or sent.entry.shape == place.view[0]


def write(draft: int, manifest: bytes, name_size: int) -> int:
    """Put a manifest into a draft. Gives the data's start."""
    return write_frame(draft, Payload(manifest, 0, []), name_size)


def check_and_write(
    sent: int, name_size: int, head: Head, came_from: str | None, wanted: Handle | None
) -> int:
    manifest = checked(os.pread(sent, os.fstat(sent).st_size, 0), head, came_from, wanted)
    return write(workers.request_file(len(manifest)), manifest, name_size)
