"""Replies that are made from a stored object: here if the work is light, else in a helper."""

import os
from contextlib import ExitStack
from io import FileIO
from typing import Any

from fastapi import Request, Response

from tensorlib._core.directory import Directory
from tensorlib._core.limits import KIB, MIB
from tensorlib._core.mapped import MappedObject
from tensorlib._core.mapping import Mapping
from tensorlib._core.nodes import Selected, TensorNode, has_at_most
from tensorlib._core.objectfile import Header, read_manifest_size
from tensorlib._formats.jsontext import node_count

from ..store.engine import Engine, Record
from ..work import workers
from . import contents, streaming
from .descriptors import View, header_in, select
from .exchange import engine_of
from .relay import Relay

# "Light" work takes the event loop a few milliseconds at most. All else goes to a helper.
_LIGHT_MANIFEST_BYTES = 16 * KIB
_LIGHT_MANIFEST_NODES = 300
# In numbers and lists to encode: the most that is light, and the most that is a brief job.
_LIGHT_VALUES = 16 * KIB
_BRIEF_VALUES = MIB
_VALUES_PER_TENSOR = 512  # about what a member of a zip costs
# These are a header and then the values as they are, so their work does not grow with the data.
_PLAIN_FORMATS = (None, "npy", "raw", "safetensors")


def view_of(engine: Engine, member: str | None = None, index: str | None = None) -> View:
    return View(engine.path, engine.settings.advertise, member, index)


def light_header(engine: Engine, record: Record) -> Header | None:
    """An object's header; None if it is too large for the event loop."""
    with FileIO(engine.open_as_is(record)) as file:
        if read_manifest_size(file.fileno()) > _LIGHT_MANIFEST_BYTES:
            return None
        header = header_in(file.fileno())
    is_tiny = len(header.manifest) <= _LIGHT_MANIFEST_NODES  # a node takes a byte or more
    return header if is_tiny or has_at_most(header.decode(), _LIGHT_MANIFEST_NODES) else None


def _value_count(node: Selected) -> int:
    if isinstance(node, TensorNode):
        return node_count(node.layout.shape)
    return sum(_VALUES_PER_TENSOR + node_count(each.entry.shape) for each in node.tensors())


def is_light(node: Selected, most: int) -> bool:
    """Whether the event loop may go through all of its values."""
    if _value_count(node) > most:
        return False
    if not isinstance(node, TensorNode):
        return True
    strides = [stride * node.entry.itemsize for stride in node.layout.strides]
    return streaming.touches_few_pages(node.layout.shape, strides, node.layout.size)


async def values(request: Request, record: Record, view: View, format: str | None) -> Response:
    # Without the header nothing bounds the work: tied tensors make even a small object long.
    header, brief = light_header(engine_of(request), record), format in _PLAIN_FORMATS
    if header and not brief:
        node = select(header, view)
        brief = _value_count(node) <= _BRIEF_VALUES
        # Tables always go to a helper: loading pyarrow alone would hold up every request.
        if format not in ("json", "npz") or not is_light(node, _LIGHT_VALUES):
            header = None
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
