"""NumPy's .npy."""

import ast
import io
import re

import numpy as np

from .._core.dtype import Array, DType, kind_of, resolve
from .._core.errors import InvalidInput, LimitExceeded, UnsupportedType
from .._core.layout import checked_shape
from .._core.payload import Region
from .._core.text import quoted
from .detect import PICKLE_ADVICE, check_length
from .structure import Encoded, Segment

_LONGEST_HEADER = 10_000  # NumPy's own limit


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
    text = head[10 if head[6] == 1 else 12 : end].decode("latin-1").replace("\\", "/")
    try:
        fields = ast.literal_eval(re.sub(r"(?<=[0-9])L\b", "", text).strip())  # Python 2 wrote 2L
        descr, column_major, shape = fields["descr"], fields["fortran_order"], fields["shape"]
        if (
            type(column_major) is not bool
            or type(shape) is not tuple
            or {*map(type, shape)} - {int}
        ):
            raise ValueError
    except (ValueError, SyntaxError, TypeError, LookupError, RecursionError, MemoryError):
        raise InvalidInput(f"the .npy header is malformed: {quoted(text.strip(), 100)}") from None
    region = Region(_dtype(descr), checked_shape(shape), end, column_major, fd)
    check_length("the .npy file", end + region.nbytes, size)
    return region


def _dtype(descr: object) -> DType:
    if not isinstance(descr, str):
        raise UnsupportedType("structured arrays are not supported; put one array for each field")
    code = descr.lstrip("<>|=")
    if code.startswith("O"):
        raise UnsupportedType(f"the array has dtype object, so it is a pickle; {PICKLE_ADVICE}")
    if code in ("V1", "V2", "f1"):
        raise UnsupportedType(
            f"the dtype {quoted(descr)} is what numpy.save leaves of bfloat16 and float8, and the "
            "type is lost; use safetensors for those"
        )
    return resolve(descr)


def check_dtype(dtype: DType) -> None:
    if kind_of(dtype).extended:
        raise UnsupportedType(f".npy and .npz cannot hold {dtype}; use safetensors or raw")


def encode(array: Array) -> Encoded:
    check_dtype(array.dtype)
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(array))
    segments: list[Segment] = [header.getvalue(), array.T if array.flags.fnc else array]
    return Encoded(iter(segments), header.tell() + array.nbytes)
