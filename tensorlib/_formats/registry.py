"""The table of file formats. To add one, write a module that reads and writes it, and add a row."""

import re
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from .._core.errors import InvalidInput, UnsupportedType
from .._core.text import quoted
from . import archive, foreign, jsontext, npy, safetensors
from .structure import Reader, Writer

HEAD_BYTES = 64  # enough to tell any format


class Format(NamedTuple):
    name: str
    suffixes: tuple[str, ...]
    media_type: str
    magic: bytes | None  # a regular expression for a file's first bytes
    read: Reader | None
    write: Writer


def _on_first_use(module: str, *functions: str) -> list[Callable[..., Any]]:
    """Functions of a module that imports pyarrow, which is slow and which few files need."""

    def call(function: str, *args: Any) -> Any:
        return getattr(import_module(f".{module}", __package__), function)(*args)

    return [partial(call, function) for function in functions]


_ARROW = _on_first_use("ipc", "read", "write_file")
_ARROWS = _on_first_use("ipc", "read", "write_stream")
_PARQUET = _on_first_use("parquet", "read", "write")
_SAFETENSORS = safetensors.read, safetensors.write
_JSON_START = rb"[\xef\xbb\xbf\xff\xfe\0 \t\r\n]*([\[{]|\Z)"  # in any encoding
_BINARY, _APACHE = "application/octet-stream", "application/vnd.apache."

# The first magic that matches wins. The length that safetensors starts with can look like any
# other magic, so it comes first, and an Arrow stream starts like a byte order mark of JSON.
_ROWS = [
    Format("safetensors", (".safetensors",), _BINARY, rb"(?s).{4}\0{4}\s*\{", *_SAFETENSORS),
    Format("npy", (".npy",), _BINARY, rb"\x93NUMPY", npy.read, npy.write),
    Format("npz", (".npz",), "application/zip", b"PK(\3\4|\5\6)", archive.read, archive.write),
    Format("arrow", (".arrow", ".feather", ".ipc"), f"{_APACHE}arrow.file", rb"ARROW1", *_ARROW),
    Format("arrows", (".arrows",), f"{_APACHE}arrow.stream", rb"\xff{4}", *_ARROWS),
    Format("parquet", (".parquet", ".pq"), f"{_APACHE}parquet", rb"PAR1", *_PARQUET),
    Format("json", (".json",), "application/json", _JSON_START, jsontext.read, jsontext.write),
    Format("raw", (".raw",), _BINARY, None, None, npy.write_raw),
]
FORMATS = {row.name: row for row in _ROWS}
WITH_INDEX = ("arrow", "arrows", "parquet")  # those that keep the index of a data frame
_SUFFIXES = {suffix: row.name for row in _ROWS for suffix in row.suffixes}


def named(name: str) -> Format:
    if name not in FORMATS:
        raise InvalidInput(f"{quoted(name)} is not a format; use one of {', '.join(FORMATS)}")
    return FORMATS[name]


def format_of(path: str) -> str:
    """The name of the format that a path's suffix stands for."""
    if (suffix := Path(path).suffix.lower()) not in _SUFFIXES:
        raise InvalidInput(
            f"cannot tell a format from the name {quoted(path)}; end it in one of "
            f"{', '.join(_SUFFIXES)}, or give the format"
        )
    return _SUFFIXES[suffix]


def detect(head: bytes, path: str | None = None, is_local: bool = True) -> str:
    """The name of the format of a file that begins with these ``HEAD_BYTES`` bytes.

    Its path serves only to explain a refusal.
    """
    if not head:
        raise InvalidInput("the file is empty")
    found = next((row.name for row in _ROWS if row.magic and re.match(row.magic, head)), None)
    if found is None or (found == "json" and foreign.only_resembles_json(head, path)):
        raise UnsupportedType(foreign.explain(head, path, is_local))
    return found
