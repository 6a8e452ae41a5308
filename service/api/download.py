"""Replies that are made from a stored object: here if the work is light, else in a helper."""

import math
import os
from contextlib import ExitStack
from io import FileIO
from itertools import chain
from typing import Any

import msgspec
from fastapi import HTTPException, Request, Response

from tensorlib._core import bases
from tensorlib._core.dtype import Array
from tensorlib._core.limits import KIB, MIB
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
from tensorlib._core.objectfile import Header, read_manifest_size
from tensorlib._core.selection import Part
from tensorlib._core.specs import spec_of
from tensorlib._formats.rendering import node_count

from ..store.engine import Engine, Record
from ..work import workers
from . import contents, selections, streaming
from .descriptors import View, choose, descriptor, header_in, select
from .exchange import engine_of
from .gathering import Opened
from .relay import Relay

# "Light" work takes the event loop a few milliseconds at most. All else goes to a helper.
_LIGHT_MANIFEST_BYTES = 16 * KIB
_LIGHT_MANIFEST_NODES = 300
_LIGHT_SCHEMA_BYTES = 64 * KIB
# In numbers and lists to encode: the most that is light, and the most that is a brief job.
_LIGHT_VALUES = 16 * KIB
_BRIEF_VALUES = MIB
_LIGHT_COPY = MIB  # numbers that are only copied, for a list of rows
_VALUES_PER_TENSOR = 512  # about what a member of a zip costs
_LIGHT_NAMES = 8  # in one query


def view_of(engine: Engine, *part: Any) -> View:
    """``part`` is a member, a slice, a list of rows and a place, as far as the request has them."""
    return View(engine.path, engine.settings.advertise, *part)


def light_header(engine: Engine, record: Record) -> Header | None:
    """An object's header; None if it is too large for the event loop."""
    with FileIO(engine.open_as_is(record)) as file:
        if read_manifest_size(file.fileno()) > _LIGHT_MANIFEST_BYTES:
            return None
        header = header_in(file.fileno())
    return header if has_few_nodes(header) else None


def has_few_nodes(header: Header) -> bool:
    is_tiny = len(header.manifest) <= _LIGHT_MANIFEST_NODES  # a node takes a byte or more
    return is_tiny or has_at_most(header.decode(), _LIGHT_MANIFEST_NODES)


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
    node, rows, _ = part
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


def _plan(
    engine: Engine, record: Record, view: View, format: str | None, share: int = 1
) -> tuple[Header | None, bool]:
    """The header if the event loop may make the values, and else whether that is a brief job.

    A reply that is made of several objects has a ``share`` of each bound for each.
    """
    header, is_plain = light_header(engine, record), format in (None, *contents.PLAIN)
    if header is None:  # nothing bounds the work: tied tensors make even a small object long
        return None, is_plain and (format is not None or not _may_default_to_arrow(engine, record))
    is_here, brief = plan(header, view, format, share)
    return header if is_here else None, brief


def plan(header: Header, view: View, format: str | None, share: int = 1) -> tuple[bool, bool]:
    """Of a light header: whether the event loop may make the values, and if the job is brief."""
    part, is_plain = choose(header, view), format in (None, *contents.PLAIN)
    may_have_index = format is None and part.node.manifest.tables and type(part.node) is BundleNode
    if is_plain and not may_have_index and not _is_slow_to_open(part.node):
        return view.take is None or is_light(part, _LIGHT_COPY // share), True
    is_here = format in ("json", "npz") and is_light(part, _LIGHT_VALUES // share)
    return is_here, _value_count(part) <= _BRIEF_VALUES // share


class _Tables(msgspec.Struct, array_like=True):
    """A manifest as far as its tables. The fields before them are passed over, which is quick."""

    entries: msgspec.Raw
    tree: msgspec.Raw = msgspec.Raw()
    metadata: msgspec.Raw = msgspec.Raw()
    device: msgspec.Raw = msgspec.Raw()
    origin: msgspec.Raw = msgspec.Raw()
    module_metadata: msgspec.Raw = msgspec.Raw()
    tables: dict[str, msgspec.Raw] | None = None


def _may_default_to_arrow(engine: Engine, record: Record) -> bool:
    with FileIO(engine.open_as_is(record)) as file:
        if record.format > 1 or read_manifest_size(file.fileno()) > workers.BRIEF_BYTES:
            return True
        return bool(msgspec.msgpack.decode(header_in(file.fileno()).manifest, type=_Tables).tables)


async def values(
    request: Request, record: Record, view: View, format: str | None, span: slice | None = None
) -> Response:
    """``span`` is a range of the reply's bytes."""
    header, brief = _plan(engine_of(request), record, view, format)
    args = contents.values, view, format, span
    response = await respond(request, record, header, *args, brief=brief)
    if sent := response.headers.get("content-range"):
        if "*" in sent:
            detail = (
                f"the Range has none of the reply's {sent.partition('/')[2]} bytes; write it like "
                "bytes=0-99, bytes=100- or bytes=-100"
            )
            raise HTTPException(416, detail, {"Content-Range": sent})
        response.status_code = 206
    return response


async def queried(
    request: Request, records: list[Record], asked: selections.Asked | int, format: str | None
) -> Response:
    """Reply to a query, given a record for each selection. A long one is a file's descriptor."""
    engine, count, headers = engine_of(request), len(records), dict[str, str]()
    plans: list[tuple[Header | None, bool]] = [(None, False)] * count
    if not isinstance(asked, int) and count <= _LIGHT_NAMES:
        views = map(selections.view_in, selections.each_of(asked))
        plans = [_plan(engine, *each, format, count) for each in zip(records, views, strict=True)]
    objects = [(record, header) for record, (header, _) in zip(records, plans, strict=True)]
    fds, args = ([asked], (format,)) if isinstance(asked, int) else ([], (asked, format))
    brief = all(is_brief for _, is_brief in plans)
    body = _produce(engine, objects, headers, contents.queried, args, brief, fds)
    return await streaming.reply(request, body, headers, not all(found for _, found in objects))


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
    return _produce(engine, [(record, header)], headers, producer, args, brief, [])


def _produce(
    engine: Engine,
    objects: list[tuple[Record, Header | None]],
    headers: dict[str, str],
    producer: contents.Producer,
    args: tuple[Any, ...],
    brief: bool,
    more_fds: list[int],
) -> streaming.Pieces:
    """The producer is given the objects, then in a helper ``more_fds``, and then ``args``."""
    store, encrypted = engine.path, bool(engine.settings.tls_cert)
    known = [header for _, header in objects if header]
    with ExitStack() as stack:
        fds = [stack.enter_context(FileIO(engine.open_as_is(r))).fileno() for r, _ in objects]
        if len(known) < len(objects):
            brief = brief and sum(map(read_manifest_size, fds)) <= workers.BRIEF_BYTES
            relay = Relay(engine.spill_path, brief, streaming.piece_size)
            mapped = [bases.read_only(store, fd) for fd in fds]
            fds += [stack.enter_context(FileIO(os.dup(fd))).fileno() for fd in more_fds]
            job = len(objects), store, producer, args
            segments = relay.segments(stack.pop_all(), fds, mapped, headers, *job)
            return streaming.pieces(segments, headers, mapped, encrypted)
        stored = [Opened(store, fd, header) for fd, header in zip(fds, known, strict=True)]
        found, made = producer(*stored, *args)
    headers.update(found)
    mapped = [each.mapping for each in stored if each.mapping]
    return streaming.pieces(streaming.each(made), headers, mapped, encrypted)
