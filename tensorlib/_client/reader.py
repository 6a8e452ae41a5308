"""The half of Store that only reads."""

from __future__ import annotations

import builtins
import os
import time
from contextlib import suppress
from functools import partial
from typing import Any, overload

from .._core import protocol
from .._core.arguments import deadline_after, plain_name, plain_text, time_left
from .._core.control import seconds_left
from .._core.directory import is_folder
from .._core.errors import InvalidInput, NotFound, ServiceUnavailable
from .._core.handle import Handle
from .._core.info import Info, describe
from .._core.inventory import Sort
from .._core.native import native
from .._core.protocol import Stats
from .._core.text import parse_size
from .._value import Value
from .attach import attach_in
from .connection import Link
from .copies import Copied
from .inventory import in_directory, sorted_names
from .opening import Attached, Kind, Opened, not_found, of_kind, open_name
from .watch import Watch


class _Reader:
    _link: Link

    @property
    def path(self) -> str:
        """The store's directory, as an absolute path."""
        return self._link.directory.path

    @overload
    def get(
        self,
        name: str,
        *,
        timeout: float | None = 0,
        writable: bool = False,
        copy: bool = False,
        kind: None = None,
    ) -> Value: ...
    @overload
    def get(
        self,
        name: str,
        *,
        timeout: float | None = 0,
        writable: bool = False,
        copy: bool = False,
        kind: type[Kind],
    ) -> Kind: ...
    def get(
        self,
        name: str,
        *,
        timeout: float | None = 0,
        writable: bool = False,
        copy: bool = False,
        kind: Any = None,
    ) -> Any:
        """Get the current version of a name, with no copy unless you ask for one.

        This reads the store's directory, and needs the service only for a writable view or for
        an object that was spilled to disk.

        Args:
            name: The name that the value was put under.
            timeout: How many seconds to wait for the name to appear. With `None` it waits for
                ever, whatever the state of the service.
            writable: Give a view whose writes every process sees. The value must have been put
                with `mutable=True`.
            copy: Read the value into this process's own memory. The result holds nothing in the
                store, its tensors are writable, and it pickles as its values and has no handle.
                For a value of a few pages this is faster than mapping it.
            kind: The class of the result, if you know what to expect. It is checked, and type
                checkers then know the exact type of the result.

        Returns:
            A `Tensor`, `Bundle`, `Column` or `Pickled`, read-only unless `writable` or `copy` is
                set. It stays valid for as long as anything refers to it, even if the name is
                replaced or deleted.

        Raises:
            NotFound: The name did not appear in time.
            UnsupportedType: The value is not of the given `kind`.
            InvalidInput: `writable` is set, and the value is immutable or `copy` is set too.
            StoreFull: The value was spilled, and there is no room to restore it.
            ServiceUnavailable: The store is gone, or its service is needed and does not answer.

        Example:
            >>> handle = store.put("emb", np.zeros((4000, 64), "float32"))
            >>> emb = store.get("emb", kind=tl.Tensor)
            >>> emb[1000:2000, ::2].shape, emb.writable
            ((1000, 32), False)
        """
        if native and not writable and (source := native.open_name(self._link, name, copy)):
            if (value := native.load(source, (), None, None)) is None:
                value = source.root()
            return value if kind is None else of_kind(value, kind)
        make = _copied(writable) if copy else Attached
        source = open_name(self._link, name, writable, timeout, make)
        if source is None:
            end = deadline_after(timeout)
            while source is None and time.monotonic() < end:
                with suppress(ServiceUnavailable):
                    self._link.run(lambda c: c.call(_wait(name, end), deadline=end), end, grace=0)
                source = self._open_after_wait(name, writable, make, timeout and time_left(end))
            if source is None:
                raise not_found(self._link, name, timeout)
        return source.root() if kind is None else of_kind(source.root(), kind)

    @overload
    async def get_async(
        self,
        name: str,
        *,
        timeout: float | None = 0,
        writable: bool = False,
        copy: bool = False,
        kind: None = None,
    ) -> Value: ...
    @overload
    async def get_async(
        self,
        name: str,
        *,
        timeout: float | None = 0,
        writable: bool = False,
        copy: bool = False,
        kind: type[Kind],
    ) -> Kind: ...
    async def get_async(
        self,
        name: str,
        *,
        timeout: float | None = 0,
        writable: bool = False,
        copy: bool = False,
        kind: Any = None,
    ) -> Any:
        """Get a name as `get` does, without blocking the event loop.

        The result and the errors are those of `get`. Cancelling the task ends the wait.

        Args:
            name: The name that the value was put under.
            timeout: How many seconds to wait for the name to appear, or `None` for ever.
            writable: Give a writable view of a mutable value.
            copy: Read the value into this process's own memory, as for `get`.
            kind: The class of the result, if you know what to expect, as for `get`.

        Example:
            >>> import asyncio
            >>> handle = store.put("scores", [0.5, 0.25])
            >>> asyncio.run(store.get_async("scores", timeout=5)).tolist()
            [0.5, 0.25]
        """
        import asyncio

        end = deadline_after(timeout)
        # On a thread, as a spilled tensor takes a while to come back.
        attempt = partial(
            self._open_after_wait, name, writable, _copied(writable) if copy else Attached
        )
        while not (source := await asyncio.to_thread(attempt, timeout and time_left(end))):
            if time.monotonic() >= end:
                raise not_found(self._link, name, timeout)
            with suppress(ServiceUnavailable):
                await self._link.call_async(lambda: _wait(name, end), end)
        return of_kind(source.root(), kind)

    def _open_after_wait(
        self, name: str, writable: bool, make: type[Opened], timeout: float | None
    ) -> Opened | None:
        source = open_name(self._link, name, writable, timeout, make)
        if source is None and not is_folder(self._link.directory.names):
            raise not_found(self._link, name)
        return source

    @overload
    def attach(
        self, handle: Handle | str | dict[str, Any], *, writable: bool = False, kind: None = None
    ) -> Value: ...
    @overload
    def attach(
        self, handle: Handle | str | dict[str, Any], *, writable: bool = False, kind: type[Kind]
    ) -> Kind: ...
    def attach(
        self, handle: Handle | str | dict[str, Any], *, writable: bool = False, kind: Any = None
    ) -> Any:
        """Open what a handle names, as `tensorlib.attach` does, but look in this store alone.

        The result and the errors are those of `tensorlib.attach`.

        Args:
            handle: A `Handle`, its text, or a descriptor from the HTTP interface.
            writable: Give a writable view of a mutable value.
            kind: The class of the result, if you know what to expect, as for `get`.
        """
        return of_kind(attach_in(self._link, handle, writable), kind)

    def __contains__(self, name: str) -> bool:
        """Whether a name exists. This needs no service."""
        return self._link.directory.current(name) is not None

    def info(self, name: str) -> Info:
        """Describe a name without mapping its data or restoring it from disk.

        With no service it still works, and `held` is then `None`.

        Args:
            name: The name to describe.

        Raises:
            NotFound: There is no such name.

        Example:
            >>> handle = store.put("emb", np.ones((4, 2), "float32"), metadata={"epoch": 1})
            >>> info = store.info("emb")
            >>> info.shape, info.dtype, info.nbytes, info.metadata
            ((4, 2), 'float32', 32, {'epoch': 1})
        """
        header = self._link.directory.current(name)
        if header is None:
            raise not_found(self._link, name)
        held = None
        with suppress(ServiceUnavailable, NotFound):
            held = self._link.call_if_up(protocol.IsHeld(header.id))
        return describe(self.path, header, self._link.directory.origin(), held)

    def list(
        self, prefix: str = "", *, sort: Sort = "name", reverse: bool = False
    ) -> builtins.list[str]:
        """List the names, sorted. This works with no service too.

        Args:
            prefix: List only the names that start with this text.
            sort: `name`; `size`, for the most data first, where a link counts as all that it
                keeps; or `age`, for the oldest version first.
            reverse: Give the opposite order.

        Raises:
            UnsupportedType: The service is too old for any other order than that of names.

        Example:
            >>> handles = [store.put(name, 0) for name in ("runs/b", "runs/a", "other")]
            >>> store.list("runs/"), "other" in store
            (['runs/a', 'runs/b'], True)
            >>> store.list(sort="age")
            ['runs/b', 'runs/a', 'other']
        """
        prefix = plain_text(prefix, "a prefix")
        if sort != "name" or reverse:
            return sorted_names(self._link, prefix, sort, bool(reverse))
        names: builtins.list[str] = []
        try:
            while True:
                page = self._link.call_if_up(protocol.List(prefix, names[-1] if names else ""))
                names += page
                if len(page) < protocol.PAGE_ITEMS:
                    return names
        except ServiceUnavailable:
            if not is_folder(self._link.directory.names):
                raise
        return sorted(each.name for each in in_directory(self._link.directory, prefix))

    def save(
        self,
        name: str,
        path: str | os.PathLike[str],
        *,
        format: str | None = None,
        shard_size: int | str = "5GB",
    ) -> None:
        """Write a tensor or a bundle to a file.

        The file is replaced in one step, so it is always whole, either old or new.

        Args:
            name: The name to save.
            path: The file to write. Its suffix tells the format, and one that ends in
                `.safetensors.index.json` is written as an index with shards beside it.
            format: The format, where the suffix does not tell it: `npy`, `npz`, `safetensors`,
                `arrow`, `arrows`, `parquet`, `json` or `raw`.
            shard_size: The size at which a new shard begins, in bytes or as text such as `"2GB"`.

        Raises:
            NotFound: There is no such name.
            InvalidInput: The format is not known.
            UnsupportedType: The format cannot hold the value faithfully.
            OSError: The file cannot be written.
        """
        from .._formats.files import save_file

        save_file(self.get(name), path, format, parse_size(shard_size))

    def stats(self) -> Stats:
        """Ask the service how the store's memory is used, in sums. `usage` tells by whom.

        Raises:
            ServiceUnavailable: No service answers.
        """
        return self._link.call(protocol.GetStats())

    def watch(self, prefix: str = "", timeout: float | None = None) -> Watch:
        """Follow the changes to names, from this call on.

        Args:
            prefix: Report only the names that start with this text.
            timeout: End the iteration once this many seconds pass with no event. With `None` it
                goes on until the watch is closed.

        Returns:
            A `Watch`, which gives each `Event` to `for` or `async for`.

        Raises:
            ServiceUnavailable: No service answers.

        Example:
            >>> with store.watch("model/", timeout=0) as changes:
            ...     handle = store.put("model/weights", np.ones(3))
            ...     store.delete("model/weights")
            ...     [(event.kind, event.name) for event in changes]
            [('put', 'model/weights'), ('delete', 'model/weights')]
        """
        return Watch(self._link, prefix, timeout)


def _copied(writable: bool) -> type[Opened]:
    if writable:
        raise InvalidInput("writes to a copy reach nobody else; leave out copy or writable")
    return Copied


def _wait(name: str, deadline: float) -> protocol.Wait:
    return protocol.Wait(plain_name(name), seconds_left(deadline))
