"""Replies that are made from a stored object: here if the work is light, else in a helper."""

import math
import os
from contextlib import ExitStack
from io import FileIO
from itertools import chain
from typing import Any

from fastapi import Request, Response

from tensorlib._core.directory import Directory
from tensorlib._core.dtype import Array
from tensorlib._core.limits import KIB, MIB
from tensorlib._core.mapped import MappedObject
from tensorlib._core.mapping import Mapping
from tensorlib._core.nodes import (
    BundleNode,
    ColumnNode,
    Node,
    Selected,
    TensorNode,
    has_at_most,
    node_of,
    table_columns,
)
from tensorlib._core.objectfile import Header, read_format, read_manifest_size
from tensorlib._core.selection import Part
from tensorlib._core.specs import spec_of
from tensorlib._formats.rendering import node_count

from ..store.engine import Engine, Record
from ..work import workers
from . import contents, streaming
from .descriptors import View, choose, descriptor, header_in, select
from .exchange import engine_of
from .relay import Relay

# "Light" work takes the event loop a few milliseconds at most. All else goes to a helper.
_LIGHT_MANIFEST_BYTES = 16 * KIB
_LIGHT_MANIFEST_NODES = 300
_LIGHT_SCHEMA_BYTES = 64 * KIB
# In numbers and lists to encode: the most that is light, and the most that is a brief job.
_LIGHT_VALUES = 16 * KIB
_BRIEF_VALUES = MIB
_LIGHT_COPY = 256 * KIB  # numbers that are only copied, for a list of rows
_VALUES_PER_TENSOR = 512  # about what a member of a zip costs
# These are a header and then the values as they are, so their work does not grow with the data.
_PLAIN_FORMATS = (None, "npy", "raw", "safetensors")


def view_of(engine: Engine, *part: str | None) -> View:
    """``part`` is a member, a slice and a list of rows, as far as the request has them."""
    return View(engine.path, engine.settings.advertise, *part)


def light_header(engine: Engine, record: Record) -> Header | None:
    """An object's header; None if it is too large for the event loop."""
    with FileIO(engine.open_as_is(record)) as file:
        if read_manifest_size(file.fileno()) > _LIGHT_MANIFEST_BYTES:
            return None
        header = header_in(file.fileno())
    is_tiny = len(header.manifest) <= _LIGHT_MANIFEST_NODES  # a node takes a byte or more
    return header if is_tiny or has_at_most(header.decode(), _LIGHT_MANIFEST_NODES) else None


def _is_slow_to_open(node: Selected) -> bool:
    """A column may load pyarrow, which alone would hold up every request. A table's schema, and
    any hidden column such as a frame's index, are read with its members."""
    if any(isinstance(each, ColumnNode) for each in node.members()):
        return True
    manifest = node.manifest
    tables = list(manifest.tables.values()) if manifest.tables and type(node) is BundleNode else []
    schemas = (node_of(manifest, raw, ()).nbytes for parts in tables for raw in parts[:1])
    return sum(schemas) > _LIGHT_SCHEMA_BYTES or any(map(spec_of, chain.from_iterable(tables)))


def _value_count(part: Part) -> int:
    """An estimate for a column, where each few bytes count as a value."""
    node = part.node
    if isinstance(node, TensorNode):
        return math.ceil(node_count(node.layout.shape) * part.share)
    members = list(node.members())
    values = sum(
        node_count(each.entry.shape) if isinstance(each, TensorNode) else each.nbytes // 8
        for each in members
    )
    return _VALUES_PER_TENSOR * len(members) + math.ceil(values * part.share)


def _pages(node: Node, rows: range | Array | None) -> float:
    """How many it takes to read some rows of a tensor. Nothing so simple bounds a plain list."""
    if not isinstance(node, TensorNode):
        return math.inf
    shape, strides = node.layout.shape, [step * node.entry.itemsize for step in node.layout.strides]
    if rows is None:
        return streaming.pages_touched(shape, strides)
    return len(rows) * (streaming.pages_touched(shape[1:], strides[1:]) + 1)


def is_light(part: Part, most: int) -> bool:
    """Whether the event loop may go through all of its values."""
    node, rows = part
    if _value_count(part) > most or _is_slow_to_open(node):
        return False
    if rows is None and not isinstance(node, TensorNode):
        return True
    return sum(_pages(each, rows) for each in table_columns(node)) <= streaming.FEW_PAGES


async def described(
    request: Request, record: Record, status: int, view: View | None = None
) -> Response:
    """Reply with the descriptor of a resident object, or of a view of it."""
    engine = engine_of(request)
    engine.expose(record)
    view, header = view or view_of(engine), light_header(engine, record)
    if header is None:
        response = await respond(request, record, None, contents.descriptor, view)
        response.status_code = status
        return response
    body = b"".join(descriptor(header, view, select(header, view)))
    return Response(body, status, {"ETag": f'"{header.version}"'}, "application/json")


async def values(request: Request, record: Record, view: View, format: str | None) -> Response:
    # Without the header nothing bounds the work: tied tensors make even a small object long.
    engine = engine_of(request)
    header, brief = light_header(engine, record), format in _PLAIN_FORMATS
    if header is None:
        with FileIO(engine.open_as_is(record)) as file:  # a later format may default to Arrow
            brief = brief and (format is not None or read_format(file.fileno()) == 1)
    else:
        part = choose(header, view)
        if format in _PLAIN_FORMATS and not _is_slow_to_open(part.node):
            is_here = view.take is None or is_light(part, _LIGHT_COPY)
        else:
            brief = _value_count(part) <= _BRIEF_VALUES
            is_here = format in ("json", "npz") and is_light(part, _LIGHT_VALUES)
        header = header if is_here else None
    return await respond(request, record, header, contents.values, view, format, brief=brief)


async def respond(
    request: Request,
    record: Record,
    header: Header | None,
    producer: contents.Producer,
    *args: Any,
    brief: bool = True,
) -> Response:
    """Reply with what a producer makes of an object. ``produce`` explains the arguments."""
    headers: dict[str, str] = {}
    body = produce(engine_of(request), record, header, headers, producer, *args, brief=brief)
    return await streaming.reply(request, body, headers, header is None)


def produce(
    engine: Engine,
    record: Record,
    header: Header | None,
    headers: dict[str, str],
    producer: contents.Producer,
    *args: Any,
    brief: bool = True,
) -> streaming.Pieces:
    """A body from a resident object, which is held until the body ends.

    Given a ``header``, the producer runs here, and without one in a helper: the one for brief jobs
    if ``brief`` and the manifest's size allow. ``headers`` is complete after the first piece.
    """
    store, encrypted = engine.path, bool(engine.settings.tls_cert)
    with ExitStack() as stack:
        file = stack.enter_context(FileIO(engine.open_as_is(record)))
        size = os.fstat(file.fileno()).st_size
        if header is None:
            brief = brief and read_manifest_size(file.fileno()) <= workers.BRIEF_BYTES
            relay = Relay(engine.spill_path, brief, streaming.piece_size)
            mapped = Mapping(file.fileno(), size, copy_on_write=False)
            segments = relay.segments(file, mapped, headers, store, producer, args)
            stack.pop_all()
            return streaming.pieces(segments, headers, mapped, encrypted)
        stored = MappedObject(Directory(store, copy_on_write=False), file.fileno(), header, size)
    found, made = producer(stored, *args)
    headers.update(found)
    return streaming.pieces(streaming.each(made), headers, stored.mapping, encrypted)
