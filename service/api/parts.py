"""A request's body as new values for part of a mutable tensor or of a draft."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import NamedTuple, TypeVar

from fastapi import Request

from tensorlib._core.errors import InvalidInput, UnsupportedType
from tensorlib._core.limits import KIB
from tensorlib._core.objectfile import read_manifest_size

from ..work import background, workers
from . import places, queries, upload
from .places import Place

T = TypeVar("T")

_LIGHT_MANIFEST_BYTES = 4 * KIB  # which is more than that of any one tensor


class Write(upload.Raw, queries.Part):
    pass


class Part(NamedTuple):
    """A body that has come whole, and fits its target."""

    fd: int
    source: Place
    target: Place

    async def write(self, fd: int) -> None:
        await background.in_thread(places.copy, self.source, self.fd, self.target, fd)


async def job(function: Callable[..., T], fd: int, *args: object) -> T:
    """Work on the manifest of the object or draft in ``fd``: in a helper process if it is long."""
    if (size := read_manifest_size(fd)) <= _LIGHT_MANIFEST_BYTES:
        return function(fd, *args)
    return await workers.run(function, *args, fds=[fd], brief=size <= workers.BRIEF_BYTES)


async def locate(fd: int, query: Write) -> Place:
    return await job(places.locate, fd, query.member, query.slice)


@asynccontextmanager
async def received(request: Request, query: Write, target: Place) -> AsyncIterator[Part]:
    options = upload.options_of(request, query)
    wanted = f"send one {target.dtype} tensor of shape {target.shape}, or one value for all of it"

    def check(manifest_size: int, data_size: int) -> None:
        if manifest_size > _LIGHT_MANIFEST_BYTES:
            raise InvalidInput(f"the body has many members, or metadata; {wanted}")
        if data_size > max(target.nbytes, 16):  # one value has at most 16
            raise InvalidInput(f"the body has {data_size} bytes of values; {wanted}")

    options = options._replace(part=(target.dtype, target.shape))
    async with upload.staged(request, options, check) as staged:
        source = places.alone_in(staged)
        if source is None:
            raise InvalidInput(f"the body is a bundle or a column, or has metadata; {wanted}")
        if source.dtype != target.dtype:
            raise UnsupportedType(f"the body is {source.dtype}, and is not converted; {wanted}")
        if source.shape not in (target.shape, ()):
            raise InvalidInput(f"the body has the shape {source.shape}; {wanted}")
        yield Part(staged, source, target)
