"""Links that the service makes by itself: of a whole object, for a new name or new metadata, or
of a part that is chosen in text."""

import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np

from tensorlib._core.directory import Directory
from tensorlib._core.errors import Damaged, NotFound
from tensorlib._core.fill import fill
from tensorlib._core.limits import KIB
from tensorlib._core.linking import Linker, Piece, table_of
from tensorlib._core.manifest import Entry, Manifest, path_key
from tensorlib._core.mapped import MappedObject
from tensorlib._core.nodes import BundleNode, Node, root
from tensorlib._core.objectfile import (
    EVICTABLE,
    MUTABLE,
    Header,
    read_header,
    read_manifest_size,
)
from tensorlib._core.payload import Payload
from tensorlib._core.protocol import NO_TOKEN, Target
from tensorlib._core.ranges import with_labels
from tensorlib._core.selection import choose
from tensorlib._core.tables import Description, Table

from ..work import background, workers
from .catalogue import Catalogue
from .lifecycle import Record
from .linux.files import Files
from .writes import Successor, Writes

# Of a source's manifest. Linking takes up to a microsecond a byte, and holds the GIL.
_ON_THE_LOOP = 2 * KIB
_ON_A_THREAD = 32 * KIB
_IN_ONE_STEP = 64 * KIB  # of a link's own


class Change(NamedTuple):
    """How a link differs from its source."""

    metadata: bytes | None = None  # None keeps it
    member: str | None = None
    slice: str | None = None
    moves: bool = False
    option: str = "member="  # how its user chooses a member


def _header(fd: int) -> Header:
    if (header := read_header(fd, os.fstat(fd).st_size)) is None:
        raise Damaged("the object's header was erased; put it again")
    return header


def _chosen(header: Header, change: Change) -> Piece:
    name = header.name.decode(errors="replace")
    part = change.member, change.slice, None, change.option
    hint = "a link cannot name a list of rows, so put a copy of those"
    node, rows, _ = choose(header.decode(), name, *part, list_hint=hint)
    assert not isinstance(rows, np.ndarray)
    return Piece(header, node, rows)


def _tables(node: Node) -> Iterator[Node]:
    """The dicts at or below a node that are tables, and would be cut with it."""
    if isinstance(node, BundleNode):
        yield from [node] if table_of(node) else []
        for key in node.raw:
            yield from _tables(node.at(key))


def _manifest(source: int, change: Change, cut: Header | None) -> bytes | None:
    """The link's manifest; None if it needs what `_cut_tables` gives, stored as `cut`."""
    piece, parts = _chosen(_header(source), change), {}
    if cut is not None:
        top = root(cut.decode())
        assert isinstance(top, BundleNode)
        parts = {key: [Piece(cut, each) for each in top.at(key).walk()] for key in top.raw}
    elif piece.rows is not None and any(_tables(piece.node)):
        return None
    metadata = piece.node.manifest.metadata if change.metadata is None else change.metadata
    return Linker(cut=parts).manifest(piece, metadata, piece.header.id if change.moves else None)


def _cut_tables(source: int, store: str, change: Change) -> Payload:
    """For some rows of a table, a description of their own, and the labels of a range index."""
    header, node, rows = _chosen(_header(source), change)
    assert rows is not None
    stored = MappedObject(Directory(store, False), source, header, os.fstat(source).st_size)
    payload, tree, size = Payload(b"", 0, []), dict[str, list[int]](), 0
    for table in _tables(node):
        whole = msgspec.msgpack.decode(stored.numpy(table_of(table)[0]).data, type=Description)
        some = Table({}, msgspec.structs.replace(whole, rows=len(rows)), [])
        for array in with_labels(some, rows, whole.rows).encode():
            tree.setdefault(path_key(table.path), []).append(len(payload.parts))
            entry = Entry(array.dtype.name, array.shape, size + -size % 64)
            payload.parts.append((entry, array))
            size = entry.offset + entry.nbytes
    manifest = Manifest([entry for entry, _ in payload.parts], tree)
    return Payload(msgspec.msgpack.encode(manifest), size, payload.parts)


class Links:
    """``restore`` brings a record into memory. Each call returns as soon as it has committed."""

    def __init__(
        self,
        files: Files,
        catalogue: Catalogue,
        writes: Writes,
        restore: Callable[[Record], Awaitable[None]],
    ) -> None:
        self._files = files
        self._catalogue = catalogue
        self._writes = writes
        self._restore = restore

    async def update(
        self,
        name: str,
        to: str | None,
        metadata: bytes | None,
        ttl: float | None,
        replace: bool,
        if_version: int | None,
        token: bytes,
    ) -> Record:
        to = name if to is None else to

        def target(source: Record) -> Target:
            self._catalogue.check(name, True, if_version)
            flags = bool(source.flags & EVICTABLE), bool(source.flags & MUTABLE)
            made = Successor(to, replace or to == name, None, ttl, *flags, link=True)
            made.source = source
            return made

        return await self._derive(name, target, Change(metadata, moves=to != name), token)

    async def link(self, target: Target, name: str, change: Change, token: bytes) -> Record:
        linked = msgspec.structs.replace(target, link=True)
        return await self._derive(name, lambda _: linked, change, token)

    async def _derive(
        self, name: str, target_for: Callable[[Record], Target], change: Change, token: bytes
    ) -> Record:
        while True:
            source = self._catalogue.named(name)
            self._writes.check(target := target_for(source))
            try:
                if source.spilled:
                    await self._restore(source)
                    continue
                with ExitStack() as held:
                    return await self._link_to(source, target, change, token, held)
            except NotFound:
                if self._catalogue.current(name) is source:
                    raise
                # It was replaced meanwhile, so the change is made to the new version.

    async def _link_to(
        self, source: Record, target: Target, change: Change, token: bytes, held: ExitStack
    ) -> Record:
        held.callback(os.close, fd := self._files.open_read(source.id))
        if (manifest := await _build(fd, change, None)) is None:
            payload = await workers.run(_cut_tables, self._files.path, change, fds=[fd], brief=True)
            base = await self._store(Target(mutable=target.mutable), payload, NO_TOKEN)
            held.callback(os.close, base_fd := self._files.open_read(base.id))
            manifest = await _build(fd, change, _header(base_fd))
            assert manifest is not None
        if len(manifest) <= _IN_ONE_STEP:
            return await self._writes.put(target, len(manifest), 0, manifest, token)
        return await self._store(target, Payload(manifest, 0, []), token)

    async def _store(self, target: Target, payload: Payload, token: bytes) -> Record:
        writes, name_size = self._writes, len((target.name or "").encode())
        draft, fd = await writes.create(target, len(payload.manifest), payload.data_size)
        try:
            try:
                await background.in_thread(fill, fd, payload, name_size, draft.size, False)
            finally:
                os.close(fd)
            return await writes.seal(draft, target, token)
        except BaseException:
            writes.abort(draft)
            raise


async def _build(source: int, change: Change, cut: Header | None) -> bytes | None:
    size, work = read_manifest_size(source), partial(_manifest, source, change, cut)
    if size <= _ON_THE_LOOP:
        return work()
    if size <= _ON_A_THREAD:
        return await background.in_thread(work)
    brief = size <= workers.BRIEF_BYTES
    return await workers.run(_manifest, change, cut, fds=[source], brief=brief)
