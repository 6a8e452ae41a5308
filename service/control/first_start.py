"""`serve --restore`: filling a new store from a snapshot, before any client can reach it."""

import asyncio
import logging
from typing import Any

from tensorlib._core.errors import NotFound
from tensorlib._core.protocol import Reply, Request
from tensorlib._core.text import format_size, quoted
from tensorlib._formats.snapshots.reading import Incomplete, restore_snapshot

from ..store.engine import Engine
from ..work import background
from .operations import TABLE, Operations

log = logging.getLogger("tensorlib")


class _Direct:
    """What a connection is to a client, for a thread of the service itself."""

    def __init__(self, operations: Operations) -> None:
        self._operations = operations
        self._loop = asyncio.get_running_loop()
        self.close_fds = operations.session.close_fds

    async def _handle(self, request: Request[Reply]) -> Any:
        return await TABLE[type(request)][0](self._operations, request)

    def call(self, request: Request[Reply]) -> Reply:
        reply: Reply = asyncio.run_coroutine_threadsafe(self._handle(request), self._loop).result()
        return reply

    def fd(self) -> int:
        return self._operations.session.fds[0]


async def restore(engine: Engine, path: str) -> None:
    """Any failure but damage to some files stops the start, and the next one begins again.

    A service that went on with part of the names would have its next snapshot erase the others.
    """
    operations = Operations(engine, lambda: None, lambda _: None)
    log.info("the store is new, so it is restored from %s", quoted(path))
    try:
        with operations.session:
            done = await background.in_thread(restore_snapshot, _Direct(operations), path, "", True)
    except NotFound:
        log.warning("there is no snapshot in %s yet, so the store starts empty", quoted(path))
    except Incomplete as error:
        for fault in error.faults:
            log.error("%s", fault)
        log.error("the snapshot is damaged, and the other %d names are restored", len(engine))
    else:
        size = format_size(done.nbytes)
        log.info("restored %d names of %s; %d had expired", done.names, size, done.expired)
