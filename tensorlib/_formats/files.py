"""Loading and saving files by their paths, in any format of the registry."""

import os
import re
import stat
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, TypeAlias, TypeVar

from .._core.errors import InvalidInput, StoreFull, TensorlibError, UnsupportedType
from .._core.manifest import dotted
from .._core.payload import Payload
from .._core.tables import indexed
from .._core.text import quoted, warn
from .._ingest import plan
from .._stored import to_arrays
from . import jsontext, safetensors, shards
from .registry import FORMATS, HEAD_BYTES, WITH_INDEX, detect, format_of, named
from .structure import (
    NOTE,
    Columns,
    Encoded,
    Loaded,
    Metadata,
    ReadOptions,
    flatten,
    refuse_column,
    refuse_columns,
    split,
    unflatten,
)

T = TypeVar("T")
Progress: TypeAlias = Callable[[int], object] | None


def encode(value: Any, metadata: Metadata, format: str, *, immutable: bool = False) -> Encoded:
    """A stored value, or its arrays, in a format. It is refused here, before any chunk.

    ``immutable`` promises that nobody writes to the arrays meanwhile, which spares a copy.
    """
    return named(format).write(to_arrays(value), metadata, immutable)


def payload_of(loaded: Loaded, metadata: Metadata) -> Payload:
    """A file's contents, laid out for the store. ``metadata`` overrides the file's own."""
    return plan(loaded[0], loaded[1] | metadata)


def _detect(file: IO[bytes]) -> str:
    is_named = isinstance(file.name, str) and file.name != "/dev/stdin"
    return detect(os.pread(file.fileno(), HEAD_BYTES, 0), file.name if is_named else None)


def describe(file: IO[bytes], options: ReadOptions) -> Loaded:
    """The contents of a seekable file, which must stay open until they have been copied."""
    read = FORMATS[_detect(file)].read
    assert read
    return read(file, options)


def _open(path: Path, stack: ExitStack) -> IO[bytes]:
    if not stat.S_ISREG(path.stat().st_mode):
        raise InvalidInput("it is not a regular file; write it to one first")
    return stack.enter_context(path.open("rb"))


def _read(path: Path, options: ReadOptions, stack: ExitStack) -> Loaded:
    if path.is_dir():
        found = shards.weights_among([name for name in os.listdir(path) if name[0] != "."])
        if not found:
            from . import folders  # which imports pyarrow

            return folders.read(path, options)
        if len(found) > 1:
            raise InvalidInput("it is a folder without one safetensors file or index; name a file")
        path /= found[0]
    file = _open(path, stack)
    if _detect(file) != "json":
        return describe(file, options)
    document = jsontext.parse_file(file.fileno())
    if not shards.is_index(document):
        refuse_columns(options.columns)
        return jsontext.decode(document)

    def read_shard(name: str) -> Any:
        try:
            shard = _open(path.with_name(name), stack)
            if _detect(shard) != "safetensors":
                raise UnsupportedType("it is not safetensors")
            return safetensors.describe_file(shard.fileno())
        except FileNotFoundError:
            raise shards.missing(name) from None
        except TensorlibError as error:
            raise type(error)(f"shard {quoted(name)}: {error}") from None

    return unflatten(*shards.gather(document, read_shard), options.columns)


def load_file(path: str | os.PathLike[str], columns: Columns, copy: Callable[[Loaded], T]) -> T:
    """Give the contents of a file or a folder to ``copy``, and once more after a wrong guess."""
    if columns is not None:
        columns = [columns] if isinstance(columns, str) else [*columns]
    guesses: list[bool] = []

    def attempt(options: ReadOptions) -> T:
        with ExitStack() as stack:
            try:
                return copy(_read(Path(path), options, stack))
            except (InvalidInput, UnsupportedType) as error:
                raise type(error)(f"cannot load {quoted(os.fspath(path))}: {error}") from None

    try:
        return attempt(ReadOptions(columns, on_guess=lambda: guesses.append(True)))
    except (InvalidInput, StoreFull):  # the guess may have been too large
        if not guesses:
            raise
    return attempt(ReadOptions(columns))


def _replace(path: Path, chunks: Iterable[bytes | memoryview], advance: Progress) -> None:
    if path.exists() and not path.is_file():
        raise InvalidInput(f"{quoted(str(path))} is not a regular file; name one")
    path = path.resolve()  # through a symbolic link, as a plain write would go
    partial = path.with_name(f".tensorlib-{os.urandom(6).hex()}.partial")
    try:
        with partial.open("xb") as file:
            with suppress(FileNotFoundError):
                os.fchmod(file.fileno(), stat.S_IMODE(path.stat().st_mode))
            for chunk in chunks:
                written = file.write(chunk)
                if advance:
                    advance(written)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(OSError):
            partial.unlink()


def save_file(
    value: Any,
    path: str | os.PathLike[str],
    format: str | None,
    shard_size: int = 5 * 10**9,
    advance: Progress = None,
    metadata: Metadata | None = None,
) -> None:
    """Write a stored value, or its arrays and ``metadata``, replacing the file in one step.

    ``advance`` is called with the size of each chunk once that has been written.
    """
    metadata = value.metadata if metadata is None else metadata
    value = to_arrays(value)
    if format in (None, "safetensors") and os.fspath(path).endswith(shards.SUFFIX):
        _save_sharded(value, metadata, Path(path), shard_size, advance)
    else:
        format = format or format_of(os.fspath(path))
        _replace(Path(path), encode(value, metadata, format).chunks, advance)
    for keys in indexed(value):
        if keys or format not in WITH_INDEX:
            owner = f"member {quoted(dotted(keys))}" if keys else "the table"
            warn(f"the index of {owner} is not saved; save a table on its own, as Arrow or Parquet")


def _save_sharded(
    value: Any, metadata: Metadata, path: Path, shard_size: int, advance: Progress
) -> None:
    """The shards get new names, so that replacing the index is the one step that commits."""
    arrays, texts = flatten(value, metadata)
    for name, member in arrays.items():
        refuse_column(member, "safetensors", name)
    note = texts.pop(NOTE, None)
    stem, tag = path.name.removesuffix(shards.SUFFIX), os.urandom(4).hex()
    parts = list(map(dict, split(arrays.items(), lambda item: item[1].nbytes, shard_size)))
    by_name = {
        f"{stem}-{tag}-{i:05}-of-{len(parts):05}.safetensors": part
        for i, part in enumerate(parts, 1)
    }
    encoded = {name: safetensors.encode(part, texts) for name, part in by_name.items()}
    earlier: set[str] = set()
    with suppress(OSError, TensorlibError):
        earlier = {*shards.parse_index(jsontext.parse(path.read_bytes())).weight_map.values()}
    ours = re.compile(re.escape(stem) + r"-[0-9a-f]{8}-\d+-of-\d+\.safetensors")
    unwanted = set(by_name)
    try:
        for name, shard in encoded.items():
            _replace(path.with_name(name), shard.chunks, advance)
        _replace(path, [shards.encode_index(by_name, note)], advance)
        unwanted = set(filter(ours.fullmatch, earlier))
    finally:
        for name in unwanted:
            path.with_name(name).unlink(missing_ok=True)
