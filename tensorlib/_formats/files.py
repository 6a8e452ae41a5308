"""Reading any supported file, and writing any supported format."""

import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

from .._core import limits
from .._core.errors import InvalidInput, TensorlibError, UnsupportedType
from .._core.index import Shape
from .._core.text import quoted
from . import archive, jsontext, npy, safetensors, shards
from .detect import HEAD_BYTES, detect
from .structure import NOTE, Encoded, flatten, unflatten

Loaded: TypeAlias = tuple[Any, dict[str, Any]]  # a value for payload.plan, and its metadata

FORMATS = ("npy", "npz", "safetensors", "arrow", "arrows", "parquet", "json", "raw")
_SUFFIXES = {name: name for name in FORMATS} | {"feather": "arrow", "ipc": "arrow", "pq": "parquet"}


def encode(
    value: Any, metadata: dict[str, Any], format: str, *, immutable: bool = False
) -> Encoded:
    """An array or a nested dict of them in a format. It is refused here, before any chunk.

    ``immutable`` promises that nobody writes to the arrays meanwhile, which spares a copy.
    """
    if format not in FORMATS:
        raise InvalidInput(f"{quoted(format)} is not a format; use one of {', '.join(FORMATS)}")
    if format == "json":
        return jsontext.encode(value)
    if format in ("npy", "raw"):
        if not isinstance(value, np.ndarray):
            raise UnsupportedType(
                f"{format} holds one tensor, and this is a bundle; choose a member, or use "
                "safetensors or npz"
            )
        return npy.encode(value) if format == "npy" else Encoded(iter([value]), value.nbytes)
    arrays, texts = flatten(value, metadata)
    if format == "safetensors":
        return safetensors.encode(arrays, texts)
    if format == "npz":
        return archive.encode(arrays, texts, immutable)
    from . import tables

    return tables.encode(arrays, texts, format)


def refuse_columns(columns: Iterable[str] | None) -> None:
    if columns is not None:
        raise InvalidInput("the file holds one tensor, so it has no columns to choose")


def from_json(document: Any, dtype: str | None = None, shape: Shape | None = None) -> Loaded:
    if shards.is_index(document):
        raise InvalidInput(
            "this is the index of sharded safetensors; send a zip of the index and its shards"
        )
    return jsontext.decode(document, dtype, shape)


def _head(fd: int, kind: Any) -> tuple[bytes, int, int]:
    head = os.pread(fd, kind.header_size(os.pread(fd, HEAD_BYTES, 0)), 0)
    return head, os.fstat(fd).st_size, fd


def describe(file: IO[bytes], columns: Iterable[str] | None = None) -> Loaded:
    """The contents of a seekable file, which must stay open until they have been copied."""
    fd = file.fileno()
    kind = detect(os.pread(fd, HEAD_BYTES, 0))
    if kind == "safetensors":
        return unflatten(*safetensors.describe(*_head(fd, safetensors)), columns)
    if kind == "zip":
        return unflatten(*archive.describe(file), columns)
    if kind in ("arrow", "parquet"):
        from . import tables

        return unflatten(*tables.describe(file, kind, columns), columns)
    refuse_columns(columns)
    if kind == "npy":
        return npy.describe(*_head(fd, npy)), {}
    return from_json(_parse_json(fd))


def _parse_json(fd: int) -> Any:
    return jsontext.parse(os.pread(fd, min(os.fstat(fd).st_size, limits.JSON_BYTES + 1), 0))


def _open(path: Path, stack: ExitStack) -> IO[bytes]:
    if not stat.S_ISREG(path.stat().st_mode):
        raise InvalidInput("it is not a regular file; write it to one first")
    return stack.enter_context(path.open("rb"))


def _weights_in(folder: Path) -> Path:
    found = shards.weights_among([name for name in os.listdir(folder) if name[0] != "."])
    if len(found) != 1:
        raise InvalidInput("it is a folder without one safetensors file or index; name a file")
    return folder / found[0]


def _read(path: Path, columns: Iterable[str] | None, stack: ExitStack) -> Loaded:
    path = _weights_in(path) if path.is_dir() else path
    file = _open(path, stack)
    if detect(os.pread(file.fileno(), HEAD_BYTES, 0)) != "json":
        return describe(file, columns)
    document = _parse_json(file.fileno())
    if not shards.is_index(document):
        refuse_columns(columns)
        return from_json(document)

    def read_shard(name: str) -> Any:
        try:
            fd = _open(path.with_name(name), stack).fileno()
            if detect(os.pread(fd, HEAD_BYTES, 0)) != "safetensors":
                raise UnsupportedType("it is not safetensors")
            return safetensors.describe(*_head(fd, safetensors))
        except FileNotFoundError:
            raise shards.missing(name) from None
        except TensorlibError as error:
            raise type(error)(f"shard {quoted(name)}: {error}") from None

    return unflatten(*shards.gather(document, read_shard), columns)


@contextmanager
def open_file(path: str | os.PathLike[str], columns: Iterable[str] | None) -> Iterator[Loaded]:
    with ExitStack() as stack:
        try:
            chosen = (
                None if columns is None else [columns] if isinstance(columns, str) else [*columns]
            )
            yield _read(Path(path), chosen, stack)
        except (InvalidInput, UnsupportedType) as error:
            raise type(error)(f"cannot load {quoted(os.fspath(path))}: {error}") from None


def _replace(path: Path, chunks: Iterable[bytes | memoryview]) -> None:
    if path.exists() and not path.is_file():
        raise InvalidInput(f"{quoted(str(path))} is not a regular file; name one")
    path = path.resolve()  # through a symbolic link, as a plain write would go
    partial = path.with_name(f".tensorlib-{os.urandom(6).hex()}.partial")
    try:
        with partial.open("xb") as file:
            with suppress(FileNotFoundError):
                os.fchmod(file.fileno(), stat.S_IMODE(path.stat().st_mode))
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(OSError):
            partial.unlink()


def format_of(path: str | os.PathLike[str]) -> str:
    suffix = Path(path).suffix.lower().removeprefix(".")
    if suffix not in _SUFFIXES:
        raise InvalidInput(
            f"cannot tell a format from the name {quoted(os.fspath(path))}; end it in one of "
            f".{', .'.join(_SUFFIXES)}, or give the format"
        )
    return _SUFFIXES[suffix]


def save_file(
    value: Any, path: str | os.PathLike[str], format: str | None, shard_size: int = 5 * 10**9
) -> None:
    """Write a Tensor or Bundle, replacing the file in one step."""
    if format in (None, "safetensors") and os.fspath(path).endswith(shards.SUFFIX):
        _save_sharded(value, Path(path), shard_size)
    else:
        _replace(
            Path(path), encode(value.numpy(), value.metadata, format or format_of(path)).chunks
        )


def _save_sharded(value: Any, path: Path, shard_size: int) -> None:
    """The shards get new names, so that replacing the index is the one step that commits."""
    arrays, texts = flatten(value.numpy(), value.metadata)
    note = texts.pop(NOTE, None)
    stem, tag = path.name.removesuffix(shards.SUFFIX), os.urandom(4).hex()
    parts = list(shards.split(arrays, shard_size))
    named = {
        f"{stem}-{tag}-{i:05}-of-{len(parts):05}.safetensors": part
        for i, part in enumerate(parts, 1)
    }
    encoded = {name: safetensors.encode(part, texts) for name, part in named.items()}
    earlier: set[str] = set()
    with suppress(OSError, TensorlibError):
        earlier = {*shards.parse_index(jsontext.parse(path.read_bytes())).weight_map.values()}
    ours = re.compile(re.escape(stem) + r"-[0-9a-f]{8}-\d+-of-\d+\.safetensors")
    unwanted = set(named)
    try:
        for name, shard in encoded.items():
            _replace(path.with_name(name), shard.chunks)
        _replace(path, [shards.encode_index(named, note)])
        unwanted = set(filter(ours.fullmatch, earlier))
    finally:
        for name in unwanted:
            path.with_name(name).unlink(missing_ok=True)
