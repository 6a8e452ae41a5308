"""A value on its way into the store: its manifest, and where each tensor's bytes come from."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import msgspec

from .dtype import Array, DType
from .index import Shape
from .manifest import Entry


class Region(msgspec.Struct, frozen=True):
    """A compact tensor at a position in a file, in the byte order of its dtype."""

    dtype: DType
    shape: Shape
    position: int
    column_major: bool = False
    fd: int = -1

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Stream(msgspec.Struct, frozen=True):
    """A compact tensor whose elements come as a series of arrays."""

    dtype: DType
    shape: Shape
    chunks: Callable[[], Iterator[Array]]
    column_major: bool = False
    order: int = 0  # streams are read in this order, as a source may only go forwards


Part: TypeAlias = Array | Region | Stream


class Payload(NamedTuple):
    manifest: bytes
    data_size: int
    parts: list[tuple[Entry, Part]]  # by offset; tied tensors appear once
