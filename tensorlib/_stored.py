"""An object file as the memory behind tensors."""

import os
from typing import Any

import numpy as np

from ._bundle import Contents
from ._core import mapping
from ._core.directory import Directory
from ._core.errors import InvalidInput, LimitExceeded, NotFound
from ._core.handle import Handle
from ._core.layout import Layout, fields
from ._core.manifest import Manifest, descend
from ._core.objectfile import MUTABLE, Header
from ._core.objectfile import handle_of as handle_of
from ._tensor import Tensor, make_tensor

# Near the kernel's limit on mappings, files up to this size are read instead.
_READ_INSTEAD = 4 * mapping.PAGE


class Stored(Contents):
    """One mapping of one object. It keeps no descriptor: the mapping is what holds the file."""

    __slots__ = ("directory", "header", "mapping")

    def __init__(
        self, directory: Directory, fd: int, header: Header, size: int, writable: bool = False
    ) -> None:
        self.directory = directory
        self.header = header
        self.manifest = header.decode()
        self.start = header.data_start
        self.mapping: mapping.Mapping | None = None
        if not mapping.nearly_exhausted():
            self.mapping = mapping.Mapping(
                fd, size, shared=writable, copy_on_write=directory.copy_on_write
            )
            self.memory = self.mapping.array(writable=writable)
        elif size <= _READ_INSTEAD and not writable and not header.flags & MUTABLE:
            self.memory = np.frombuffer(bytearray(os.pread(fd, size, 0)), np.uint8)
            self.memory.flags.writeable = False
        else:
            raise LimitExceeded(
                f"this process holds {len(mapping.Mapping.live)} tensors, close to the kernel's "
                "limit on mappings (vm.max_map_count); put many tensors in one bundle"
            )

    @property
    def copy_on_write(self) -> bool:  # type: ignore[override]
        return self.directory.copy_on_write

    @property
    def name(self) -> str | None:
        return self.header.name.decode(errors="replace") or None

    @property
    def version(self) -> int | None:
        return self.header.version or None

    def whole(self) -> Handle:
        origin = self.manifest.origin or self.directory.origin()
        return handle_of(self.directory.path, self.header, origin)

    def handle(self, value: Any) -> Handle:
        return narrow(self.whole(), value, self.manifest)

    def select(self, handle: Handle) -> Any:
        """The part of this object that a handle names."""
        member, layout = locate(handle, self.manifest)
        if member is None:
            return self.value({}, handle._path)
        whole = self.tensor(member)
        return make_tensor(self, member, whole._start, whole.dtype, layout)


def with_view(whole: Handle, member: int, layout: Layout, manifest: Manifest | None) -> Handle:
    """The handle of one view of one tensor. A whole tensor needs no layout in it."""
    base = (whole.store, whole.id, whole.name, whole.version, whole.origin)
    if manifest is None or layout != manifest.entries[member].layout:
        return Handle(*base, (), member, fields(layout))
    return Handle(*base, (), member if manifest.is_bundle else None)


def narrow(whole: Handle, value: Any, manifest: Manifest | None) -> Handle:
    """The handle of a Tensor or Bundle within the object that ``whole`` names."""
    if isinstance(value, Tensor):
        return with_view(whole, value._member, value.layout, manifest)
    return Handle(whole.store, whole.id, whole.name, whole.version, whole.origin, value._path)


def locate(handle: Handle, manifest: Manifest) -> tuple[int | None, Layout]:
    """The tensor that a handle names, with its checked layout; None for a bundle."""
    member = handle._member
    if member is None:
        node = descend(manifest.tree, handle._path)
        if type(node) is dict:
            return None, Layout(())
        member = node if type(node) is int else len(manifest.entries)
    if member >= len(manifest.entries):
        raise NotFound("the handle names a member that the object does not have")
    entry = manifest.entries[member]
    if handle._view is None:
        return member, entry.layout
    try:
        layout = Layout(*handle._view)
        layout.check(entry.nbytes, entry.itemsize)
    except InvalidInput as error:
        raise InvalidInput(f"the handle's view does not fit its tensor: {error}") from None
    return member, layout
