"""Facts about a stored object, from its header alone."""

from typing import Any

import msgspec

from .._core.handle import Handle
from .._core.index import Shape
from .._core.manifest import decode_metadata, dotted
from .._core.nodes import TensorNode, root
from .._core.objectfile import EVICTABLE, MUTABLE, SPILLED, Header


class Info(msgspec.Struct, frozen=True):
    """What is stored under a name. ``dtype`` and ``shape`` are None for a bundle."""

    name: str
    version: int
    dtype: str | None
    shape: Shape | None
    nbytes: int
    members: list[str] | None  # the dotted paths of a bundle's tensors
    metadata: dict[str, Any]
    handle: Handle
    created: float  # Unix time
    expires: float | None
    evictable: bool
    mutable: bool
    spilled: bool
    held: bool | None  # whether any process has it open; None if the service cannot say

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON values, with the handle as its text."""
        return msgspec.structs.asdict(self) | {"handle": str(self.handle)}


def describe(header: Header, handle: Handle, held: bool | None) -> Info:
    manifest = header.decode()
    node = root(manifest)
    entry = node.entry if isinstance(node, TensorNode) else None
    return Info(
        name=handle.name or "",
        version=header.version,
        dtype=entry.dtype if entry else None,
        shape=entry.shape if entry else None,
        nbytes=node.nbytes,
        members=None if entry else [dotted(each.path) for each in node.tensors()],
        metadata=decode_metadata(manifest.metadata),
        handle=handle,
        created=header.created,
        expires=header.expires or None,
        evictable=bool(header.flags & EVICTABLE),
        mutable=bool(header.flags & MUTABLE),
        spilled=bool(header.flags & SPILLED),
        held=held,
    )
