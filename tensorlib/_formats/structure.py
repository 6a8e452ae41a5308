"""Fitting a nested value into a format that has only a flat list of named tensors.

Tensors are named by their dotted paths. The nesting, the plain values and the metadata go into a
JSON note in the file's own metadata, which other programs ignore.
"""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._core.dtype import Array
from .._core.errors import InvalidInput, NotFound, UnsupportedType
from .._core.fill import flat_bytes, pieces
from .._core.limits import MIB
from .._core.manifest import Path, dotted, leaves, module_metadata_of, path_key, restore_state_dicts
from .._core.text import quoted

NOTE = "tensorlib"
CHUNK = 4 * MIB


# An array stands for its row-major bytes, which are gathered only as they are written.
Segment: TypeAlias = bytes | memoryview | Array


class Encoded(NamedTuple):
    segments: Iterator[Segment]
    size: int | None

    @property
    def chunks(self) -> Iterator[bytes | memoryview]:
        for segment in self.segments:
            yield from array_chunks(segment) if isinstance(segment, np.ndarray) else (segment,)


class Unsupported(NamedTuple):
    """A member that cannot be a tensor. It is an error only if it is wanted."""

    reason: str
    position: int = 0
    nbytes: int = 0


def array_chunks(array: Array) -> Iterator[memoryview]:
    """An array's row-major bytes, with no copy if it is compact, else a small one at a time."""
    if array.size:
        for index in pieces(array, CHUNK):
            yield flat_bytes(array[index]).data


def _note(node: Any, path: Path) -> Iterator[str]:
    """The tree as JSON, in pieces: as objects it would take several times the value's memory."""
    if isinstance(node, np.ndarray):
        yield f'{{"tensor": {json.dumps(_name(path))}}}'
    elif isinstance(node, dict):
        yield '{"dict": ['
        for i, (key, item) in enumerate(node.items()):
            yield f"{', ' if i else ''}[{json.dumps(key)}, "
            yield from _note(item, (*path, key))
            yield "]"
        yield "]}"
    elif isinstance(node, list):
        yield '{"list": ['
        for i, item in enumerate(node):
            yield ", " if i else ""
            yield from _note(item, (*path, i))
        yield "]}"
    else:
        yield f'{{"value": {json.dumps(node)}}}'


def _state_dicts(node: Any, path: Path) -> Iterator[tuple[str, Any]]:
    """The place and the ``_metadata`` of each state dict in a value."""
    if isinstance(node, dict) and (found := module_metadata_of(node)) is not None:
        yield path_key(path), found
    if isinstance(node, (dict, list)):
        for key, item in node.items() if isinstance(node, dict) else enumerate(node):
            if isinstance(item, (dict, list)):
                yield from _state_dicts(item, (*path, key))


def _name(path: Path) -> str:
    return dotted(path) if path else "tensor"


def flatten(value: Any, metadata: dict[str, Any]) -> tuple[dict[str, Array], dict[str, str]]:
    """The named arrays of an array or a nested dict, and the file metadata that restores it."""
    arrays: dict[str, Array] = {}
    for path, leaf in leaves(value):
        if isinstance(leaf, np.ndarray):
            if (name := _name(path)) in arrays:
                raise InvalidInput(f"two members would both be saved as {quoted(name)}; rename one")
            arrays[name] = leaf
    texts = {key: item for key, item in metadata.items() if isinstance(item, str) and key != NOTE}
    fields = [f'"metadata": {json.dumps(metadata)}'] if metadata else []
    if module_metadata := dict(_state_dicts(value, ())):
        fields.append(f'"module_metadata": {json.dumps(module_metadata)}')
    if not isinstance(value, dict) or any(arrays.get(k, ...) is not v for k, v in value.items()):
        words = _note(value, ())
        batches = iter(lambda: "".join(itertools.islice(words, 4096)), "")
        fields.append("".join(['"tree": ', *batches]))
    return arrays, {**texts, NOTE: f"{{{', '.join(fields)}}}"} if fields else texts


def unflatten(
    flat: dict[str, Any], texts: dict[str, str], columns: Iterable[str] | None = None
) -> tuple[Any, dict[str, Any]]:
    """The value and its metadata. A note that does not fit the file's tensors is ignored."""
    value = flat if columns is None else {name: flat[name] for name in choose(flat, columns)}
    if reasons := [part.reason for part in value.values() if isinstance(part, Unsupported)]:
        raise refusal(reasons, [name for name in flat if not isinstance(flat[name], Unsupported)])
    metadata: dict[str, Any] = dict(texts)
    unused = dict(flat)

    def build(node: Any) -> Any:
        ((kind, content),) = node.items()
        if kind == "dict":
            return {key: build(item) for key, item in content}
        if kind == "list":
            return [build(item) for item in content]
        return unused.pop(content) if kind == "tensor" else content

    try:
        note = json.loads(metadata.pop(NOTE, "{}"))
        metadata.update(note.get("metadata", {}))
        if columns is None and "tree" in note and next(iter(note["tree"])) in ("dict", "tensor"):
            nested = build(note["tree"])
            value = value if unused else nested
        if isinstance(value, dict) and "module_metadata" in note:
            value = restore_state_dicts(value, note["module_metadata"], dict)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, StopIteration):
        pass
    return value, metadata


def refusal(reasons: list[str], usable: list[str]) -> UnsupportedType:
    more = f" ({len(reasons) - 1} more cannot be read)" if len(reasons) > 1 else ""
    others = f". Or choose among {quoted(usable)} with columns=" if usable else ""
    return UnsupportedType(reasons[0] + more + others)


def choose(available: Iterable[str], columns: Iterable[str]) -> list[str]:
    names = dict.fromkeys(available)
    chosen = [columns] if isinstance(columns, str) else list(dict.fromkeys(columns))
    for name in chosen:
        if name not in names:
            raise NotFound(f"the file has no column {quoted(name)}; it has {quoted(list(names))}")
    return chosen


class Sink:
    """A write-only file for libraries that want one. Its owner takes the bytes as they come."""

    closed = False

    def __init__(self) -> None:
        self._parts: list[bytes] = []

    def write(self, data: Any) -> int:
        self._parts.append(bytes(data))
        return len(self._parts[-1])

    def flush(self) -> None:
        return

    def close(self) -> None:
        return

    def take(self) -> bytes:
        parts, self._parts = self._parts, []
        return b"".join(parts)
