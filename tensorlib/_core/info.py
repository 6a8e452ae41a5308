"""Facts about a stored object, from its header alone."""

from typing import Any

import msgspec

from .handle import Handle
from .index import Shape
from .links import needs_of
from .manifest import decode_metadata, dotted
from .nodes import BundleNode, ColumnNode, Selected, TensorNode, root
from .objectfile import EVICTABLE, LINK, MUTABLE, SPILLED, Header, handle_of


class Info(msgspec.Struct, frozen=True):
    """What is stored under a name, as `Store.info` reports it. It holds nothing.

    Attributes:
        name: The name.
        version: Its current version.
        dtype: The name of a tensor's dtype, `column<TYPE>` or `pickled<CLASS>`; `None` for a
            bundle.
        shape: A tensor's shape, or a column's length as a tuple; otherwise `None`.
        nbytes: The size of the data. Tied tensors count once.
        members: The dotted paths of a bundle's tensors, columns and pickled objects; otherwise
            `None`.
        metadata: The JSON values that were put with it.
        handle: The handle of this version.
        created: When it was put, in Unix time.
        expires: When its `ttl` ends, in Unix time; `None` if it has none.
        evictable: Whether the store may drop it to make room.
        mutable: Whether it can be opened for writing.
        spilled: Whether its data is on disk for now.
        held: Whether any process has it open; `None` if the service cannot say.
        link: Whether its bytes are in other objects, as after `link`, `update` or `rename`.
        keeps: The size of those objects, all of which a link keeps in memory; otherwise 0.
    """

    name: str
    version: int
    dtype: str | None
    shape: Shape | None
    nbytes: int
    members: list[str] | None
    metadata: dict[str, Any]
    handle: Handle
    created: float
    expires: float | None
    evictable: bool
    mutable: bool
    spilled: bool
    held: bool | None
    link: bool = False
    keeps: int = 0

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON values, with the handle as its text."""
        return msgspec.structs.asdict(self) | {"handle": str(self.handle)}


def dtype_and_shape(node: Selected) -> tuple[str | None, Shape | None]:
    if isinstance(node, TensorNode):
        return node.entry.dtype, node.layout.shape
    if isinstance(node, ColumnNode):
        return node.dtype, (len(node.rows),)
    return None if isinstance(node, BundleNode) else node.dtype, None


def kept_by(header: Header) -> int:
    return sum(base.size for base in needs_of(header.manifest)[0]) if header.flags & LINK else 0


def describe(store: str, header: Header, origin: str | None, held: bool | None) -> Info:
    manifest, handle = header.decode(), handle_of(store, header, origin)
    node = root(manifest)
    dtype, shape = dtype_and_shape(node)
    members = None if dtype else [dotted(each.path) for each in node.members()]
    return Info(
        name=handle.name or "",
        version=header.version,
        dtype=dtype,
        shape=shape,
        nbytes=node.nbytes,
        members=members,
        metadata=decode_metadata(manifest.metadata),
        handle=handle,
        created=header.created,
        expires=header.expires or None,
        evictable=bool(header.flags & EVICTABLE),
        mutable=bool(header.flags & MUTABLE),
        spilled=bool(header.flags & SPILLED),
        held=held,
        link=bool(header.flags & LINK),
        keeps=kept_by(header),
    )
