"""An object file in this process's memory, and NumPy arrays over its tensors."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from . import mapping
from .directory import Directory
from .dtype import Array, check_axes, numpy_dtype
from .errors import LimitExceeded
from .manifest import decode_metadata, restore_state_dicts, unpack_tree
from .memory import array_at, as_buffer
from .nodes import Node, TensorNode
from .objectfile import MUTABLE, Header

# Near the kernel's limit on mappings, files up to this size are read instead.
_READ_INSTEAD = 4 * mapping.PAGE


class MappedObject:
    """One mapping of one object. It keeps no descriptor: the mapping is what holds the file."""

    memory: Array  # the whole file as bytes; the data begins at `start`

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
    def name(self) -> str | None:
        return self.header.name.decode(errors="replace") or None

    @property
    def version(self) -> int | None:
        return self.header.version or None

    @property
    def metadata(self) -> dict[str, Any]:
        return decode_metadata(self.manifest.metadata)

    def numpy(self, node: Node) -> Any:
        """A tensor's array, or a bundle's nested dict of them with the `_metadata` of each."""
        if isinstance(node, TensorNode):
            start, dtype = self.start + node.entry.offset, numpy_dtype(node.entry.dtype)
            return array_at(self.memory, start, dtype, node.layout)
        return self.with_metadata(unpack_tree(node.raw, self.arrays()), node)

    def with_metadata(self, converted: Any, node: Node) -> Any:
        """Give each state dict in what was made from a node its `_metadata`."""
        if stored := self.manifest.module_metadata:
            return restore_state_dicts(converted, stored, decode_metadata, node.path)
        return converted

    def arrays(self) -> Callable[[int], Array]:
        """A function from a position in the table to its array, which spares making a layout."""
        entries, buffer, start = self.manifest.entries, as_buffer(self.memory), self.start

        def array(member: int) -> Array:
            entry = entries[member]
            dtype = numpy_dtype(entry.dtype)
            try:
                if entry.column_major:
                    return np.ndarray(entry.shape, dtype, buffer, start + entry.offset, order="F")
                return np.ndarray(entry.shape, dtype, buffer, start + entry.offset)
            except ValueError:
                check_axes(len(entry.shape))
                raise

        return array
