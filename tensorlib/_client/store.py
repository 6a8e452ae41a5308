"""Store: the client of one store. Its base classes have its other methods."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from functools import partial
from typing import Any, Unpack, overload

from .._bundle import Bundle
from .._core import protocol
from .._core.arguments import (
    PutOptions,
    Readable,
    count,
    deadline_after,
    make_target,
    plain_name,
    plain_text,
    time_left,
)
from .._core.control import Connection, seconds_left
from .._core.errors import AlreadyExists, Busy, InvalidInput, NotFound, VersionConflict
from .._core.handle import Handle
from .._core.layout import Integers, Layout
from .._core.payload import Payload
from .._core.protocol import Target
from .._core.text import quoted
from .._ingest import plan
from .._tensor import Tensor
from .._value import Value
from .channels.channel import Channel, open_channel
from .connection import Link, link_to
from .draft import Draft, plan_draft
from .inventory import _Inventory
from .opening import Kind, check_kind, from_reply, of_kind, open_name
from .put import store_payload
from .queue import Queue
from .snapshots import _Snapshots


class Store(_Snapshots, _Inventory):
    """The client of one store. Get one from `connect` or `temporary_store`.

    A client is safe to use from many threads and after `fork`, and it reconnects by itself. It
    can be pickled, and keeps its settings then. As a context manager, it closes on exit.

    Whatever it returns stays valid for as long as anything refers to it, whatever happens to the
    name, this client or the service.

    Besides the errors that each method lists, any call raises `InvalidInput` for a malformed
    argument and `AccessDenied` if this user may not make it. A call that writes raises
    `ServiceUnavailable` if no service answers in time; `connect` describes how long that is. If
    the service died during that call, the write may have taken effect.

    Example:
        >>> handle = store.put("grid", np.arange(6).reshape(2, 3))
        >>> store.get("grid")[1].numpy()
        array([3, 4, 5])
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        link_to(self.path, *link.settings)  # so that handles from other mounts of it attach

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
        """Copy a value into the store, once, as the new version of a name.

        The new version replaces the old in one step, so both need room for a moment. Processes
        that hold the old one keep it. Column-major input stays column-major; anything else is
        stored row-major, in native byte order.

        Args:
            name: Up to 200 bytes of UTF-8. It may hold `/`, but no control character, and no
                part between slashes may be empty, `.` or `..`.
            value: Any DLPack producer, buffer or array-like, which becomes a `Tensor`; text
                or any other Arrow array, which becomes a `Column`; a `Pickled`; or a table, a
                data frame or a nested dict of all these, which becomes a `Bundle`.
            replace: With `False`, fail if the name is taken.
            if_version: Fail unless the name is at this version; 0 means that it must not exist.
                Versions come from one counter for the whole store, so they rise but have gaps.
            metadata: JSON values to keep with this version.
            ttl: Remove the name after this many seconds.
            evictable: Let the store drop the value to make room, while nobody holds it. The one
                that was least recently put or read goes first; `info` and `in` count as reads.
            mutable: Allow `get(name, writable=True)`, a view whose writes everyone sees.

        Returns:
            The `Handle` of the new version. It names the version and does not hold it.

        Raises:
            AlreadyExists: `replace` is `False`, and the name is taken.
            VersionConflict: The name is not at `if_version`.
            StoreFull: There is no room, even after evicting and spilling.
            UnsupportedType: The value could not be given back faithfully, as with an array of
                objects other than strings.
            LimitExceeded: The name, the metadata or the value is past a limit.

        Example:
            >>> first = store.put("emb", np.ones((4000, 64), "float32"), metadata={"epoch": 1})
            >>> second = store.put("emb", np.zeros(3), if_version=first.version)
            >>> second.version > first.version
            True
        """
        target = make_target(name, replace, if_version, ttl, evictable, mutable)
        return self._put(plan(value, metadata), target)

    def _put_and_hold(
        self, payload: Payload, target: Target, writable: bool, deadline: float | None = None
    ) -> Any:
        link, target.hold = self._link, True
        held = store_payload(link, payload, target, lambda c, _: from_reply(link, c), deadline)
        return self.attach(held.root().handle, writable=True) if writable else held.root()

    @overload
    def create(
        self,
        name: str,
        shape: Mapping[Any, Any],
        *,
        metadata: Mapping[str, Any] | None = None,
        **options: Unpack[PutOptions],
    ) -> Draft[Bundle]: ...
    @overload
    def create(
        self,
        name: str,
        shape: Integers | Layout,
        dtype: object,
        *,
        metadata: Mapping[str, Any] | None = None,
        **options: Unpack[PutOptions],
    ) -> Draft[Tensor]: ...
    def create(
        self,
        name: str,
        shape: Integers | Layout | Mapping[Any, Any],
        dtype: object = None,
        *,
        metadata: Mapping[str, Any] | None = None,
        **options: Unpack[PutOptions],
    ) -> Draft[Any]:
        """Make a tensor of zeros in the store, or a bundle of them, to fill in place and publish.

        Args:
            name: The name that the tensor gets when the draft is sealed.
            shape: A shape, or `Layout.column_major(shape)`. Other strides cannot be stored, so
                any other layout gives a row-major draft and a warning. For a bundle, a nested
                dict of `(shape, dtype)` pairs.
            dtype: The type of a tensor's elements, as a name or as a NumPy or framework dtype.
            metadata: JSON values to keep with this version. The seal can add more.
            **options: `replace`, `if_version`, `ttl`, `evictable` and `mutable`, as for `put`.

        Returns:
            A `Draft`, whose tensor is writable until it is sealed.

        Raises:
            StoreFull: There is no room.
            AlreadyExists: `replace` is `False`, and the name is taken. The seal checks this again.
            VersionConflict: The name is not at `if_version`. The seal checks this again too.

        Example:
            >>> with store.create("out", (2, 3), "int32") as out:
            ...     out.numpy()[:] = 7
            >>> store.get("out").tolist()
            [[7, 7, 7], [7, 7, 7]]
        """
        return Draft(self._link, plan_draft(shape, dtype, metadata), make_target(name, **options))

    @overload
    def share(
        self,
        value: Any,
        *,
        metadata: Mapping[str, Any] | None = None,
        mutable: bool = False,
        kind: None = None,
    ) -> Value: ...
    @overload
    def share(
        self,
        value: Any,
        *,
        metadata: Mapping[str, Any] | None = None,
        mutable: bool = False,
        kind: type[Kind],
    ) -> Kind: ...
    def share(
        self,
        value: Any,
        *,
        metadata: Mapping[str, Any] | None = None,
        mutable: bool = False,
        kind: Any = None,
    ) -> Any:
        """Copy a value into the store with no name, to pass to other processes by pickle.

        It raises what `put` raises for a value that does not fit or cannot be stored.

        Args:
            value: Anything that `put` takes.
            metadata: JSON values to keep with it.
            mutable: Give a writable view, whose writes every process sees.
            kind: The class of the result, if you know what to expect, as for `get`.

        Returns:
            The stored value, as `get` returns it, read-only unless `mutable` is set. It lives for
                as long as any process holds it, and needs no clean-up.

        Example:
            >>> import pickle
            >>> rows = store.share(np.zeros((1000, 1000)))
            >>> len(pickle.dumps(rows)) < 1000
            True
        """
        target = Target(mutable=bool(mutable))
        return of_kind(self._put_and_hold(plan(value, metadata), target, mutable), kind)

    @overload
    def get_or_put(
        self,
        name: str,
        load: Callable[[], Any],
        *,
        timeout: float | None = None,
        writable: bool = False,
        metadata: Mapping[str, Any] | None = None,
        kind: None = None,
        **options: Unpack[PutOptions],
    ) -> Value: ...
    @overload
    def get_or_put(
        self,
        name: str,
        load: Callable[[], Any],
        *,
        timeout: float | None = None,
        writable: bool = False,
        metadata: Mapping[str, Any] | None = None,
        kind: type[Kind],
        **options: Unpack[PutOptions],
    ) -> Kind: ...
    def get_or_put(
        self,
        name: str,
        load: Callable[[], Any],
        *,
        timeout: float | None = None,
        writable: bool = False,
        metadata: Mapping[str, Any] | None = None,
        kind: Any = None,
        **options: Unpack[PutOptions],
    ) -> Any:
        """Get a name, first putting the result of `load()` if the name is missing.

        When several processes or threads ask at once, one calls `load` while the others wait. If
        that one raises or dies, the next calls its own `load`.

        Args:
            name: The name to get.
            load: Returns the value to put. It may instead store the name itself and return the
                handle, as `lambda: store.load(name, path)` does; the options of that call then
                apply, and these do not.
            timeout: How many seconds to wait while another loads the name, or `None` for ever.
            writable: Give a writable view. This needs `mutable=True`.
            metadata: JSON values to keep with the value, if this call puts it.
            kind: The class of the result, if you know what to expect, as for `get`.
            **options: The options of `put`. With `if_version` above 0, `load` is never called.

        Returns:
            The stored value, as `get` returns it.

        Raises:
            Busy: Another process was still loading the name after `timeout`.
            VersionConflict: `if_version` is above 0, and the name is not at that version.

        Example:
            >>> store.get_or_put("table", lambda: np.arange(3)).tolist()
            [0, 1, 2]
            >>> store.get_or_put("table", lambda: 1 / 0).tolist()  # not loaded again
            [0, 1, 2]
        """
        target = make_target(name, **options)
        if writable and not target.mutable:
            raise InvalidInput("writable=True needs mutable=True")
        expected, target.replace, target.if_version = target.if_version, False, None
        end = deadline_after(timeout)
        while True:
            source = open_name(self._link, name, writable, timeout and time_left(end))
            if expected and not (source and source.version == expected):
                found = f"is at version {source.version}" if source else "does not exist"
                raise VersionConflict(
                    f"{quoted(name)} {found}, and version {expected} was expected; "
                    "get it again, or leave out if_version"
                )
            if source:
                return of_kind(source.root(), kind)
            with closing(Link(self.path, self._link.timeout)) as lock:  # ends with its connection
                if not lock.run(partial(_lock, name, end), end):
                    raise Busy(f"another process is still loading {quoted(name)}; wait longer")
                if name in self:
                    continue
                value = load()
                if isinstance(value, Handle) and value.name == name:
                    return self.get(name, writable=writable, kind=kind)
                payload, deadline = plan(value, metadata), None if timeout is None else end
                check_kind(payload, kind)
                # Not found: it was replaced before a lost reply could be sent again.
                with suppress(AlreadyExists, NotFound):
                    return self._put_and_hold(payload, target, writable, deadline)

    def queue(self, name: str, maxsize: int | None = None) -> Queue:
        """Open a queue, which exists as soon as it is used.

        Queues have names of their own, so a queue and a tensor may have the same one.

        Args:
            name: The queue's name, under the same rules as a tensor's.
            maxsize: The most items that may wait in it; 0 is no limit. It applies to everyone, and
                the store remembers it. `None` leaves the limit as it is.
        """
        name = plain_name(name)
        if maxsize is not None:
            self._link.call(protocol.OpenQueue(name, count(maxsize, "maxsize"), os.urandom(16)))
        return Queue(self._link, name)

    def channel(self, name: str, depth: int | None = None) -> Channel:
        """Open a channel, first making it if there is none. Channels have names of their own.

        Args:
            name: The channel's name, under the same rules as a tensor's.
            depth: How many messages a subscription can be behind before senders wait for it, up
                to 1,024. `None` takes the channel as it is, or gives a new one a depth of 8.

        Raises:
            InvalidInput: The channel exists, with another depth.
            NotFound: There is no such channel, and this user may only read.
            StoreFull: There is no room for a new channel.
        """
        return open_channel(self._link, name, depth)

    def load(
        self,
        name: str,
        path: str | os.PathLike[str] | Readable,
        *,
        columns: Iterable[str] | None = None,
        metadata: Mapping[str, Any] | None = None,
        progress: Callable[[int, int], object] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        **options: Unpack[PutOptions],
    ) -> Handle:
        """Stream a file into the store. It returns and raises as `put` does.

        Args:
            name: The name to store it under.
            path: An npy, npz, safetensors, Arrow, Parquet or JSON file, or a folder of
                safetensors, Parquet or Arrow shards. Its content tells its format. Give a path, an
                fsspec URL, which needs the `urls` extra, or a file that is open in binary mode,
                which is read from its position to its end and is left open.
            columns: Keep only these columns or members, of a file that loads as a bundle.
            metadata: JSON values to keep with it. They override the file's own.
            progress: Called with the bytes copied so far and the total, from any thread, after
                each piece. A file that is small enough to go in one message gives no call. A table
                of numbers that turns out to have nulls or ragged lists begins again once. Where
                a temporary copy is made first, that is counted first, with a total of 0 if the
                size is not known.
            storage_options: For a URL, the arguments of its fsspec file system, such as
                `{"anon": True}` for S3 or `{"headers": {...}}` for HTTP.
            **options: The options of `put`.

        Raises:
            InvalidInput: The file is malformed.
            OSError: The file cannot be read. For a URL that is `FileNotFoundError`, `AccessDenied`,
                or `ServiceUnavailable` if the transfer fails.
            UnsupportedType: The file is open as text, or the URL needs a package that is missing.

        Example:
            >>> handle = store.put("model", {"weight": np.ones((2, 2)), "bias": np.zeros(2)})
            >>> store.save("model", "model.safetensors")
            >>> handle = store.load("part", "model.safetensors", columns=["bias"])
            >>> list(store.get("part"))
            ['bias']
        """
        from .._formats.files import load_file, payload_of

        target, notes = make_target(name, **options), {**(metadata or {})}

        def copy(loaded: Any) -> Handle:
            return self._put(payload_of(loaded, notes), target, progress)

        return load_file(path, columns, copy, progress, storage_options)

    def pull(
        self, url: str, name: str, *, to: str | None = None, **options: Unpack[PutOptions]
    ) -> Handle:
        """Copy a name from another machine's service. It returns and raises as `put` does.

        Args:
            url: The other service's address. This store's service must have it as a `--peer`.
            name: The name there, whose current version is copied.
            to: The name here, if it differs.
            **options: The options of `put`.

        Raises:
            NotFound: The other service has no such name.
            AccessDenied: The address is not a peer, or the other service refuses the token.
            ServiceUnavailable: The other service cannot be reached.
        """
        name, url = plain_name(name), plain_text(url, "a URL")
        target = make_target(name if to is None else to, **options)
        sealed = self._link.call(protocol.Pull(os.urandom(16), target, url, name))
        return self._handle(sealed, target)

    def delete(self, name: str, *, if_version: int | None = None, missing_ok: bool = False) -> None:
        """Remove a name. Processes that hold its value keep it, and the last one frees it.

        Args:
            name: The name to remove.
            if_version: Fail unless the name is at this version.
            missing_ok: Do nothing if there is no such name.

        Raises:
            NotFound: There is no such name.
            VersionConflict: The name is not at `if_version`.
        """
        request = protocol.Delete(os.urandom(16), plain_name(name), count(if_version, "if_version"))
        try:
            self._link.call(request)
        except NotFound:
            if not missing_ok:
                raise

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


def _lock(name: str, deadline: float, connection: Connection) -> bool:
    request = protocol.Lock(plain_name(name), seconds_left(deadline))
    return connection.call(request, deadline=deadline)


def _unpickle(path: str, *settings: Any) -> Store:
    return Store(Link(path, *settings))
