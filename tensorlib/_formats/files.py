"""Loading files from paths, URLs and open files, and saving them, in any format of the registry."""

import io
import os
import re
import stat
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing, suppress
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import IO, Any, TypeAlias, TypeVar

from .._core import limits
from .._core.arguments import Readable
from .._core.errors import InvalidInput, StoreFull, TensorlibError, UnsupportedType
from .._core.manifest import dotted
from .._core.payload import Payload
from .._core.tables import indexed
from .._core.text import quoted, warn
from .._ingest import plan
from .._stored import to_arrays
from . import feeds, jsontext, safetensors, shards, urls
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
_Copies: TypeAlias = Callable[[feeds.Feed], IO[bytes]]  # gives a temporary file with its bytes
_Reading: TypeAlias = Callable[[ReadOptions, ExitStack], Loaded]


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


def _read(path: Any, copies: _Copies, options: ReadOptions, stack: ExitStack) -> Loaded:
    """Takes a `Path` or a `urls.Remote`."""
    if path.is_dir():
        found = shards.weights_among([each.name for each in path.iterdir() if each.name[0] != "."])
        if not found:
            from . import folders  # which imports pyarrow

            return folders.read(path, options)
        if len(found) > 1:
            raise InvalidInput("it is a folder without one safetensors file or index; name a file")
        path /= found[0]
    if isinstance(path, Path):
        return _read_file(_open(path, stack), path, options, stack)
    return _read_feed(path.feed(), path, copies, options)


def _read_file(
    file: IO[bytes], path: Path | None, options: ReadOptions, stack: ExitStack
) -> Loaded:
    if _detect(file) != "json":
        return describe(file, options)

    def read_shard(place: Path) -> Any:
        shard = _open(place, stack)
        _check_shard(_detect(shard))
        return safetensors.describe_file(shard.fileno())

    return _read_json(jsontext.parse_file(file.fileno()), path, read_shard, options)


def _read_feed(feed: feeds.Feed, path: Any, copies: _Copies, options: ReadOptions) -> Loaded:
    format, orders = feed.format(), count()
    if format == "npy":
        refuse_columns(options.columns)
        return feed.npy(), {}
    if format == "safetensors":
        return unflatten(*feed.safetensors(options.columns), options.columns)
    if format != "json":
        return describe(copies(feed), options)

    def read_shard(place: urls.Remote) -> Any:
        # Closed until its turn, as a server would not wait for the shards before it.
        with closing(place.feed()) as shard:
            _check_shard(shard.format())
            return shard.safetensors(options.columns, next(orders))

    return _read_json(jsontext.parse(feed.head(limits.JSON_BYTES + 1)), path, read_shard, options)


def _check_shard(format: str) -> None:
    if format != "safetensors":
        raise UnsupportedType("it is not safetensors")


def _read_json(
    document: Any, path: Any, read: Callable[[Any], Any], options: ReadOptions
) -> Loaded:
    if not shards.is_index(document):
        refuse_columns(options.columns)
        return jsontext.decode(document)
    if path is None:
        raise InvalidInput("it is an index of shards; give its path or URL, so that they are found")

    def read_shard(name: str) -> Any:
        try:
            return read(path.with_name(name))
        except FileNotFoundError:
            raise shards.missing(name) from None
        except TensorlibError as error:
            raise type(error)(f"shard {quoted(name)}: {error}") from None

    return unflatten(*shards.gather(document, read_shard), options.columns)


def _temporary_copies(progress: feeds.Progress | None, stack: ExitStack) -> _Copies:
    @cache
    def copy_of(feed: feeds.Feed) -> IO[bytes]:
        file, done = stack.enter_context(tempfile.TemporaryFile()), 0  # noqa: SIM115

        def advance(nbytes: int) -> None:
            nonlocal done
            done += nbytes
            if progress:
                progress(done, feed.size or 0)

        feed.copy_to(file, advance)
        return file

    return copy_of


def _reading_of(given: feeds.Given, copies: _Copies, stack: ExitStack) -> _Reading:
    if (file := given.as_ordinary(stack)) is not None:
        return partial(_read_file, file, None)
    name = given.name and os.path.basename(urls.shown(given.name))
    feed = stack.enter_context(closing(feeds.Feed(given.open, name)))
    return lambda options, _: _read_feed(feed, None, copies, options)


def load_file(
    source: str | os.PathLike[str] | Readable,
    columns: Columns,
    copy: Callable[[Loaded], T],
    progress: feeds.Progress | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> T:
    """Give the contents of a file or a folder to ``copy``, and once more after a wrong guess.

    ``progress`` hears of the bytes that go into temporary files.
    """
    if columns is not None:
        columns = [columns] if isinstance(columns, str) else [*columns]
    if storage_options and not (isinstance(source, str) and "://" in source):
        raise InvalidInput("storage_options= is only for a URL; leave it out")
    is_path = isinstance(source, str | os.PathLike) and not isinstance(source, io.IOBase)
    path: Any = source if is_path else feeds.Given(source)
    name = os.fspath(path) if is_path else path.name
    guesses: list[bool] = []

    def attempt(read: _Reading, options: ReadOptions) -> T:
        with ExitStack() as stack:
            return copy(read(options, stack))

    try:
        with ExitStack() as stack:  # so that nothing is downloaded twice
            copies = _temporary_copies(progress, stack)
            if not is_path:
                read = _reading_of(path, copies, stack)
            elif urls.is_url(path):
                site = urls.Site(path, storage_options or {}, progress, stack)
                read = partial(_read, site.root, copies)
            elif missing := urls.mistyped(name):
                raise missing
            else:
                read = partial(_read, Path(path), copies)
            try:
                return attempt(read, ReadOptions(columns, on_guess=lambda: guesses.append(True)))
            except (InvalidInput, StoreFull):  # the guess may have been too large
                if not guesses:
                    raise
            return attempt(read, ReadOptions(columns))
    except (InvalidInput, UnsupportedType) as error:
        what = quoted(urls.shown(name)) if name is not None else "the open file"
        raise type(error)(f"cannot load {what}: {error}") from None


def _replace(path: Path, chunks: Iterable[bytes | memoryview], advance: Progress) -> None:
    if path.exists() and not path.is_file():
        raise InvalidInput(f"{quoted(str(path))} is not a regular file; name one")
    path = path.resolve()  # through a symbolic link, as a plain write would go
    unfinished = path.with_name(f".tensorlib-{os.urandom(6).hex()}.partial")
    try:
        with unfinished.open("xb") as file:
            with suppress(FileNotFoundError):
                os.fchmod(file.fileno(), stat.S_IMODE(path.stat().st_mode))
            for chunk in chunks:
                written = file.write(chunk)
                if advance:
                    advance(written)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(OSError):
            unfinished.unlink()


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
