"""Bundle: a nested mapping of tensors and plain values over one piece of memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np

from ._core.dtype import Array, check_axes, numpy_dtype
from ._core.errors import CopyRequired, NotFound, UnsupportedType
from ._core.manifest import (
    Manifest,
    Path,
    decode_metadata,
    descend,
    dotted,
    members,
    path_key,
    restore_state_dicts,
    unpack_tree,
)
from ._core.text import format_size, quoted
from ._dlpack import aligned_copy
from ._tensor import EXPORTERS, Source, Sourced, Tensor, as_buffer, make_tensor


class Contents(Source):
    """Memory that a manifest describes. The data begins ``start`` bytes into it."""

    __slots__ = ("manifest", "start")
    memory: Array
    manifest: Manifest
    start: int

    @property
    def metadata(self) -> dict[str, Any]:
        return decode_metadata(self.manifest.metadata)

    def tensor(self, member: int) -> Tensor:
        entry = self.manifest.entries[member]
        dtype = numpy_dtype(entry.dtype)
        return make_tensor(self, member, self.start + entry.offset, dtype, entry.layout)

    def arrays(self) -> Callable[[int], Array]:
        """A function that gives ``tensor(member).numpy()``, in a third of the time."""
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

    def value(self, node: Any, path: Path = ()) -> Any:
        if type(node) is int:
            return self.tensor(node)
        if type(node) is dict:
            return make_bundle(self, path)
        if type(node) is list:
            return [self.value(item, (*path, i)) for i, item in enumerate(node)]
        return unpack_tree(node, self.tensor)


class Bundle(Sourced, Mapping[Any, Any]):
    """A read-only mapping, in its stored order, of Tensors, Bundles, lists and plain values.

    Any tensor or array taken from it keeps the whole bundle's memory alive.
    """

    __slots__ = ("_loaded", "_path")
    _loaded: tuple[Contents, dict[Any, Any]] | None
    _path: Path

    __hash__ = object.__hash__

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise UnsupportedType("make a Bundle by giving a dict to Store.put or Store.share")

    def _open(self) -> tuple[Contents, dict[Any, Any]]:
        if self._loaded is None:
            contents = self._source.load(self)._source
            self._loaded = contents, descend(contents.manifest.tree, self._path)
        return self._loaded

    def __getitem__(self, key: Any) -> Any:
        contents, tree = self._open()
        if key not in tree:
            raise NotFound(f"the bundle has no member {quoted(key)}; it has {quoted(list(tree))}")
        return contents.value(tree[key], (*self._path, key))

    def __setitem__(self, key: Any, value: Any) -> None:
        # ``bundle[key] += 1`` ends here, once it has changed the values.
        found = (
            self[key] if isinstance(value, Tensor) and value._source is self._open()[0] else None
        )
        if not (isinstance(found, Tensor) and found.handle == value.handle):
            raise UnsupportedType(
                "a bundle's members cannot be replaced; put a new version, or write to a mutable "
                "one with bundle[key][...] = value"
            )

    def __eq__(self, other: object) -> bool:
        """By the members, as for a dict of arrays: NumPy raises where that is ambiguous."""
        return self is other or Mapping.__eq__(self, other)

    def __array__(self, *args: object, **options: object) -> Array:
        # NumPy would make an array of the keys.
        raise UnsupportedType("a bundle is not one array; take a member, or call .numpy()")

    def __contains__(self, key: object) -> bool:
        return key in self._open()[1]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._open()[1])

    def __len__(self) -> int:
        return len(self._open()[1])

    @property
    def nbytes(self) -> int:
        """The bytes of its tensors. Tied ones count once."""
        contents, tree = self._open()
        return tensor_bytes(contents.manifest, tree)

    @property
    def _metadata(self) -> dict[str, Any]:
        """As on the state dict that was stored, so that storing this bundle keeps it."""
        encoded = self._open()[0].manifest.module_metadata.get(path_key(self._path))
        if encoded is None:
            raise AttributeError("this bundle was not stored from a state dict")
        return decode_metadata(encoded)

    def latest(self) -> Bundle:
        """This bundle if its version is still current, else the newest one."""
        latest: Bundle = self._source.latest(self)
        return latest

    def numpy(self, copy: bool | None = None) -> dict[Any, Any]:
        """The nested dict, with an array for each tensor."""
        if copy:
            return self._convert(lambda array, _: aligned_copy(array), copy)
        contents, tree = self._open()
        arrays: dict[Any, Any] = unpack_tree(tree, contents.arrays())
        return arrays

    def torch(self, copy: bool | None = None) -> dict[Any, Any]:
        """The nested dict for ``load_state_dict``, with its ties and its ``_metadata``."""
        return self._with_metadata(self._convert(EXPORTERS["torch"], copy))

    def jax(self, copy: bool | None = None) -> dict[Any, Any]:
        return self._convert(EXPORTERS["jax"], copy)

    def tensorflow(self, copy: bool | None = None) -> dict[Any, Any]:
        return self._convert(EXPORTERS["tensorflow"], copy)

    def arrow(self, copy: bool | None = None) -> dict[Any, Any]:
        """The nested dict of pyarrow arrays; ``pyarrow.table`` takes one of equal columns."""
        return self._convert(EXPORTERS["arrow"], copy)

    def _convert(
        self, export: Callable[[Array, bool | None], Any], copy: bool | None
    ) -> dict[Any, Any]:
        contents, tree = self._open()
        array = contents.arrays()

        @cache
        def convert(member: int) -> Any:
            try:
                return export(array(member), copy)
            except (CopyRequired, UnsupportedType) as error:
                path = next(path for path, found in members(tree) if found == member)
                raise type(error)(f"member {quoted(dotted(path))}: {error}") from None

        converted: dict[Any, Any] = unpack_tree(tree, convert)
        return converted

    def _with_metadata(self, converted: dict[Any, Any]) -> dict[Any, Any]:
        stored = self._open()[0].manifest.module_metadata
        if stored:
            converted = restore_state_dicts(converted, stored, decode_metadata, self._path)
        return converted

    def __deepcopy__(self, memo: object) -> Any:
        contents, tree = self._open()
        return unpack_tree(tree, cache(lambda member: contents.tensor(member).copy()))

    def __repr__(self) -> str:
        facts = [] if self.name is None else [repr(self.name)]
        facts.append(f"version={self.version}")
        if self._source.memory is not None or self._loaded is not None:
            facts += [f"keys={quoted(list(self), 120)}", format_size(self.nbytes)]
        return f"Bundle({', '.join(facts)})"


def make_bundle(source: Source, path: Path) -> Bundle:
    bundle = object.__new__(Bundle)
    bundle._source = source
    bundle._path = path
    bundle._loaded = None
    return bundle


def to_arrays(value: Any) -> Any:
    """What a file is written from: a value's `.numpy()`, with the `_metadata` of state dicts."""
    if isinstance(value, Bundle):
        return value._with_metadata(value.numpy())
    return value.numpy() if isinstance(value, Tensor) else value


def tensor_bytes(manifest: Manifest, tree: Any) -> int:
    entries = (manifest.entries[member] for _, member in members(tree))
    return sum(nbytes for _, nbytes in {(entry.offset, entry.nbytes) for entry in entries})
