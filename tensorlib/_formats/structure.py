"""What all formats share, chiefly fitting a nested value into a flat list of named tensors.

Tensors are named by their dotted paths. The nesting, the plain values and the metadata go into a
JSON note in the file's own metadata, which other programs ignore.
"""

import io
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from .._core.columns import ColumnData
from .._core.dtype import Array
from .._core.errors import InvalidInput, NotFound, TensorlibError, UnsupportedType
from .._core.fill import flat_bytes, pieces
from .._core.index import Shape
from .._core.limits import MIB
from .._core.manifest import Path, dotted, leaves, module_metadata_of, path_key, restore_state_dicts
from .._core.text import quoted

T = TypeVar("T")

NOTE = "tensorlib"
CHUNK = 4 * MIB
_MEMBER = np.ndarray | ColumnData
PICKLE_ADVICE = (
    "pickles are never loaded, as they can run code. If you trust this one, load it yourself "
    "(torch.load(path, weights_only=True)) and put the result, or convert it to safetensors"
)

# An array stands for its row-major bytes, which are gathered only as they are written.
Segment: TypeAlias = bytes | memoryview | Array


class Encoded(NamedTuple):
    segments: Iterator[Segment]
    size: int | None

    @property
    def chunks(self) -> Iterator[bytes | memoryview]:
        """The bytes: with no copy of a compact array, and a small one at a time of any other."""
        for segment in self.segments:
            if not isinstance(segment, np.ndarray):
                yield segment
            elif segment.size:
                yield from (flat_bytes(segment[index]).data for index in pieces(segment, CHUNK))


Metadata: TypeAlias = dict[str, Any]
Columns: TypeAlias = Iterable[str] | None  # the members to read; None for all
Loaded: TypeAlias = tuple[Any, Metadata]  # a file's value, whose tensors may be yet to be read


class ReadOptions(NamedTuple):
    columns: Columns = None
    dtype: str | None = None  # this and the shape are for a file that does not say, as JSON may not
    shape: Shape | None = None
    memory_limit: int | None = None  # the most that decompressing one part of a file may take
    # Told the least that a table is known to take, as that grows. It may raise to stop the reading.
    on_growth: Callable[[int], object] | None = None
    # Allows a table of numbers to be taken for tensors unread, and is called if it is. Copying then
    # raises InvalidInput at a null or a list of another length, and the caller must start again.
    on_guess: Callable[[], object] | None = None


# Takes a seekable file, which must stay open until the tensors have been copied. It gives a column
# as a `Packed`.
Reader: TypeAlias = Callable[[IO[bytes], ReadOptions], Loaded]
# Takes an array, a `ColumnData` or a nested dict of them, and whether the arrays are sure not to
# change. If the format cannot hold the value, it raises before it gives any segment.
Writer: TypeAlias = Callable[[Any, Metadata, bool], Encoded]


class Unsupported(NamedTuple):
    """A member that cannot be a tensor. It is an error only if it is wanted."""

    reason: str
    position: int = 0
    nbytes: int = 0


@contextmanager
def explained(
    errors: tuple[type[Exception], ...], what: str, name: str | None = None
) -> Iterator[None]:
    """Report a library's ``errors`` as damage to a file, or to the part of it with this name.

    Our own errors pass through, and gain the name of the part.
    """
    errors += (TensorlibError, OSError, EOFError, ValueError, LookupError)
    try:
        yield
    except errors as error:
        where = what if name is None else f"{what} {quoted(name)}"
        if not isinstance(error, TensorlibError):
            raise InvalidInput(f"{where} is truncated or damaged: {quoted(str(error))}") from None
        raise (error if name is None else type(error)(f"{where}: {error}")) from None


def check_length(what: str, needed: int, size: int | None) -> None:
    if size is not None and size < needed:
        raise InvalidInput(f"{what} is truncated: it needs {needed} bytes, and has {size}")
    if size is not None and size > needed:
        raise InvalidInput(
            f"{what} is inconsistent: its tensors end at byte {needed}, but it has {size} bytes"
        )


def refuse_columns(columns: Columns) -> None:
    if columns is not None:
        raise InvalidInput("the file holds one tensor, so it has no columns to choose")


def refuse_column(member: Any, format: str, name: str | None = None) -> None:
    """For a writer whose format cannot hold this member if it is a column."""
    if isinstance(member, ColumnData):
        what = "this is" if name is None else f"{quoted(name)} is"
        raise UnsupportedType(
            f"{format} cannot hold a column of {quoted(member.type)}, which {what}; "
            "use arrow or parquet"
        )


def split(items: Iterable[T], size_of: Callable[[T], int], most: int) -> Iterator[list[T]]:
    """Items in order, in groups of at most ``most`` bytes. A larger item gets one to itself."""
    group: list[T] = []
    size = 0
    for item in items:
        if group and size + size_of(item) > most:
            yield group
            group, size = [], 0
        group.append(item)
        size += size_of(item)
    yield group


def _note(node: Any, path: Path) -> Iterator[str]:
    """The tree as JSON, in pieces: as objects it would take several times the value's memory."""
    if isinstance(node, _MEMBER):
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


def flatten(value: Any, metadata: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The arrays and columns of a value by name, and the file metadata that restores it."""
    arrays: dict[str, Any] = {}
    for path, leaf in leaves(value):
        if isinstance(leaf, _MEMBER):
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


def unflatten(flat: dict[str, Any], texts: dict[str, str], columns: Columns) -> Loaded:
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
    chosen = list(dict.fromkeys(columns))
    for name in chosen:
        if name not in names:
            raise NotFound(f"the file has no column {quoted(name)}; it has {quoted(list(names))}")
    return chosen


class Sink(io.RawIOBase):
    """A write-only file for libraries that want one. Its owner takes the bytes as they come."""

    def __init__(self) -> None:
        self._segments: list[Any] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        # zipfile passes on our own views, which need no copy. As arrays they can be sent in pieces.
        is_view = type(data) is memoryview
        self._segments.append(np.frombuffer(data, np.uint8) if is_view else bytes(data))
        return len(data)

    def take(self) -> list[Any]:
        segments, self._segments = self._segments, []
        return segments
