"""An object file in this process's memory, and NumPy arrays over its tensors."""

import os
from collections.abc import Callable, Mapping
from functools import cached_property, reduce
from operator import getitem
from typing import Any

import numpy as np

from . import mapping
from .bases import LinkMapping
from .columns import ColumnData, column_data
from .directory import Directory
from .dtype import Array, check_axes, numpy_dtype
from .errors import Damaged, LimitExceeded, UnsupportedType
from .manifest import Path, decode_metadata, dotted, path_key, restore_state_dicts, unpack_tree
from .memory import array_at, as_buffer
from .nodes import ColumnNode, Node, PackedNode, TensorNode, node_of
from .objectfile import LINK, MUTABLE, Header
from .specs import ColumnSpec
from .tables import Table
from .text import quoted

# Near the kernel's limit on mappings, files up to this size are read instead.
_READ_INSTEAD = 4 * mapping.PAGE


class MappedObject:
    """One mapping of one object. It keeps no descriptor: the mapping is what holds the file."""

    memory: Array  # the whole file as bytes; the data begins at `start`

    def __init__(
        self,
        directory: Directory,
        fd: int,
        header: Header,
        size: int,
        writable: bool = False,
        open_base: Callable[[str], int] | None = None,
    ) -> None:
        """A writable link needs `open_base`, which gives a writable descriptor for an id."""
        self.directory = directory
        self.header = header
        self.manifest = header.decode()
        self.start = header.data_start
        self.mapping: mapping.Mapping | None = None
        if not mapping.nearly_exhausted():
            if header.flags & LINK:
                assert bool(open_base) == writable
                self.mapping = LinkMapping(directory, fd, header, open_base)
            else:
                self.mapping = mapping.Mapping(
                    fd, size, shared=writable, copy_on_write=directory.copy_on_write
                )
            self.memory = self.mapping.array(writable=writable)
        elif size <= _READ_INSTEAD and not writable and not header.flags & (MUTABLE | LINK):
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
        """What a file is written from: an array, a column's data, or nested dicts of these.

        State dicts have their `_metadata`, and a dict that was a table is a `Table`.
        """
        if isinstance(node, TensorNode):
            start, dtype = self.start + node.entry.offset, numpy_dtype(node.entry.dtype)
            return array_at(self.memory, start, dtype, node.layout)
        if isinstance(node, ColumnNode):
            return self.column(node).slice(node.rows)
        if isinstance(node, PackedNode):
            what = f"member {quoted(dotted(node.path))}" if node.path else "this"
            raise UnsupportedType(
                f"{what} is a pickled object, which only Python can read, with .unpickle(); "
                "no file format holds one, so store its data as arrays or columns"
            )
        value = self.with_metadata(self.unpack(node, self.arrays(), self.numpy), node)
        return self._with_tables(value, node.path) if self.manifest.tables else value

    def _with_tables(self, value: Any, path: Path) -> Any:
        if isinstance(value, dict) and (table := self.as_table(value, path)) is not None:
            return table
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, (dict, list)):
                value[key] = self._with_tables(item, (*path, key))
        return value

    def as_table(self, members: Mapping[Any, Any], path: Path) -> Table | None:
        """The members of the dict at a path, with its schema; None if it was not a table."""
        tables = self.manifest.tables
        if not tables or (nodes := tables.get(path_key(path))) is None:
            return None
        parts = [node_of(self.manifest, raw, path) for raw in nodes]
        if not all(isinstance(part, (TensorNode, ColumnNode)) for part in parts):
            raise Damaged("the table's description cannot be read")
        return Table.decode(members, list(map(self.numpy, parts)))

    def unpack(
        self, node: Node, tensor: Callable[[int], Any], other: Callable[[PackedNode], Any]
    ) -> Any:
        """A bundle as nested dicts. `tensor` takes a position in the table."""
        tree = unpack_tree(node.raw, tensor)
        for member in node.members() if self.header.format > 1 else ():
            if isinstance(member, PackedNode):
                *keys, last = member.path[len(node.path) :]
                reduce(getitem, keys, tree)[last] = other(member)
        return tree

    def parts(self, node: PackedNode) -> tuple[Array, Array]:
        """Its bytes and its index, read-only even in a mutable object."""
        data, index = map(self.arrays(), (node.spec.data, node.spec.index))
        data.flags.writeable = index.flags.writeable = False
        return data, index

    @cached_property
    def _columns(self) -> dict[ColumnSpec, ColumnData]:
        return {}

    def column(self, node: ColumnNode) -> ColumnData:
        """All of its rows. It is kept, as finding a chunk takes longer than reading a row."""
        if (data := self._columns.get(node.spec)) is None:
            data = self._columns[node.spec] = column_data(node.spec, *self.parts(node))
        return data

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

        def linked(member: int) -> Array:
            entry = entries[member]
            if not entry.is_strided:
                return array(member)
            dtype = numpy_dtype(entry.dtype)
            return array_at(memory, start + entry.offset, dtype, entry.layout)

        memory = self.memory
        return linked if self.header.flags & LINK else array
