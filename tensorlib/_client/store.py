"""Store: the client of one store."""

from __future__ import annotations

import builtins
import os
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from .._core import protocol
from .._core.arguments import count, deadline_after, make_target, plain_name, plain_text
from .._core.control import Connection, seconds_left
from .._core.directory import file_name, has_expired, is_folder, name_of_file
from .._core.dtype import native, resolve
from .._core.errors import (
    AlreadyExists,
    Busy,
    InvalidInput,
    NotFound,
    ServiceUnavailable,
    TensorlibError,
    VersionConflict,
)
from .._core.handle import Handle
from .._core.layout import Integers, Layout
from .._core.objectfile import Header, handle_of
from .._core.payload import Payload, Region
from .._core.protocol import Sealed, Stats, Target
from .._core.text import parse_size, quoted
from .._ingest import plan
from .attach import attach_in
from .connection import Link, link_to
from .draft import Draft
from .info import Info, describe
from .opening import from_reply, not_found, open_name
from .put import store_payload
from .queue import Queue, open_queue
from .watch import Watch


class Store:
    """A store's client, from ``connect`` or ``temporary_store``. Safe across threads and fork.

    Whatever it returns stays valid for as long as it is referred to, whatever happens to the
    name, this client or the service.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        link_to(self.path, *link.settings)  # so that handles from other mounts of it attach

    @property
    def path(self) -> str:
        return self._link.directory.path

    def put(
        self,
        name: str,
        value: Any,
        *,
        replace: bool = True,
        if_version: int | None = None,
        metadata: Mapping[str, Any] | None = None,
        ttl: float | None = None,
        evictable: bool = False,
        mutable: bool = False,
    ) -> Handle:
        """Copy a tensor, or a nested dict of them, into the store as one new version."""
        target = make_target(name, replace, if_version, ttl, evictable, mutable)
        return self._put(plan(value, metadata), target)

    def _put(self, payload: Payload, target: Target) -> Handle:
        def finish(_: Connection, sealed: Sealed) -> Handle:
            return Handle(self.path, sealed.id, target.name, sealed.version, sealed.origin)

        return store_payload(self._link, payload, target, finish)

    def _put_and_hold(
        self, payload: Payload, target: Target, writable: bool, deadline: float | None = None
    ) -> Any:
        link, target.hold = self._link, True
        held = store_payload(link, payload, target, lambda c, _: from_reply(link, c), deadline)
        return self.attach(held.root().handle, writable=True) if writable else held.root()

    def create(
        self,
        name: str,
        shape: Integers | Layout,
        dtype: object,
        *,
        metadata: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Draft:
        """A draft of zeros, to fill in place. Takes the options of ``put``."""
        layout = shape if isinstance(shape, Layout) else Layout(shape)
        if layout.order == "non-contiguous":
            warnings.warn(
                f"a stored tensor is compact, so this draft is row-major, and does not have the "
                f"strides {layout.strides}; pass a shape or Layout.column_major(shape), and take "
                "a view of the draft",
                RuntimeWarning,
                stacklevel=2,
            )
        zeros = Region(native(resolve(dtype)), layout.shape, 0, layout.order == "column-major")
        return Draft(self._link, plan(zeros, metadata), make_target(name, **options))

    def share(
        self, value: Any, *, metadata: Mapping[str, Any] | None = None, mutable: bool = False
    ) -> Any:
        """Copy a value in with no name. It lives for as long as any process holds it."""
        return self._put_and_hold(plan(value, metadata), Target(mutable=bool(mutable)), mutable)

    def get(self, name: str, *, timeout: float | None = 0, writable: bool = False) -> Any:
        """The current Tensor or Bundle, with no copy. Waits ``timeout`` seconds, or forever."""
        source = open_name(self._link, name, writable, timeout)
        if source is None:
            end = deadline_after(timeout)
            while source is None and time.monotonic() < end:
                with suppress(ServiceUnavailable):
                    self._link.run(lambda c: c.call(_wait(name, end), None, end), end, grace=0)
                source = self._open_after_wait(name, writable, timeout and _rest(end))
            if source is None:
                raise not_found(self._link, name, timeout)
        return source.root()

    async def get_async(
        self, name: str, *, timeout: float | None = 0, writable: bool = False
    ) -> Any:
        """``get`` for async code: it waits without blocking the event loop."""
        import asyncio

        end = deadline_after(timeout)
        # On a thread, as a spilled tensor takes a while to come back.
        attempt = partial(self._open_after_wait, name, writable)
        while not (source := await asyncio.to_thread(attempt, timeout and _rest(end))):
            if time.monotonic() >= end:
                raise not_found(self._link, name, timeout)
            with suppress(ServiceUnavailable):
                await self._link.call_async(lambda: _wait(name, end), None, end)
        return source.root()

    def _open_after_wait(self, name: str, writable: bool, timeout: float | None) -> Any:
        source = open_name(self._link, name, writable, timeout)
        if source is None and not is_folder(self._link.directory.names):
            raise not_found(self._link, name)
        return source

    def attach(self, handle: Handle | str | dict[str, Any], *, writable: bool = False) -> Any:
        """As ``tensorlib.attach``, but looking in this store alone."""
        return attach_in(self._link, handle, writable)

    def get_or_put(
        self,
        name: str,
        load: Callable[[], Any],
        *,
        timeout: float | None = None,
        writable: bool = False,
        metadata: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Any:
        """Get a name, first putting ``load()`` if it is missing. Takes the options of ``put``.

        Of those who race, one at a time calls ``load``; if it raises or dies, the next does.
        ``load`` may instead store the name itself, as ``Store.load`` does, and return the handle.
        ``if_version`` above 0 raises VersionConflict unless the name is at that version.
        """
        target = make_target(name, **options)
        if writable and not target.mutable:
            raise InvalidInput("writable=True needs mutable=True")
        expected, target.replace, target.if_version = target.if_version, False, None
        end = deadline_after(timeout)
        while True:
            source = open_name(self._link, name, writable, timeout and _rest(end))
            if expected and not (source and source.version == expected):
                found = f"is at version {source.version}" if source else "does not exist"
                raise VersionConflict(
                    f"{quoted(name)} {found}, and version {expected} was expected; "
                    "get it again, or leave out if_version"
                )
            if source:
                return source.root()
            lock = Link(self.path, self._link.timeout)  # the lock ends with its connection
            try:
                if not lock.run(partial(_lock, name, end), end):
                    raise Busy(f"another process is still loading {quoted(name)}; wait longer")
                if name not in self:
                    value = load()
                    if isinstance(value, Handle) and value.name == name:
                        return self.get(name, writable=writable)
                    payload, deadline = plan(value, metadata), None if timeout is None else end
                    # Not found: it was replaced before a lost reply could be sent again.
                    with suppress(AlreadyExists, NotFound):
                        return self._put_and_hold(payload, target, writable, deadline)
            finally:
                lock.close()

    def queue(self, name: str, maxsize: int | None = None) -> Queue:
        """The queue of that name. ``maxsize`` sets its limit for everyone; 0 is no limit."""
        return open_queue(self._link, name, maxsize)

    def load(
        self,
        name: str,
        path: str | os.PathLike[str],
        *,
        columns: Iterable[str] | None = None,
        metadata: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Handle:
        """Stream a file in; its content tells its format. Takes the options of ``put``."""
        from .._formats.files import open_file

        target = make_target(name, **options)
        with open_file(path, columns) as (value, found):
            return self._put(plan(value, {**found, **(metadata or {})}), target)

    def save(
        self,
        name: str,
        path: str | os.PathLike[str],
        *,
        format: str | None = None,
        shard_size: int | str = "5GB",
    ) -> None:
        """Write a tensor or bundle to a file, which is replaced atomically.

        The suffix tells the format; ``.safetensors.index.json`` writes shards of ``shard_size``.
        """
        from .._formats.files import save_file

        save_file(self.get(name), path, format, parse_size(shard_size))

    def pull(self, url: str, name: str, *, to: str | None = None, **options: Any) -> Handle:
        """Copy a name from the service at ``url``, a --peer. Takes the options of ``put``."""
        name, url = plain_name(name), plain_text(url, "a URL")
        target = make_target(name if to is None else to, **options)
        sealed = self._link.call(protocol.Pull(os.urandom(16), target, url, name), Sealed)
        return Handle(self.path, sealed.id, target.name, sealed.version, sealed.origin)

    def delete(self, name: str, *, if_version: int | None = None, missing_ok: bool = False) -> None:
        """Remove a name. Those who hold the tensor keep it."""
        request = protocol.Delete(os.urandom(16), plain_name(name), count(if_version, "if_version"))
        try:
            self._link.call(request)
        except NotFound:
            if not missing_ok:
                raise

    def _header(self, name: str) -> Header | None:
        header = self._link.directory.header(self._link.directory.names + file_name(name))
        return None if header is None or has_expired(header) else header

    def __contains__(self, name: str) -> bool:
        return self._header(name) is not None

    def info(self, name: str) -> Info:
        """Describe a name without mapping it."""
        header = self._header(name)
        if header is None:
            raise not_found(self._link, name)
        held = None
        with suppress(ServiceUnavailable, NotFound):
            held = self._link.call_if_up(protocol.IsHeld(header.id), bool | None)
        return describe(header, handle_of(self.path, header, self._link.directory.origin()), held)

    def list(self, prefix: str = "") -> builtins.list[str]:
        """The names that start with a prefix, sorted."""
        prefix = plain_text(prefix, "a prefix")
        names: builtins.list[str] = []
        try:
            while True:
                request = protocol.List(prefix, names[-1] if names else "")
                page = self._link.call_if_up(request, builtins.list[str])
                names += page
                if len(page) < protocol.PAGE_ITEMS:
                    return names
        except ServiceUnavailable:
            if not is_folder(self._link.directory.names):
                raise
        names = []
        for name in map(name_of_file, os.listdir(self._link.directory.names)):
            with suppress(TensorlibError):  # a damaged file, which the next service sets aside
                if name.startswith(prefix) and name in self:
                    names.append(name)
        return sorted(names)

    def stats(self) -> Stats:
        stats: Stats = self._link.call(protocol.GetStats(), Stats)
        return stats

    def watch(self, prefix: str = "", timeout: float | None = None) -> Watch:
        """Events from now on, for ``for`` or ``async for``, until ``timeout`` quiet seconds."""
        return Watch(self._link, prefix, timeout)

    def close(self) -> None:
        """Close the connections. Tensors stay valid, and using the client again reconnects."""
        self._link.close()

    def __enter__(self) -> Store:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        # Release 1 needs the timeout, even at its default.
        return _unpickle, (self.path, *(self._link.settings or [self._link.timeout]))

    def __repr__(self) -> str:
        return f"Store({self.path!r})"


def _rest(deadline: float) -> float:
    """What is left of a timeout. It stays above 0, which would stand for the client's timeout."""
    return max(deadline - time.monotonic(), 1e-9)


def _wait(name: str, deadline: float) -> protocol.Wait:
    return protocol.Wait(plain_name(name), seconds_left(deadline))


def _lock(name: str, deadline: float, connection: Connection) -> bool:
    return bool(
        connection.call(protocol.Lock(plain_name(name), seconds_left(deadline)), bool, deadline)
    )


def _unpickle(path: str, *settings: Any) -> Store:
    return Store(Link(path, *settings))
