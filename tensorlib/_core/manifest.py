"""What an object holds: a table of compact tensors, the tree that arranges them, and metadata.

In the tree an int is a position in the table, so a plain integer is wrapped in a MessagePack
extension. So are columns and pickled objects; see specs.py. Dicts, lists, strings, floats,
booleans and None stand for themselves.
"""

import math
import sys
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import chain
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np

from . import limits
from .dtype import KINDS
from .errors import InvalidInput, LimitExceeded, UnsupportedType
from .handle import Count
from .handle import Path as Path
from .layout import Layout, compact
from .specs import spec_of
from .text import format_size, quoted

T = TypeVar("T")

_INTEGER = 1
_SCALARS = (str, float, bool, type(None))
_ITEMSIZES = {name: kind.itemsize for name, kind in KINDS.items()}


class Entry(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One compact tensor, `offset` bytes into the object's data."""

    dtype: str
    shape: Annotated[tuple[Count, ...], msgspec.Meta(max_length=limits.RANK)]
    offset: Annotated[int, msgspec.Meta(ge=0, multiple_of=64)]
    column_major: bool = False

    @property
    def itemsize(self) -> int:
        return _ITEMSIZES[self.dtype]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _ITEMSIZES[self.dtype]

    @property
    def layout(self) -> Layout:
        return compact(self.shape, self.column_major)

    @property
    def extent(self) -> int:
        """The bytes from `offset` to its last. Only a link's tensors can have gaps."""
        return self.nbytes

    @property
    def is_strided(self) -> bool:
        return False


class Manifest(msgspec.Struct, frozen=True, array_like=True):
    entries: Annotated[list[Entry], msgspec.Meta(max_length=limits.MEMBERS)]
    tree: Any = 0  # a dict for a bundle
    metadata: bytes = b""  # JSON, decoded only when asked for
    device: str = "cpu"
    origin: str | None = None  # in a whole copy of another machine's object: where it came from
    # The `_metadata` of torch's state dicts, as JSON, by the `path_key` of each dict.
    module_metadata: dict[str, bytes] = {}
    # For each dict that is a table, by its `path_key`: nodes for what `Table.encode` gives. They
    # are outside the tree, so a release that does not know of them still reads the members.
    tables: dict[str, list[Any]] | None = None


_decode = msgspec.msgpack.Decoder(Manifest).decode


def unpacked(decode: Callable[[Any], T], packed: bytes | memoryview) -> T:
    try:
        return decode(packed)
    except (ValueError, TypeError, msgspec.DecodeError, RecursionError) as error:
        raise InvalidInput(f"the manifest is malformed ({quoted(str(error))})") from None


def itemsize_of(dtype: str) -> int:
    if dtype not in _ITEMSIZES:
        raise InvalidInput(f"this release does not know the dtype {quoted(dtype)}")
    return _ITEMSIZES[dtype]


def decode_manifest(packed: bytes | memoryview, data_size: int) -> Manifest:
    """Decode a manifest, and check each tensor against the data before any view is made."""
    manifest = unpacked(_decode, packed)
    for entry in manifest.entries:
        itemsize = _ITEMSIZES.get(entry.dtype) or itemsize_of(entry.dtype)
        nbytes = math.prod(entry.shape) * itemsize
        if entry.offset + nbytes > data_size or (
            not nbytes and math.prod(filter(None, entry.shape)) * itemsize > sys.maxsize
        ):
            raise InvalidInput(f"a tensor of shape {entry.shape} does not fit the object's data")
    return check_tree(manifest)


def check_tree(manifest: Manifest) -> Manifest:
    if manifest.device != "cpu":
        raise InvalidInput(f"this release cannot read tensors on {quoted(manifest.device)}")
    _check_nodes((manifest.tree,), manifest.entries, 0)
    if manifest.tables:
        for nodes in manifest.tables.values():
            _check_nodes(nodes, manifest.entries, limits.NESTING)
    if type(manifest.tree) not in (int, dict) and spec_of(manifest.tree) is None:
        raise InvalidInput("the manifest describes a value that cannot stand alone")
    return manifest


def format_of(tree: Any) -> int:
    """The oldest object format that can hold it, so that release 1 reads all that it could."""
    for node in tree.values() if type(tree) is dict else tree if type(tree) is list else (tree,):
        kind = type(node)
        if kind is msgspec.msgpack.Ext:
            if node.code != _INTEGER:
                return 2
        elif (kind is dict or kind is list) and format_of(node) > 1:
            return 2
    return 1


def _is_sound_spec(node: msgspec.msgpack.Ext, entries: list[Entry]) -> bool:
    try:
        spec = spec_of(node)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return False
    if spec is None or max(spec.data, spec.index) >= len(entries):
        return False
    data, index = entries[spec.data], entries[spec.index]
    if data.is_strided or index.is_strided:
        return False
    forms = data.dtype, len(data.shape), index.dtype, index.shape[1:], index.column_major
    return forms == ("uint8", 1, "int64", (2,), False)


def _check_nodes(nodes: Any, entries: list[Entry], depth: int) -> None:
    count = len(entries)
    for node in nodes:
        kind = type(node)
        if kind is int:
            sound = 0 <= node < count
        elif kind is dict or kind is list:
            sound = depth < limits.NESTING and (kind is list or {*map(type, node)} <= {str, int})
            if sound:
                _check_nodes(node.values() if kind is dict else node, entries, depth + 1)
        elif kind is msgspec.msgpack.Ext:
            sound = (
                len(node.data) <= 1024 if node.code == _INTEGER else _is_sound_spec(node, entries)
            )
        else:
            sound = kind in _SCALARS
        if not sound:
            raise InvalidInput("the manifest's tree is malformed")


def _keys(mapping: Mapping[Any, Any]) -> Collection[Any]:
    """The length and iteration of a TensorDict itself are those of its rows."""
    return mapping.keys()


def _items(mapping: Mapping[Any, Any]) -> Iterable[tuple[Any, Any]]:
    if isinstance(mapping, dict):
        return mapping.items()
    # A TensorDict's own items() wraps the members that are not tensors.
    return ((key, mapping[key]) for key in _keys(mapping))


def measure(value: Any, what: str) -> int:
    """The least bytes that a nested value's keys, strings and integers take once encoded.

    It also bounds the value before anything walks it: parts that it repeats can make it any size.
    """
    level, count, size = [value], 0, 0
    for _ in range(limits.NESTING):
        count += sum(len(_keys(node) if isinstance(node, Mapping) else node) for node in level)
        if count > limits.JSON_VALUES:
            raise LimitExceeded(
                f"{what} has more than {limits.JSON_VALUES} values; turn long lists into arrays, "
                "or into columns with tl.column"
            )
        below = []
        for node in level:
            for item in chain.from_iterable(_items(node)) if isinstance(node, Mapping) else node:
                if isinstance(item, str):
                    size += len(item)
                elif isinstance(item, int):
                    size += item.bit_length() // 8
                elif type(item) is not np.ndarray and isinstance(item, (list, tuple, Mapping)):
                    below.append(item)
        if not (level := below):
            return size
    raise LimitExceeded(f"{what} is nested more than {limits.NESTING} deep, or contains itself")


def pack_tree(
    value: object, leaf: Callable[[Any], Any], branch: Callable[[Any, Path], Any], path: Path = ()
) -> Any:
    """The tree of a value that has been measured.

    `leaf` takes each tensor, column or pickled object, and gives its node. `branch` takes each
    value that may stand for a dict, as a table does, and gives that dict or else the value.
    """
    if isinstance(value, (list, tuple)):
        return [pack_tree(item, leaf, branch, (*path, i)) for i, item in enumerate(value)]
    if type(value) is int:
        return pack_integer(value, path)
    if isinstance(value, str) or type(value) in _SCALARS:
        return _plain(value)
    try:
        if type(value) is np.ndarray or not isinstance(value := branch(value, path), Mapping):
            return leaf(value)
    except (UnsupportedType, InvalidInput) as error:
        raise (type(error)(f"member {quoted(dotted(path))}: {error}") if path else error) from None
    for key in _keys(value):
        if not is_key(key):
            raise UnsupportedType(f"a bundle's keys must be str or int, not {quoted(key)}")
    return {_plain(key): pack_tree(item, leaf, branch, (*path, key)) for key, item in _items(value)}


def pack_integer(value: int, path: Path) -> msgspec.msgpack.Ext:
    if (bits := value.bit_length()) > 4096:
        raise LimitExceeded(f"member {quoted(dotted(path))} has more than 4096 bits")
    return msgspec.msgpack.Ext(_INTEGER, value.to_bytes(bits // 8 + 1, "little", signed=True))


def is_key(key: object) -> bool:
    return isinstance(key, str) or (type(key) is int and abs(key) <= sys.maxsize)


def _plain(value: Any) -> Any:
    """The encoder takes no subclass of str, such as NumPy's."""
    return str.__str__(value) if isinstance(value, str) else value


def unpack_tree(node: Any, leaf: Callable[[int], Any]) -> Any:
    """The nested value of a tree, with `leaf(position)` for each tensor."""
    kind = type(node)
    if kind is int:
        return leaf(node)
    if kind is dict:
        return {k: leaf(v) if type(v) is int else unpack_tree(v, leaf) for k, v in node.items()}
    if kind is list:
        return [unpack_tree(item, leaf) for item in node]
    if kind is msgspec.msgpack.Ext and node.code == _INTEGER:
        return int.from_bytes(node.data, "little", signed=True)
    return node


def module_metadata_of(mapping: Mapping[Any, Any]) -> dict[str, Any] | None:
    """A state dict's `_metadata`: the version of each module, without which torch converts it."""
    if type(mapping) is dict:
        return None
    try:  # past any __getattr__, with which some dicts offer or make keys
        found = object.__getattribute__(mapping, "_metadata")
    except AttributeError:
        return None
    return found if isinstance(found, dict) else None


def restore_state_dicts(
    node: Any, stored: dict[str, Any], decode: Callable[[Any], Any], path: Path = ()
) -> Any:
    """Give each dict whose `path_key` is in `stored` its `_metadata`, by way of `decode`.

    Such a dict becomes an OrderedDict, as torch makes and as `torch.load` takes.
    """
    for key, item in node.items() if type(node) is dict else enumerate(node):
        if type(item) is dict or type(item) is list:
            node[key] = restore_state_dicts(item, stored, decode, (*path, key))
    if type(node) is dict and (place := path_key(path)) in stored:
        result: Any = OrderedDict(node)
        result._metadata = decode(stored[place])  # its own, as load_state_dict writes to it
        return result
    return node


def path_key(path: Path) -> str:
    return msgspec.json.encode([_plain(key) for key in path]).decode()


def leaves(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Everything in nested dicts and lists that is neither, in order, with the keys to it."""
    if isinstance(node, (dict, list)):
        for key, item in node.items() if isinstance(node, dict) else enumerate(node):
            yield from leaves(item, (*path, key))
    else:
        yield path, node


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def encode_metadata(
    metadata: Mapping[str, Any] | None, limit: int = limits.METADATA_BYTES
) -> bytes:
    if metadata is None:
        return b""
    if not (is_flat := _is_flat(metadata)):
        if not isinstance(metadata, Mapping):
            raise UnsupportedType(f"metadata must be a dict, not {type(metadata).__name__}")
        if measure(metadata, "the metadata") > limit:
            raise _too_much_metadata(limit)
    try:
        encoded = msgspec.json.encode(metadata if is_flat else _json_value(metadata))
    except ValueError as error:
        if isinstance(error, InvalidInput):
            raise
        raise InvalidInput(f"the metadata cannot be written as JSON: {error}") from None
    if len(encoded) > limit:
        raise _too_much_metadata(limit)
    return b"" if encoded == b"{}" else encoded


def _is_flat(metadata: object) -> bool:
    """Whether it is a few small JSON values, which need neither measuring nor converting."""
    if type(metadata) is not dict or len(metadata) > 64:
        return False
    for key, value in metadata.items():
        kind = type(value)
        if kind is int or kind is float or kind is bool:
            is_small = abs(value) < 2**63  # which NaN is not
        else:
            is_small = value is None or (kind is str and len(value) < limits.KIB)
        if not (is_small and type(key) is str and len(key) < limits.KIB):
            return False
    return True


def _too_much_metadata(limit: int) -> LimitExceeded:
    return LimitExceeded(
        f"the metadata is over the limit of {format_size(limit)}; put large values in a bundle"
    )


def _json_value(value: Any) -> Any:
    if isinstance(value, (np.number, np.bool_)):
        value = value.item()
    if isinstance(value, (Mapping, list, tuple)):
        if not isinstance(value, Mapping):
            return [_json_value(item) for item in value]
        if not all(isinstance(key, str) for key in _keys(value)):
            raise UnsupportedType("metadata keys must be strings")
        return {_plain(key): _json_value(item) for key, item in _items(value)}
    if isinstance(value, float) and not math.isfinite(value):
        raise InvalidInput(f"metadata is JSON, which has no {value}; store it as a string")
    if isinstance(value, str) or type(value) in (int, *_SCALARS):
        return _plain(value)
    raise UnsupportedType(
        f"metadata is JSON, which has no {type(value).__name__}; convert it, or put it in a bundle"
    )


def decode_metadata(encoded: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(encoded, type=dict[str, Any]) if encoded else {}
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise InvalidInput(f"the metadata is not a JSON object ({quoted(str(error))})") from None
