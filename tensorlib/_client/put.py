"""Putting a value into a store, at once or through a draft."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from .._core import protocol
from .._core.control import Connection, Lost, seconds_left
from .._core.errors import TensorlibError
from .._core.fill import fill, inline_body
from .._core.objectfile import PREFIX_SIZE, SMALL
from .._core.payload import Payload
from .._core.protocol import Created, Sealed, Target
from .connection import Link

T = TypeVar("T")


def store_payload(
    link: Link,
    payload: Payload,
    target: Target,
    finish: Callable[[Connection, Sealed], T],
    deadline: float | None = None,
) -> T:
    """Put a payload. ``deadline`` bounds the wait for a place in a queue, and for an answer."""
    token = os.urandom(16)
    name_size = len(target.name.encode()) if target.name else 0
    sizes = len(payload.manifest), payload.data_size
    small = PREFIX_SIZE + name_size + sum(sizes) + 64 <= SMALL
    body = inline_body(payload, name_size) if small else None

    def call(connection: Connection, request: protocol.Request, reply: Any) -> Any:
        if deadline is not None:
            target.timeout = seconds_left(deadline)
        return connection.call(request, reply, deadline)

    def exchange(connection: Connection) -> T:
        if body is not None:
            return finish(
                connection, call(connection, protocol.Put(token, target, *sizes, body), Sealed)
            )
        created = call(connection, protocol.Create(token, target, *sizes), Created)
        if created.done:
            return finish(connection, created.done)
        try:
            fill(connection.fd(), payload, name_size, created.size, created.huge)
            connection.close_fds()
            sealed = call(connection, protocol.Seal(token, target, created.id), Sealed)
        except TensorlibError:
            connection.close_fds()
            with suppress(Lost):
                connection.call(protocol.Abort(created.id), None, deadline)
            raise
        return finish(connection, sealed)

    return link.run(exchange, deadline)
