"""Stored tensors and bundles pickle as handles, and attach when they are unpickled."""

import os
from contextlib import suppress
from functools import lru_cache
from typing import Any

from .._bundle import Bundle, make_bundle
from .._column import make_column
from .._core import protocol
from .._core.dtype import numpy_dtype
from .._core.errors import (
    NotFound,
    ServiceUnavailable,
    TensorlibError,
)
from .._core.handle import Handle, Path, Place, View, parse_handle
from .._core.layout import Layout, fields
from .._core.native import native
from .._core.nodes import rows_of_view
from .._pickled import make_pickled
from .._source import Source, Sourced
from .._tensor import Tensor, make_tensor
from .attach import find, find_quickly
from .connection import Link, link_to
from .deferred import Deferred
from .opening import Attached

_parse = lru_cache(maxsize=256)(parse_handle)  # a worker is sent many views of a few objects


def reduce_handle(whole: Handle, writable: bool, receiver: Link | None) -> tuple[Any, ...]:
    if receiver is None:
        return _unpickle_source, (str(whole), writable, None)
    return _unpickle_table, (str(whole), receiver.directory.path, receiver.directory.copy_on_write)


def reduce_source(source: Attached) -> tuple[Any, ...]:
    # Pickle calls this once for all the views in one pickle, so they share one mapping.
    token = None
    writable = source.memory.flags.writeable
    if source.header.version and not (source.header.name and source.is_current()):
        token = os.urandom(16)
        with suppress(ServiceUnavailable, NotFound):  # a stopped service frees nothing
            source.link.call_if_up(protocol.Pin(source.header.id, token))
    # Left out by default, so that workers of release 1 can unpickle it.
    read_only = () if source.directory.copy_on_write else (False,)
    return _unpickle_source, (str(source.whole()), writable, token, *read_only)


def reduce_value(value: Sourced) -> tuple[Any, ...]:
    source, place = value.__tensorlib_part__()
    if isinstance(value, Tensor):
        return _unpickle_tensor, (source, place.member, value.dtype.name, *fields(value.layout))
    if isinstance(value, Bundle):
        return make_bundle, (source, place.path)
    return _unpickle_packed, (source, place.path, place.view)


def _unpickle_source(
    text: str, writable: bool, token: bytes | None, copy_on_write: bool = True
) -> Source:
    # An error here would kill a pool's result thread and hang its caller.
    whole = _parse(text)
    try:
        source = find_quickly(whole) if copy_on_write and not writable else None
        source = source or find(whole, writable and bool(whole.version), None, copy_on_write)
    except (TensorlibError, OSError):
        source = None
    if source is None:
        return Deferred(whole, writable)
    if token is not None:
        with suppress(TensorlibError, OSError):
            source.link.call_if_up(protocol.Unpin(whole.id, token))
    return source


def _unpickle_table(text: str, receiver: str, copy_on_write: bool) -> Source:
    """A new process on the same machine may know of no store to fetch the parts into."""
    link_to(receiver, copy_on_write=copy_on_write)
    return _unpickle_source(text, False, None, copy_on_write)


def _unpickle_tensor(source: Source, member: int, dtype: str, *view: Any) -> Any:
    if native and (tensor := native.load(source, (), member, view)) is not None:
        return tensor
    if isinstance(source, Attached):
        return source.load(Place((), member, view))
    return make_tensor(source, member, 0, numpy_dtype(dtype), Layout(*view))


def _unpickle_packed(source: Source, path: Path, rows: View | None) -> Any:
    """A column, or with no rows a pickled object."""
    if isinstance(source, Attached):
        with suppress(TensorlibError):  # such as a missing pyarrow: its first use says so
            return source.load(Place(path, None, rows))
    if rows is None:
        return make_pickled(source, path, None)
    return make_column(source, path, rows_of_view(rows), None)
