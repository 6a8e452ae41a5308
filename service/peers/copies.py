"""The receiver's side: one transfer for all who ask, and the copy that it leaves."""

import asyncio
import os
from contextlib import closing, suppress
from typing import TYPE_CHECKING
from urllib.parse import quote

from tensorlib._core.directory import file_name
from tensorlib._core.errors import InvalidInput, NotFound, ServiceUnavailable
from tensorlib._core.handle import Place, place_of
from tensorlib._core.limits import MIB
from tensorlib._core.parts import Wanted
from tensorlib._core.protocol import Target
from tensorlib._core.text import quoted

from ..store.engine import Engine, Record, Session
from ..tokens import find_token
from ..work import workers
from . import receiving
from .frame import Head
from .origins import Allowed, Origin

if TYPE_CHECKING:
    from .transfer import Transfer

_BRIEF_DATA = 32 * MIB  # to check


class _Fetch:
    """A fetch in progress. Its task gives a descriptor that holds the copy."""

    def __init__(self, origin: Origin, wanted: Wanted, task: asyncio.Task[int]) -> None:
        self.origin = origin
        self.wanted = wanted
        self.task = task
        self.waiting = 0

    def would_fail_too(self, origin: Origin, wanted: Wanted, error: BaseException) -> bool:
        """Whether another request would end the same way, so need not wait out its own try."""
        return origin == self.origin and (
            wanted == self.wanted or isinstance(error, ServiceUnavailable)
        )


def _close_result(task: asyncio.Task[int]) -> None:
    if not task.cancelled() and task.exception() is None:
        os.close(task.result())


class Peers:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._allowed = Allowed(engine.settings.peers)
        # One at a time for each object, as a whole copy answers all who wait for its views.
        self._fetches: dict[str, _Fetch] = {}
        self._token: str | None = None
        with suppress(NotFound):  # a service with no HTTP, or no authentication, may have none
            shared = bool(os.environ.get("TENSORLIB_READ_TOKEN", "").strip())
            self._token = find_token(engine.path, read_only=shared)

    async def fetch(self, wanted: Wanted, via: str | None = None) -> Record:
        """The local copy of an object, or of a part of it. It stays until the caller awaits."""
        handle = wanted.handle
        if handle.origin is None:
            raise InvalidInput("the handle has no origin; start its service with --advertise")
        if not handle.version:
            raise InvalidInput("a draft cannot be used from another machine; seal it first")
        home = self._allowed.check(handle.origin)
        origin = self._allowed.check(via) if via else home
        while (record := self._copy_of(wanted)) is None:
            fetch = self._fetches.get(handle.id)
            if fetch is None or fetch.task.done():
                task = asyncio.get_running_loop().create_task(self._fetch(origin, home, wanted))
                fetch = self._fetches[handle.id] = _Fetch(origin, wanted, task)
            await self._join(fetch)
            error = None if fetch.task.cancelled() else fetch.task.exception()
            if error and fetch.would_fail_too(origin, wanted, error):
                raise error
        return record

    def _copy_of(self, wanted: Wanted) -> Record | None:
        return next(filter(None, map(self._engine.lookup, wanted.ids())), None)

    async def _join(self, fetch: _Fetch) -> None:
        """Wait for a fetch. It goes on, and its copy is held, for as long as anyone waits."""
        fetch.waiting += 1
        try:
            await asyncio.wait([fetch.task])
        finally:
            fetch.waiting -= 1
            if not fetch.waiting:
                if self._fetches.get(fetch.wanted.handle.id) is fetch:
                    del self._fetches[fetch.wanted.handle.id]
                fetch.task.cancel()
                fetch.task.add_done_callback(_close_result)

    async def _fetch(self, origin: Origin, home: Origin, wanted: Wanted) -> int:
        handle = wanted.handle
        if origin != home:  # it may have only this part, as an object of its own
            with suppress(NotFound):
                return await self._fetch_part(origin, home, wanted)
        path = f"/v1/objects/{handle.id}"
        if wanted.rows or place_of(handle) != Place():
            path += f"?view={handle}"
        if wanted.rows:
            path += f"&rows={','.join(map(str, wanted.rows))}"
        with self._engine.session() as session, closing(self._transfer(origin)) as transfer:
            try:
                head = await transfer.begin(path, wanted.outline)
            except NotFound as error:
                raise NotFound(
                    f"cannot fetch version {handle.version} of "
                    f"{quoted(handle.name or handle.id)}: {error}; get a new handle"
                ) from None
            if (head.id, head.version) != (handle.id, handle.version):
                raise transfer.damaged("it is not what the handle names")
            oid = wanted.outline_id if head.is_outline else handle.id
            oid = wanted.part_id if head.is_view else oid
            came_from = str(home) if oid == handle.id else None
            draft = await self._receive(session, transfer, head, head.name, came_from, wanted)
            self._engine.note_origin(draft, str(home))
            await session.seal_copy(draft, oid, head.version)
            return self._engine.open_as_is(self._engine.find(oid))

    async def _fetch_part(self, node: Origin, home: Origin, wanted: Wanted) -> int:
        oid, place = wanted.part_id, place_of(wanted.handle)
        with self._engine.session() as session, closing(self._transfer(node)) as transfer:
            head = await transfer.begin(f"/v1/objects/{oid}")
            if (head.id, head.version) != (oid, wanted.handle.version):
                raise transfer.damaged("it is not what the handle names")
            # It is checked as it was when it came from the origin.
            is_link = place.member is None and place.view is None and not wanted.rows
            head = head._replace(is_view=True, is_link=is_link)
            draft = await self._receive(session, transfer, head, head.name, None, wanted)
            self._engine.note_origin(draft, str(home))
            await session.seal_copy(draft, oid, head.version)
            return self._engine.open_as_is(self._engine.find(oid))

    async def pull(self, url: str, name: str, target: Target, token: bytes) -> Record:
        """Put the current version of another service's name here, as a version of our own."""
        file_name(name)
        origin = self._allowed.check(url)
        self._engine.check(target)
        with self._engine.session() as session, closing(self._transfer(origin)) as transfer:
            head = await transfer.begin(f"/v1/objects?name={quote(name, safe='')}")
            if head.is_view or head.name != name.encode():
                raise transfer.damaged(f"it is not {quoted(name)}")
            local_name = (target.name or "").encode()
            draft = await self._receive(session, transfer, head, local_name, None, None)
            return await session.seal(draft, target, token)

    def _transfer(self, origin: Origin) -> "Transfer":
        from .transfer import Transfer  # brings in HTTP and TLS, which starting does not need

        engine = self._engine
        return Transfer(origin, self._token, engine.settings.stall_timeout, engine.spill_path)

    async def _receive(
        self,
        session: Session,
        transfer: "Transfer",
        head: Head,
        name: bytes,
        came_from: str | None,
        wanted: Wanted | None,
    ) -> Record:
        """A draft that holds all of an object, checked."""
        sent, draft = transfer.manifest, None

        async def reserve(manifest_size: int) -> int:
            nonlocal draft
            draft = await session.create_copy(name, manifest_size, head.data_size)
            return session.fds[0]

        try:
            if sent.fd is None:
                manifest, has_offsets = receiving.checked(sent.held, head, came_from, wanted)
                start = receiving.write(await reserve(len(manifest)), manifest, len(name))
            else:
                start, has_offsets = await workers.run(
                    receiving.check_and_write,
                    *(len(name), head, came_from, wanted),
                    fds=[sent.fd],
                    brief=sent.size <= workers.BRIEF_BYTES,
                    opener=reserve,
                )
            await transfer.fill(session.fds[0], start, head.data_size)
            if has_offsets:
                brief = sent.size <= workers.BRIEF_BYTES and head.data_size <= _BRIEF_DATA
                await workers.run(receiving.check_data, fds=session.fds[:1], brief=brief)
        except InvalidInput as error:
            raise transfer.damaged(error) from None
        assert draft
        return draft
