"""Cutting a body's segments into the pieces that are written to a client.

Small segments share a write. Compact tensors go straight from their mapping. All else is a copy
that lasts until the client has read it, so those pieces shrink as clients fall behind.
"""

import asyncio
import math
import mmap
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import aclosing, contextmanager, suppress
from typing import TypeAlias

import numpy as np
from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from tensorlib._core import mapping
from tensorlib._core.fill import flat_bytes
from tensorlib._core.fill import pieces as cuts
from tensorlib._core.limits import KIB, MIB
from tensorlib._formats.structure import Segment

from ..work import background
from .exchange import while_connected

Pieces: TypeAlias = AsyncGenerator[bytes | memoryview]

_BUDGET = 8 * MIB  # for the copies of all replies together
_LEAST = 8 * KIB
_SHARED_WRITE = 128 * KIB
_MAPPED_PIECE = 4 * MIB
_RESIDENT = 16 * MIB
FEW_PAGES = 2048  # whose faults the event loop can afford

_copied = 0  # bytes in copies that clients have yet to read


def piece_size() -> int:
    """The size of the next copy: a share of what is left of the budget."""
    return max(_LEAST, (_BUDGET - _copied) // 8)


@contextmanager
def _counted(size: int) -> Iterator[None]:
    global _copied
    _copied += size
    try:
        yield
    finally:
        _copied -= size


def pages_touched(shape: Sequence[int], strides: Iterable[int]) -> int:
    """About the most page faults that reading a view takes. Strides are in bytes."""
    span = sum(abs(stride) * (length - 1) for length, stride in zip(shape, strides, strict=True))
    return min(math.prod(shape), max(span, 0) // mapping.PAGE)


async def each(segments: Iterable[Segment]) -> AsyncGenerator[Segment]:
    for segment in segments:
        yield segment


async def pieces(
    segments: AsyncGenerator[Segment],
    headers: dict[str, str],
    sources: Sequence[mapping.Mapping] = (),
    encrypted: bool = False,
) -> Pieces:
    """A body that fits in one piece gets a Content-Length in ``headers``.

    The pages of ``sources`` that were sent are kept out of our resident set.
    """
    batch, sent, dropped = bytearray(), 0, 0
    try:
        async for segment in segments:
            most = min(piece_size(), _SHARED_WRITE)
            if is_small := _is_small(segment, most // 2):
                batch += segment.tobytes() if isinstance(segment, np.ndarray) else segment
                if len(batch) < most:
                    continue
            ready: list[Segment] = [memoryview(batch)] if batch else []
            # TLS copies what is written, and so does cutting a body of unknown length in chunks.
            is_copied = encrypted or "Content-Length" not in headers
            async with aclosing(_cut(ready if is_small else [*ready, segment], is_copied)) as cut:
                async for piece in cut:
                    sent += len(piece)
                    yield piece
                    if sent - dropped >= _RESIDENT:
                        dropped = sent
                        await _drop_pages(sources)
            batch = bytearray()
    finally:
        await segments.aclose()
        if sent:  # or unmapping would do it, on the event loop
            await _drop_pages(sources)
    if not sent:
        headers.setdefault("Content-Length", str(len(batch)))
    with _counted(len(batch)):
        yield memoryview(batch)


def _is_small(segment: Segment, most: int) -> bool:
    if not isinstance(segment, np.ndarray):
        return len(segment) <= most
    return segment.nbytes <= most and (
        segment.flags.forc or pages_touched(segment.shape, segment.strides) <= FEW_PAGES
    )


async def _cut(segments: list[Segment], is_copied: bool) -> Pieces:
    for segment in segments:
        if not isinstance(segment, np.ndarray):
            with _counted(len(segment)):
                yield segment
            continue
        for index in cuts(segment, _MAPPED_PIECE):
            part = segment[index]
            if part.flags.c_contiguous and not is_copied:
                yield flat_bytes(part).data
                continue
            with _counted(size := piece_size()):
                for inner in cuts(part, size):
                    piece = part[inner]
                    if not piece.flags.c_contiguous:
                        # Allocated here, as each thread's own heap would keep what it frees.
                        piece = np.empty(piece.shape, piece.dtype)
                        await background.in_thread(np.copyto, piece, part[inner])
                    yield flat_bytes(piece).data


async def _drop_pages(sources: Sequence[mapping.Mapping]) -> None:
    if sum(source.size for source in sources) > _RESIDENT:
        for each in sources:
            await background.in_thread(mapping.advise, each.address, each.size, mmap.MADV_DONTNEED)


class Streamed(Response):
    """Closes its generator however it ends, so that the tensor behind it is let go at once."""

    def __init__(
        self, chunks: Pieces, headers: dict[str, str], first: bytes | memoryview = b""
    ) -> None:
        self._chunks = chunks
        self._first = first
        self.status_code = 200
        self.background = None
        self.init_headers(headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            await while_connected(receive, self._send(send, "head_only" in scope))

    async def _send(self, send: Send, head_only: bool) -> None:
        async with aclosing(self._chunks):
            start = {"status": self.status_code, "headers": self.raw_headers}
            await send({"type": "http.response.start", **start})
            if not head_only:
                await send({"type": "http.response.body", "body": self._first, "more_body": True})
                self._first = b""
                async for chunk in self._chunks:
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
                    await asyncio.sleep(0)  # a fast reader never makes ``send`` wait
        await send({"type": "http.response.body", "body": b""})


async def reply(request: Request, body: Pieces, headers: dict[str, str], waits: bool) -> Response:
    """Begin a body, so that an early error is still a refusal. That fills in ``headers``.

    ``waits`` says that it may queue for a helper process, and so should end if the client leaves.
    """

    async def begin() -> bytes | memoryview:
        return await anext(body)

    try:
        first = await (while_connected(request.receive, begin()) if waits else begin())
    except BaseException:
        await body.aclose()
        raise
    if headers.get("Content-Length") == str(len(first)) and len(first) <= _SHARED_WRITE:
        async with aclosing(body):
            return Response(bytes(first), headers=headers)
    return Streamed(body, headers, first)
