"""The receiver's side: one transfer for all who ask, and the copy that it leaves."""

import asyncio
import os
from contextlib import closing, suppress
from typing import TYPE_CHECKING
from urllib.parse import quote

from tensorlib._core.errors import InvalidInput, NotFound, ServiceUnavailable
from tensorlib._core.handle import Handle, view_copy_id
from tensorlib._core.protocol import Target
from tensorlib._core.text import file_name, quoted

from ..store.engine import Engine
from ..store.lifecycle import Record
from ..tokens import find_token
from ..work import workers
from . import receiving
from .frame import Head
from .origins import Allowed, Origin

if TYPE_CHECKING:
    from .transfer import Transfer


class _Flight:
    """A fetch in progress. Its task gives a descriptor that holds the copy."""

    def __init__(self, origin: Origin, handle: Handle, task: asyncio.Task[int]) -> None:
        self.origin = origin
        self.handle = handle
        self.task = task
        self.askers = 0

    def dooms(self, origin: Origin, handle: Handle, error: BaseException) -> bool:
        """Whether another request would end the same way, so need not wait out its own try."""
        return origin == self.origin and (
            handle == self.handle or isinstance(error, ServiceUnavailable)
        )


def _let_go(task: asyncio.Task[int]) -> None:
    if not task.cancelled() and task.exception() is None:
        os.close(task.result())


class Peers:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._allowed = Allowed(engine.settings.peers)
        # One at a time for each object, as a whole copy answers all who wait for its views.
        self._flights: dict[str, _Flight] = {}
        self._token: str | None = None
        with suppress(NotFound):  # a service with no HTTP, or no authentication, may have none
            shared = bool(os.environ.get("TENSORLIB_READ_TOKEN", "").strip())
            self._token = find_token(engine.files.path, read_only=shared)

    async def fetch(self, handle: Handle) -> Record:
        """The local copy of a handle's object, or of its view. It stays until the caller awaits."""
        if handle.origin is None:
            raise InvalidInput("the handle has no origin; start its service with --advertise")
        if not handle.version:
            raise InvalidInput("a draft cannot be used from another machine; seal it first")
        origin = self._allowed.check(handle.origin)
        while (record := self._copy_of(handle)) is None:
            flight = self._flights.get(handle.id)
            if flight is None or flight.task.done():
                task = asyncio.get_running_loop().create_task(self._fetch(origin, handle))
                flight = self._flights[handle.id] = _Flight(origin, handle, task)
            await self._join(flight)
            error = None if flight.task.cancelled() else flight.task.exception()
            if error and flight.dooms(origin, handle, error):
                raise error
        return record

    def _copy_of(self, handle: Handle) -> Record | None:
        for oid in (handle.id, view_copy_id(handle)):
            if oid in self._engine.space.records:
                return self._engine.find(oid)
        return None

    async def _join(self, flight: _Flight) -> None:
        """Wait for a flight. It goes on, and its copy is held, for as long as anyone waits."""
        flight.askers += 1
        try:
            await asyncio.wait([flight.task])
        finally:
            flight.askers -= 1
            if not flight.askers:
                if self._flights.get(flight.handle.id) is flight:
                    del self._flights[flight.handle.id]
                flight.task.cancel()
                flight.task.add_done_callback(_let_go)

    async def _fetch(self, origin: Origin, handle: Handle) -> int:
        path = f"/v1/objects/{handle.id}"
        if handle._member is not None:
            path += f"?view={handle}"
        with closing(self._transfer(origin)) as transfer:
            try:
                head = await transfer.begin(path)
            except NotFound as error:
                raise NotFound(
                    f"cannot fetch version {handle.version} of "
                    f"{quoted(handle.name or handle.id)}: {error}; get a new handle"
                ) from None
            if (head.id, head.version) != (handle.id, handle.version):
                raise transfer.damaged("it is not what the handle names")
            came_from = None if head.is_view else str(origin)
            draft = await self._receive(transfer, head, head.name, came_from, handle)
        oid = view_copy_id(handle) if head.is_view else handle.id
        try:
            # A third machine's copy of this view has the same id, and may have arrived meanwhile.
            if oid not in self._engine.space.records:
                await self._engine.writes.keep_copy(draft, oid, head.version)
        finally:
            self._engine.writes.abort(draft)  # unless it was kept
        return self._engine.files.open_read(oid)

    async def pull(self, url: str, name: str, target: Target, token: bytes) -> Record:
        """Put the current version of another service's name here, as a version of our own."""
        file_name(name)
        origin, writes = self._allowed.check(url), self._engine.writes
        local_name = writes.check(target)
        with closing(self._transfer(origin)) as transfer:
            head = await transfer.begin(f"/v1/objects?name={quote(name, safe='')}")
            if head.is_view or head.name != name.encode():
                raise transfer.damaged(f"it is not {quoted(name)}")
            draft = await self._receive(transfer, head, local_name, None, None)
        try:
            return await writes.seal(draft, target, token)
        except BaseException:
            writes.abort(draft)
            raise

    def _transfer(self, origin: Origin) -> "Transfer":
        from .transfer import Transfer  # brings in HTTP and TLS, which starting does not need

        settings, spill = self._engine.settings, self._engine.spill
        return Transfer(origin, self._token, settings.stall_timeout, spill.path if spill else None)

    async def _receive(
        self,
        transfer: "Transfer",
        head: Head,
        name: bytes,
        came_from: str | None,
        wanted: Handle | None,
    ) -> Record:
        """A draft that holds all of an object, checked."""
        writes, sent = self._engine.writes, transfer.manifest
        draft, fd = None, -1

        async def reserve(manifest_size: int) -> int:
            nonlocal draft, fd
            draft, fd = await writes.reserve(name, manifest_size, head.data_size)
            return fd

        try:
            if sent.fd is None:
                manifest = receiving.checked(sent.held, head, came_from, wanted)
                start = receiving.write(await reserve(len(manifest)), manifest, len(name))
            else:
                start = await workers.run(
                    receiving.check_and_write,
                    *(len(name), head, came_from, wanted),
                    fds=[sent.fd],
                    brief=sent.size <= workers.BRIEF_BYTES,
                    opener=reserve,
                )
            await transfer.fill(fd, start, head.data_size)
        except BaseException as error:
            if draft:
                writes.abort(draft)
            if isinstance(error, InvalidInput):
                raise transfer.damaged(error) from None
            raise
        finally:
            if draft:
                os.close(fd)
        assert draft
        return draft
