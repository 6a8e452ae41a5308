"""Bundle: a nested mapping of tensors and plain values over one piece of memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from functools import cache
from typing import TYPE_CHECKING, Any

from ._column import Column
from ._core.dtype import Array, numpy_dtype
from ._core.errors import CopyRequired, NotFound, TensorlibError, UnsupportedType
from ._core.handle import Path, Place
from ._core.manifest import Entry, decode_metadata, dotted, path_key, unpack_tree
from ._core.native import native
from ._core.nodes import BundleNode, ListNode, Node, PackedNode, node_of
from ._core.tables import Table
from ._core.text import format_size, quoted
from ._interop import arrow, dlpack, jax, tables, tensorflow, torch
from ._lists import Lists, is_long
from ._rows import Rows
from ._source import Source, Sourced
from ._tensor import Tensor, wrap

if TYPE_CHECKING:
    from ._stored import Stored

# The most members that a dict keeps, or a worker's memory would grow over a dict of samples.
_KEPT = 1024


class Bundle(Sourced, Mapping[Any, Any]):
    """A stored dict, such as a state dict: a read-only mapping, in the order that it was put.

    A bundle is one object, so its members are put, replaced and freed together. The bundle keeps
    all of that memory alive, and so does any tensor or array taken from it. Its members cannot be
    replaced, but its tensors can be written to if it is mutable and was shared or taken with
    `writable=True`. It pickles as its handle.

    Example:
        >>> _ = store.put("run", {"model": {"w": np.ones(2)}, "step": 7})
        >>> run = store.get("run")
        >>> list(run), run["step"], run["model"]["w"].shape
        (['model', 'step'], 7, (2,))
    """

    __slots__ = ("_lists", "_members", "_node", "_path", "_rows")
    _members: dict[Any, Any]  # the tensors, columns and dicts that were last taken from it
    _lists: Lists | None  # shared with its inner dicts
    _rows: Rows | None
    _node: BundleNode | None  # None until the first use of one that was unpickled
    _path: Path

    __hash__ = object.__hash__

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise UnsupportedType("make a Bundle by giving a dict to Store.put or Store.share")

    @classmethod
    def _make(
        cls, source: Source, path: Path, node: BundleNode | None, lists: Lists | None = None
    ) -> Bundle:
        self = object.__new__(cls)
        self._source = source
        self._path = path
        self._node = node
        self._lists = lists
        self._members = {}
        self._rows = None
        return self

    def __tensorlib_part__(self) -> tuple[Source, Place]:
        return self._source, Place(self._path)

    def _open(self) -> tuple[Stored, BundleNode]:
        if self._node is None or self._source.memory is None:
            loaded: Bundle = self._source.load(Place(self._path))
            self._source, self._node = loaded._source, loaded._node
            self._lists = self._rows = None
        return self._source, self._node  # type: ignore[return-value]

    def _outline(self) -> tuple[Source, BundleNode]:
        """Enough to name its members, which may still be on another machine."""
        if self._node is None:
            found: Bundle = self._source.outline(Place(self._path))
            self._source, self._node = found._source, found._node
        return self._source, self._node  # type: ignore[return-value]

    def __getitem__(self, key: Any) -> Any:
        """A member: a `Tensor`, `Column`, `Pickled` or `Bundle`, a new list, or a plain value.

        Plain values are numbers, strings, booleans and `None`. A tuple comes back as a list. A type
        checker cannot know which it is, so annotate it: `weight: Tensor = bundle["weight"]`.

        Args:
            key: A string or an integer, as in the dict that was put.

        Raises:
            NotFound: There is no such key. It is also a `KeyError`.
        """
        if (member := self._members.get(key)) is not None:
            return member
        stored, node = self._outline()
        if key not in node.raw:
            raise NotFound(f"the bundle has no member {quoted(key)}; it has {quoted(list(self))}")
        if type(key) not in (str, int):  # such as NumPy's, which no handle can hold
            key = _own_key(node.raw, key)
        member = self._value(stored, node_of(node.manifest, node.raw[key], (*self._path, key)))
        if isinstance(member, Sourced) and stored.memory is not None:
            if len(self._members) >= _KEPT:
                self._members.clear()
            self._members[key] = member
        return member

    def _value(self, stored: Source, member: Node) -> Any:
        if not isinstance(member, (BundleNode, ListNode)):
            return stored.value(member)
        if self._lists is None:
            self._lists = Lists()
        if isinstance(member, BundleNode):
            return self._make(stored, member.path, member, self._lists)
        if member.path not in self._lists and not is_long(member.raw):
            return [self._value(stored, item) for item in member.items()]
        return self._lists.get_or_make(member.path, lambda: stored.value(member))

    @property
    def rows(self) -> Rows:
        """The bundle as a sequence of rows, if its members all have one length."""
        if self._rows is None:
            # Over a bundle of its own, since a cycle would keep the memory until a collection.
            self._rows = Rows(self._make(self._source, self._path, self._node))
        return self._rows

    def __setitem__(self, key: Any, value: Any) -> None:
        # `bundle[key] += 1` ends here, once it has changed the values.
        found = self.get(key)
        if not (
            isinstance(found, Tensor)
            and isinstance(value, Tensor)
            and found.__tensorlib_part__() == value.__tensorlib_part__()
        ):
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
        return key in self._outline()[1].raw

    def __iter__(self) -> Iterator[Any]:
        members: dict[Any, Any] = self._outline()[1].raw
        return iter(members)

    def __len__(self) -> int:
        return len(self._outline()[1].raw)

    @property
    def nbytes(self) -> int:
        """The bytes of its members, at any depth. Tensors that share memory count once."""
        return self._outline()[1].nbytes

    @property
    def _metadata(self) -> dict[str, Any]:
        """As on the state dict that was stored, so that storing this bundle keeps it."""
        encoded = self._outline()[1].manifest.module_metadata.get(path_key(self._path))
        if encoded is None:
            raise AttributeError("this bundle was not stored from a state dict")
        return decode_metadata(encoded)

    def latest(self) -> Bundle:
        """This bundle if its version is still current, else the same part of the newest version.

        The check is one system call and needs no service, so it can precede every use. A bundle
        that is the whole object follows its name, even to a value of another kind. One that has no
        name is always current. The result is writable if this bundle is, and this one stays valid.

        Raises:
            NotFound: The name was deleted, or has expired.
            VersionConflict: This is an inner dict that the newest version does not have.
            InvalidInput: This is a copy from another machine, or it is writable and the newest
                version is immutable.
        """
        latest: Bundle = self._source.latest(self)
        return latest

    def numpy(self, copy: bool | None = None) -> dict[Any, Any]:
        """New, plain nested dicts with a NumPy array over the memory of each tensor.

        The arrays keep the bundle's memory alive, and are writable if its tensors are. A column
        gives its own `numpy()`, which is usually a copy.

        Args:
            copy: `True` gives private, writable copies instead.

        Example:
            >>> store.share({"x": np.zeros(2), "label": "cat"}).numpy()
            {'x': array([0., 0.]), 'label': 'cat'}
        """
        stored, node = self._open()
        if not copy and stored.header.format == 1:  # it has only tensors and plain values
            arrays: dict[Any, Any] | None = native and native.flat_arrays(
                node.raw, node.manifest.entries, stored.memory, stored.start
            )
            return arrays or unpack_tree(node.raw, stored.arrays())
        export = (lambda array, _: dlpack.aligned_copy(array)) if copy else None
        return self._convert(export, copy, lambda column: column.numpy(copy))

    def torch(self, copy: bool | None = None) -> dict[Any, Any]:
        """New nested dicts with `Tensor.torch()` of each tensor, as `load_state_dict` takes them.

        Tied weights stay tied. A dict that was put as a state dict comes back as an `OrderedDict`
        with its `_metadata`, from which torch learns the version of each module. The tensors keep
        the bundle's memory alive, and writes to them go where `Tensor.torch` says.

        Args:
            copy: `True` gives private copies that you may write to. Otherwise nothing is copied.

        Raises:
            UnsupportedType: torch does not have the dtype of a member.
        """
        stored, node = self._open()
        state: dict[Any, Any] = stored.with_metadata(self._convert(torch.export, copy), node)
        return state

    def jax(self, copy: bool | None = None) -> dict[Any, Any]:
        """New, plain nested dicts with `Tensor.jax()` of each tensor: a pytree.

        The arrays keep the bundle's memory alive, and cannot be written to.

        Args:
            copy: `True` gives copies, which a mutable bundle needs. Otherwise nothing is copied.

        Raises:
            UnsupportedType: JAX would narrow the dtype of a member.
        """
        return self._convert(jax.export, copy)

    def tensorflow(self, copy: bool | None = None) -> dict[Any, Any]:
        """New, plain nested dicts with `Tensor.tensorflow()` of each tensor.

        The tensors keep the bundle's memory alive, and cannot be written to.

        Args:
            copy: `None` copies only column-major members, `False` never, and `True` always.

        Raises:
            CopyRequired: `copy` is `False` and a member cannot be shared.
            UnsupportedType: The dtype of a member is a float8.
        """
        return self._convert(tensorflow.export, copy)

    def arrow(self, copy: bool | None = None) -> dict[Any, Any]:
        """New, plain nested dicts with `Tensor.arrow()` of each tensor.

        A column gives its own `arrow()`. For one table with its schema, use `table`. The arrays
        keep the bundle's memory alive, and cannot be written to.

        Args:
            copy: `None` copies only boolean and column-major members, `False` never, and `True`
                always.

        Raises:
            CopyRequired: `copy` is `False` and a member cannot be shared.
            UnsupportedType: Arrow cannot hold the dtype or the shape of a member.
        """
        return self._convert(arrow.export, copy, Column.arrow)

    def table(self) -> Any:
        """The bundle as a `pyarrow.Table`, over the same memory.

        One that was put or loaded as a table has its original schema, with the metadata and any
        columns of a frame's index. Any other needs tensors and columns of one length. Only what
        Arrow lays out differently is made anew: booleans, the offsets and validity bitmaps of
        tensors, tensors that are not row-major, and NumPy's strings and records.

        The table keeps the bundle's memory alive, and cannot be written to.

        Raises:
            UnsupportedType: The bundle is not a table, or Arrow lacks the dtype of a tensor.

        Example:
            >>> _ = store.put("pets", {"name": tl.column(["Rex", None]), "age": np.array([3, 5])})
            >>> store.get("pets").table().to_pylist()
            [{'name': 'Rex', 'age': 3}, {'name': None, 'age': 5}]
        """
        stored, node = self._open()
        return tables.to_table(stored.numpy(node))

    def pandas(self) -> Any:
        """The bundle as a `pandas.DataFrame`.

        A frame that was put comes back with its index, labels and dtypes. A file or an Arrow table
        gives what pandas would read from it. Any other bundle needs tensors and columns of one
        length. The frame is your own to change: it is a copy, except for the columns that pandas
        keeps as Arrow arrays, which keep the bundle's memory alive.

        Raises:
            UnsupportedType: The bundle is not a table, or pandas lacks the type of a column.
            ModuleNotFoundError: pandas is not installed.
        """
        stored, node = self._open()
        rows = tables.count_rows(value := stored.numpy(node))
        try:
            from ._interop.frames import to_frame
        except ModuleNotFoundError as error:
            message = f"a data frame needs pandas ({error}); install it, or use .table()"
            raise ModuleNotFoundError(message, name=error.name) from None
        return to_frame(value, rows)

    def __tensorlib_table__(self) -> Table | None:
        """Its members with their schema, so that storing this bundle keeps that."""
        stored, node = self._open()
        is_table = path_key(node.path) in (node.manifest.tables or ())
        return stored.numpy(node) if is_table else None

    def _convert(
        self,
        export: Callable[[Array, bool | None], Any] | None,
        copy: bool | None,
        column: Callable[[Column], Any] | None = None,
    ) -> dict[Any, Any]:
        """Pickled objects stay as they are, and so do columns unless `column` is given."""
        stored, node = self._open()
        array = stored.arrays()

        def named(error: TensorlibError, path: Path) -> TensorlibError:
            return type(error)(f"member {quoted(dotted(path[len(self._path) :]))}: {error}")

        def convert(member: int) -> Any:
            assert export
            try:
                return export(array(member), copy)
            except (CopyRequired, UnsupportedType) as error:
                path = next(each.path for each in node.tensors() if each.raw == member)
                raise named(error, path) from None

        def other(member: PackedNode) -> Any:
            value = stored.value(member)
            try:
                if column and isinstance(value, Column):
                    return column(value)
            except (CopyRequired, UnsupportedType) as error:
                raise named(error, member.path) from None
            return deepcopy(value) if copy else value

        # The cache makes tied tensors one object.
        converted: dict[Any, Any] = stored.unpack(node, cache(convert) if export else array, other)
        return converted

    def __deepcopy__(self, memo: object) -> Any:
        return self._convert(lambda array, _: wrap(dlpack.aligned_copy(array)), True)

    def __reduce__(self) -> Any:
        return self._source.reduce(self)

    def __repr__(self) -> str:
        facts = [] if self.name is None else [repr(self.name)]
        facts.append(f"version={self.version}")
        if self._source.memory is not None:
            facts += [f"keys={quoted(list(self), 120)}", format_size(self.nbytes)]
        return f"Bundle({', '.join(facts)})"


def _own_key(members: dict[Any, Any], key: Any) -> Any:
    """The stored key that equals this one."""
    if isinstance(key, str):
        return str.__str__(key)
    if hasattr(key, "__index__"):
        return int(key)
    return next(each for each in members if each == key)


def make_bundle(source: Source, path: Path, node: BundleNode | None = None) -> Bundle:
    """Pickles name this function."""
    return Bundle._make(source, path, node)


if native:
    native.know_entries(Entry, numpy_dtype)
