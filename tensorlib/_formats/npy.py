"""NumPy's .npy, and raw bytes, which are the same without a header."""

import io
import os
import re
from typing import IO, Any

import numpy as np

from .._core.dtype import KINDS, Array, DType, kind_of
from .._core.errors import InvalidInput, LimitExceeded, UnsupportedType
from .._core.layout import checked_shape
from .._core.payload import Region
from .._core.text import quoted
from .structure import (
    PICKLE_ADVICE,
    Encoded,
    Loaded,
    Metadata,
    ReadOptions,
    Segment,
    check_length,
    refuse_columns,
)

_LONGEST_HEADER = 10_000  # NumPy's own limit
_TYPE_LOST = re.compile(rb"""['"]descr['"]\s*:\s*['"]([<>|=]?(?:V1|V2|f1))['"]""")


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
    """The tensor in a file that begins with ``head`` and has ``size`` bytes, if that is known."""
    end = header_size(head)
    if len(head) < end:
        raise InvalidInput("the .npy file is truncated within its header")
    shape, column_major, dtype = _parse(head[10 if head[6] == 1 else 12 : end])
    if dtype.kind == "O":
        raise UnsupportedType(f"the array has dtype object, so it is a pickle; {PICKLE_ADVICE}")
    if dtype.names is not None:
        raise UnsupportedType("structured arrays are not supported; put one array for each field")
    kind_of(dtype)
    region = Region(dtype, checked_shape(shape), end, column_major, fd)
    check_length("the .npy file", end + region.nbytes, size)
    return region


def _parse(text: bytes) -> tuple[tuple[int, ...], bool, DType]:
    if lost := _TYPE_LOST.search(text):
        raise UnsupportedType(
            f"the dtype {quoted(lost[1].decode())} is what numpy.save leaves of bfloat16 and "
            "float8, and the type is lost; use safetensors for those"
        )
    # NumPy would warn of Python 2's integers, such as 2L, and Python of unknown escapes.
    text = re.sub(rb"(?<=[0-9])L\b", b"", text).replace(b"\\", b"/").strip()
    try:
        # The versions differ only in the length's size and in the encoding of field names.
        header = io.BytesIO(len(text).to_bytes(4, "little") + text)
        shape, column_major, dtype = np.lib.format.read_array_header_2_0(header)
        if bool in map(type, shape):
            raise ValueError
    except Exception as error:  # NumPy lets the errors of Python's own parser through
        shown = quoted(text.decode("latin-1"), 100)
        if str(error).startswith("descr is not"):
            raise UnsupportedType(
                f"the .npy header names no known dtype: {shown}; use one of {', '.join(KINDS)}"
            ) from None
        raise InvalidInput(f"the .npy header is malformed: {shown}") from None
    return shape, column_major, dtype


def read(file: IO[bytes], options: ReadOptions) -> Loaded:
    refuse_columns(options.columns)
    fd = file.fileno()
    return describe(os.pread(fd, 12 + _LONGEST_HEADER, 0), os.fstat(fd).st_size, fd), {}


def check_dtype(dtype: DType) -> None:
    if kind_of(dtype).extended:
        raise UnsupportedType(f".npy and .npz cannot hold {dtype}; use safetensors or raw")


def _one_tensor(value: Any, format: str) -> Array:
    if not isinstance(value, np.ndarray):
        raise UnsupportedType(
            f"{format} holds one tensor, and this is a bundle; choose a member, or use "
            "safetensors or npz"
        )
    return value


def write_raw(value: Any, metadata: Metadata, immutable: bool) -> Encoded:
    array = _one_tensor(value, "raw")
    return Encoded(iter([array]), array.nbytes)


def write(value: Any, metadata: Metadata, immutable: bool) -> Encoded:
    array = _one_tensor(value, "npy")
    check_dtype(array.dtype)
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(array))
    segments: list[Segment] = [header.getvalue(), array.T if array.flags.fnc else array]
    return Encoded(iter(segments), header.tell() + array.nbytes)
