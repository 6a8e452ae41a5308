"""NumPy's .npy, and raw bytes, which are the same without a header."""

import ast
import io
import math
import os
import re
import sys
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from .._core.columns import ArrowData, ColumnData, bytes_of, is_column_dtype
from .._core.descr import dtype_of
from .._core.dtype import KINDS, Array, DType, kind_of
from .._core.errors import InvalidInput, LimitExceeded, UnsupportedType
from .._core.layout import checked_shape
from .._core.packing import Packed, pack_array
from .._core.payload import Region, Stream
from .._core.text import quoted
from .structure import (
    PICKLE_ADVICE,
    Encoded,
    Loaded,
    Metadata,
    ReadOptions,
    check_length,
    refuse_column,
    refuse_columns,
)

_LONGEST_HEADER = 10_000  # NumPy's own limit
_TYPE_LOST = re.compile(rb"""[{,]\s*['"]descr['"]\s*:\s*['"]([<>|=]?(?:V1|V2|f1))['"]""")
_STRING_OR_LONG = re.compile(rb"""('(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?)|(?<=[0-9])L\b""")
_ESCAPE = re.compile(rb"""\\[\\'"nrtxuU]""")  # those that repr writes


def header_size(head: bytes) -> int:
    """Where the data begins, from the first 12 bytes."""
    if len(head) < 12 or not head.startswith(b"\x93NUMPY"):
        raise InvalidInput("the .npy file is truncated, or is not one")
    if head[6] not in (1, 2, 3):
        raise InvalidInput(f"the .npy format version {head[6]} is unknown; save it with numpy.save")
    start = 10 if head[6] == 1 else 12
    length = int.from_bytes(head[8:start], "little")
    if length > _LONGEST_HEADER:
        raise LimitExceeded(f"the .npy header has {length} bytes, over {_LONGEST_HEADER}")
    return max(12, start + length)


def describe(head: bytes, size: int | None, fd: int = -1) -> Region:
    """The array in a file that begins with ``head`` and has ``size`` bytes, if that is known."""
    end = header_size(head)
    if len(head) < end:
        raise InvalidInput("the .npy file is truncated within its header")
    shape, column_major, dtype = _parse(head[10 if head[6] == 1 else 12 : end], head[6] == 3)
    if dtype.hasobject:
        raise UnsupportedType(f"the array has dtype object, so it is a pickle; {PICKLE_ADVICE}")
    if not is_column_dtype(dtype):
        kind_of(dtype)
    region = Region(dtype, checked_shape(shape), end, column_major, fd)
    if math.prod(filter(None, region.shape)) * max(dtype.itemsize, 1) > sys.maxsize:
        raise LimitExceeded(f"the shape {region.shape} is more than this machine can address")
    check_length("the .npy file", end + region.nbytes, size)
    return region


def _parse(text: bytes, is_utf8: bool) -> tuple[tuple[int, ...], bool, DType]:
    if lost := _TYPE_LOST.search(text):
        raise UnsupportedType(
            f"the dtype {quoted(lost[1].decode())} is what numpy.save leaves of bfloat16 and "
            "float8, and the type is lost; use safetensors for those"
        )
    # Python 2 wrote integers such as 2L.
    text = _STRING_OR_LONG.sub(lambda found: found[1] or b"", text).strip()
    shown = quoted(text.decode("latin-1"), 100)
    try:
        if b"\\" in _ESCAPE.sub(b"", text):  # Python would warn of it
            raise ValueError
        fields = ast.literal_eval(text.decode("utf-8" if is_utf8 else "latin-1"))
        descr, column_major, shape = map(fields.pop, ("descr", "fortran_order", "shape"))
        kinds = type(column_major), type(shape), {int, *map(type, shape)}
        if fields or kinds != (bool, tuple, {int}):
            raise ValueError
    except Exception:  # Python's parser raises errors of many kinds
        raise InvalidInput(f"the .npy header is malformed: {shown}") from None
    try:
        return shape, column_major, dtype_of(descr)
    except ValueError:
        raise UnsupportedType(
            f"the .npy header names no known dtype: {shown}; use one of {', '.join(KINDS)}, or "
            "NumPy's strings, times or records"
        ) from None


def streamed(region: Region, stream: Callable[[Region], Stream]) -> Stream | Packed:
    """The array of a file that can only be read forwards."""
    if not is_column_dtype(region.dtype):
        return stream(region)
    return pack_array(region.dtype, region.shape, stream(bytes_of(region)), region.column_major)


def read(file: IO[bytes], options: ReadOptions) -> Loaded:
    refuse_columns(options.columns)
    fd = file.fileno()
    return describe(os.pread(fd, 12 + _LONGEST_HEADER, 0), os.fstat(fd).st_size, fd), {}


def _one_member(value: Any, format: str) -> Array | ColumnData:
    if not isinstance(value, np.ndarray | ColumnData):
        raise UnsupportedType(
            f"{format} holds one tensor, and this is a bundle; choose a member, or use "
            "safetensors or npz, or for a table arrow or parquet"
        )
    return value


def write_raw(value: Any, metadata: Metadata, immutable: bool) -> Encoded:
    refuse_column(value, "raw")
    array: Any = _one_member(value, "raw")
    return Encoded(iter([array]), array.nbytes)


class _Literal(str):
    """Python text that goes into a header as it is."""

    __repr__ = str.__str__


def header_of(member: Array | ColumnData, format: str, name: str | None = None) -> bytes:
    """The start of its .npy file. It raises if there can be none."""
    if isinstance(member, ArrowData):  # NumPy would pad its text, and pickle anything else
        refuse_column(member, format, name)
    array = member if isinstance(member, np.ndarray) else member.numpy(False)
    if array is member and kind_of(array.dtype).extended:
        raise UnsupportedType(f".npy and .npz cannot hold {array.dtype}; use safetensors or raw")
    # With escapes, version 1 of the format holds any name of a field.
    descr = _Literal(ascii(np.lib.format.dtype_to_descr(array.dtype)))
    fields = {"descr": descr, "fortran_order": array.flags.fnc, "shape": array.shape}
    header = io.BytesIO()
    if len(descr) <= _LONGEST_HEADER:
        np.lib.format.write_array_header_1_0(header, fields)
    if not 0 < header.tell() - 10 <= _LONGEST_HEADER:
        raise LimitExceeded(
            f"the fields of this dtype take more than the {_LONGEST_HEADER} bytes of a header "
            "that numpy.load reads; use arrow or parquet"
        )
    return header.getvalue()


def write(value: Any, metadata: Metadata, immutable: bool) -> Encoded:
    member = _one_member(value, "npy")
    header = header_of(member, "npy")
    array = member if isinstance(member, np.ndarray) else member.numpy(False)
    array = array.T if array.flags.fnc else array
    if not isinstance(member, np.ndarray) and array.nbytes:
        # As plain words, since a copy by fields would leave old memory in their gaps.
        array = array.squeeze()[..., None].view(f"u{math.gcd(array.itemsize, 8)}")
    return Encoded(iter([header, array] if array.nbytes else [header]), len(header) + array.nbytes)
