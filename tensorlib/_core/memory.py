"""Arrays over memory that something else owns."""

import ctypes
from collections.abc import Callable
from functools import lru_cache
from pickle import PickleBuffer
from typing import Any

import numpy as np

from .dtype import Array, DType, check_axes
from .layout import Layout, fields
from .native import native

# NumPy makes an array that it is given as a buffer the `base` of every later view, and SciPy
# copies a view that is much smaller than its base. Behind a plain buffer, each tensor is its own.
as_buffer: Callable[[Any], Any] = PickleBuffer


class Alias:
    """What NumPy makes an array from. The array keeps `owner` alive."""

    def __init__(self, owner: object, interface: dict[str, Any]) -> None:
        self.owner = owner
        self.__array_interface__ = interface


def bytes_at(address: int, size: int, owner: object, *, writable: bool) -> Array:
    """A byte array over raw memory, which keeps `owner` alive."""
    interface = {"data": (address, not writable), "shape": (size,), "typestr": "|u1", "version": 3}
    return np.asarray(Alias(owner, interface))


def _as_writable(array: Array) -> Array | None:
    """The same memory with no read-only flag, if it is aligned and of one of NumPy's own dtypes."""
    if not array.flags.aligned or array.dtype.isbuiltin == 2:
        return None
    interface = array.__array_interface__
    interface["data"] = (interface["data"][0], False)
    return np.asarray(Alias(array, interface))


as_writable: Callable[[Array], Array | None] = native.as_writable if native else _as_writable


@lru_cache(maxsize=1024)
def _in_bytes(strides: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(stride * itemsize for stride in strides)


def array_at(memory: Array, start: int, dtype: DType, layout: Layout) -> Array:
    """The array of a layout whose position 0 is `start` bytes into the memory."""
    shape, strides, offset = fields(layout)
    size = dtype.itemsize
    try:
        if 0 in shape:
            return np.ndarray(shape, dtype, memory)
        steps = _in_bytes(strides, size)
        return np.ndarray(shape, dtype, as_buffer(memory), start + offset * size, steps)
    except ValueError:
        check_axes(len(shape))
        raise


def address_of(array: Array) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


_first_byte: Callable[[Any], Any] = ctypes.c_char.from_buffer


def aligned_bytes(size: int) -> Array:
    """New memory on a 64-byte boundary, which every framework can share."""
    memory = np.empty(size + 64, np.uint8)
    start = -ctypes.addressof(_first_byte(memory)) % 64  # quicker than address_of
    return memory[start : start + size]


def kernel_figure(path: str, field: str) -> int:
    """The bytes that a file such as /proc/meminfo gives in KiB."""
    with open(path) as file:
        return int(file.read().partition(f"{field}:")[2].split()[0]) * 1024
