"""Where a view of a tensor is in its file, and copying over it."""

import math
import os
from typing import NamedTuple

import numpy as np

from tensorlib._core.dtype import Array, as_bits, check_axes, numpy_dtype
from tensorlib._core.errors import InvalidInput
from tensorlib._core.index import Shape
from tensorlib._core.linking import place_in_file
from tensorlib._core.mapping import Mapping
from tensorlib._core.nodes import BundleNode, TensorNode, root
from tensorlib._core.objectfile import LINK, Header, read_draft, read_header
from tensorlib._core.selection import choose


class Place(NamedTuple):
    dtype: str
    shape: Shape
    offset: int  # this and the strides are in bytes
    strides: list[int]
    base: str | None  # for a link, the id of the object whose file that is

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * numpy_dtype(self.dtype).itemsize

    def array(self, fd: int, *, writable: bool) -> Array:
        mapping = Mapping(fd, os.fstat(fd).st_size, shared=writable, copy_on_write=False)
        memory, dtype = mapping.array(writable=writable), numpy_dtype(self.dtype)
        return as_bits(np.ndarray(self.shape, dtype, memory, self.offset, self.strides))


def _place(header: Header, node: TensorNode) -> Place:
    entry, layout = node.entry, node.layout
    check_axes(len(layout.shape))
    base, start = place_in_file(header, entry)
    place = start + layout.offset * entry.itemsize, [s * entry.itemsize for s in layout.strides]
    return Place(entry.dtype, layout.shape, *place, base.id if header.flags & LINK else None)


def locate(fd: int, member: str | None, index: str | None) -> Place:
    """In a sealed object or a draft. It is a job for a helper if the manifest is long."""
    size = os.fstat(fd).st_size
    header = read_header(fd, size) or read_draft(fd, "", size)
    name, manifest = header.name.decode(errors="replace"), header.decode()
    node = choose(manifest, name, member, None, None, "member=").node
    if isinstance(node, BundleNode):
        raise InvalidInput("a write goes to one tensor, not to a bundle; choose one with member=")
    if not isinstance(node, TensorNode):
        raise InvalidInput("only tensors can be written in place; put a new version instead")
    view = choose(manifest, name, member, index, None, "member=").node
    assert isinstance(view, TensorNode)
    return _place(header, view)


def alone_in(fd: int) -> Place | None:
    """The tensor in a draft, if that is all that it has."""
    header = read_draft(fd, "", os.fstat(fd).st_size)
    node = root(header.decode())
    if not isinstance(node, TensorNode) or node.manifest.metadata:
        return None
    return _place(header, node)


def copy(source: Place, source_fd: int, target: Place, target_fd: int) -> None:
    """Through mappings: pwrite locks the file, so the event loop could not link or chmod it."""
    if target.nbytes:
        np.copyto(target.array(target_fd, writable=True), source.array(source_fd, writable=False))
