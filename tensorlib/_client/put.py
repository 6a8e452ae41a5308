"""Putting a value into a store, at once or through a draft."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeAlias, TypeVar

from .._core import protocol
from .._core.control import Connection, Lost, seconds_left
from .._core.errors import InvalidInput, TensorlibError, UnsupportedType
from .._core.fill import fill, inline_body
from .._core.manifest import decode_manifest
from .._core.objectfile import PREFIX_SIZE, SMALL
from .._core.payload import Payload
from .._core.protocol import Reply, Request, Sealed, Target
from .._core.specs import spec_of
from .connection import Link
from .steps import Exchange, Steps, carry_out

T = TypeVar("T")
Progress: TypeAlias = Callable[[int, int], object]  # takes the bytes copied, and the total


def store_payload(
    link: Link,
    payload: Payload,
    target: Target,
    finish: Callable[[Connection, Sealed], T],
    deadline: float | None = None,
    progress: Progress | None = None,
) -> T:
    """Put a payload. ``deadline`` bounds the wait for a place in a queue, and for an answer."""
    if (small := _in_one_message(payload, target)) is None:
        steps = put_exchange(payload, target, finish, deadline, progress)
        return link.run(partial(carry_out, steps, deadline), deadline)

    def exchange(connection: Connection) -> T:  # with no generators, which would add a sixteenth
        if deadline is not None:
            target.timeout = seconds_left(deadline)
        try:
            sealed = connection.call(small, deadline=deadline)
        except InvalidInput as error:
            _raise_if_too_old(error)
            raise
        return finish(connection, sealed)

    return link.run(exchange, deadline)


def _name_size(target: Target) -> int:
    return len(target.name.encode()) if target.name else 0


def _is_packed(payload: Payload) -> bool:
    return bool(spec_of(decode_manifest(payload.manifest, payload.data_size).tree))


def _in_one_message(payload: Payload, target: Target) -> protocol.Put | None:
    """The request for a small value. It also refuses a value that the target cannot take."""
    if target.mutable and not target.link and _is_packed(payload):
        raise UnsupportedType(
            "only tensors can be written in place, and this is a column or a pickled object; "
            "leave out mutable=True, and put a new version to change it"
        )
    name_size, manifest_size, size = _name_size(target), len(payload.manifest), payload.data_size
    is_small = PREFIX_SIZE + name_size + manifest_size + size + 64 <= SMALL
    body = inline_body(payload, name_size) if is_small else None
    return None if body is None else protocol.Put(os.urandom(16), target, manifest_size, size, body)


def _raise_if_too_old(error: InvalidInput) -> None:
    if str(error).startswith("the manifest"):
        # Ours is sound, so the service does not know one of its nodes.
        raise UnsupportedType(
            "the service is too old for columns and pickled objects; upgrade it and restart it, "
            "which keeps its tensors"
        ) from error


def put_exchange(
    payload: Payload,
    target: Target,
    finish: Callable[[Connection, Sealed], T],
    deadline: float | None,
    progress: Progress | None = None,
) -> Exchange[T]:
    """The put takes effect once, however often the exchange is carried out."""
    small, token, name_size = _in_one_message(payload, target), os.urandom(16), _name_size(target)
    sizes = len(payload.manifest), payload.data_size

    def call(request: Request[Reply]) -> Steps[Reply]:
        if deadline is not None:
            target.timeout = seconds_left(deadline)
        try:
            reply: Reply = yield request
        except InvalidInput as error:
            _raise_if_too_old(error)
            raise
        return reply

    def exchange(connection: Connection) -> Steps[T]:
        if small is not None:
            return finish(connection, (yield from call(small)))
        created = yield from call(protocol.Create(token, target, *sizes))
        if created.done:
            return finish(connection, created.done)
        try:
            advance = _counter(payload, progress) if progress else None
            fd = connection.fd()
            yield partial(fill, fd, payload, name_size, created.size, created.huge, advance)
            connection.close_fds()
            sealed = yield from call(protocol.Seal(token, target, created.id))
        except TensorlibError:
            connection.close_fds()
            with suppress(Lost):
                yield protocol.Abort(created.id)
            raise
        return finish(connection, sealed)

    return exchange


def _counter(payload: Payload, progress: Progress) -> Callable[[int], None]:
    """Adds up the pieces that the threads of one copy report."""
    done, total, lock = 0, sum(entry.nbytes for entry, _ in payload.parts), threading.Lock()

    def advance(nbytes: int) -> None:
        nonlocal done
        with lock:
            done += nbytes
            progress(done, total)

    return advance
