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
from tensorlib._core.nodes import TensorNode
from tensorlib._core.objectfile import Header, read_manifest_size
from tensorlib._formats.jsontext import node_count

from ..store.engine import Engine, Record
from ..work import workers
from . import contents, streaming
from .descriptors import Selection, View, quick_header, select
from .exchange import engine_of
from .relay import Relay

# These are a header and then the values as they are, so their work does not grow with the data.
_PLAIN_FORMATS = (None, "npy", "raw", "safetensors")
# In numbers and lists, the most that the event loop encodes, and the most that is a brief job.
_LIGHT_NODES = 16 * KIB
_BRIEF_NODES = MIB
_NODES_PER_TENSOR = 512  # about what a member of a zip costs


def _nodes(chosen: Selection) -> int:
    if isinstance(chosen.node, TensorNode):
        return node_count(chosen.node.layout.shape)
    return sum(_NODES_PER_TENSOR + node_count(each.entry.shape) for each in chosen.node.tensors())


def is_light(chosen: Selection, most: int) -> bool:
    """Whether the event loop may go through all of its values."""
    if _nodes(chosen) > most:
        return False
    if not isinstance(tensor := chosen.node, TensorNode):
        return True
    layout = tensor.layout
    strides = [stride * tensor.entry.itemsize for stride in layout.strides]
    return streaming.touches_few_pages(layout.shape, strides, layout.size)


async def values(request: Request, record: Record, view: View, format: str | None) -> Response:
    header, brief = quick_header(engine_of(request), record), True
    if format in _PLAIN_FORMATS:
        pass
    elif header is None:
        brief = False  # ties and axes of length 1 make even a small object long work
    else:
        chosen = select(header, view)
        brief = _nodes(chosen) <= _BRIEF_NODES
        # Tables always go to a helper: loading pyarrow alone would hold up every request.
        if format not in ("json", "npz") or not is_light(chosen, _LIGHT_NODES):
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
    """A body from a resident object, which it holds. With no header, a helper makes it.

    ``headers`` is complete once the first piece has come. ``brief`` is about the data alone.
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
