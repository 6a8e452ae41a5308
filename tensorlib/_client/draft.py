"""Draft: a tensor, or a bundle of them, that is filled in place, then sealed."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from msgspec.structs import replace

from .._bundle import Bundle
from .._core import protocol
from .._core.blank import regions_of, with_metadata, with_room
from .._core.control import Connection
from .._core.errors import InvalidInput, NotFound, ServiceUnavailable, TensorlibError
from .._core.fill import wipe_mapped, write_frame
from .._core.handle import Handle
from .._core.manifest import encode_metadata
from .._core.objectfile import Header
from .._core.payload import Payload, Region
from .._core.protocol import Sealed, Target
from .._core.text import quoted, warn
from .._ingest import plan
from .._tensor import Tensor
from .connection import Link
from .opening import Attached, sealed_header

if TYPE_CHECKING:
    import typing_extensions

    Filled = typing_extensions.TypeVar("Filled", Tensor, Bundle, default=Tensor)
else:
    Filled = TypeVar("Filled")


@lru_cache(maxsize=64)
def _plan_tensor(region: Region) -> Payload:
    return with_room(plan(region))


def plan_draft(shape: Any, dtype: object, metadata: Mapping[str, Any] | None) -> Payload:
    regions = regions_of(shape, dtype)
    if metadata is None and isinstance(regions, Region):
        return _plan_tensor(regions)
    return with_room(plan(regions, metadata))


class Draft(Generic[Filled]):
    """A tensor, or a bundle of them, that is being filled in place. Get one from `Store.create`.

    Nobody can get it by name until it is sealed. Until then, its slices are writable in any
    process that unpickles or attaches them, so that many processes can fill one tensor.

    As a context manager it gives the tensor, seals on exit and aborts on an exception. A draft
    that is dropped, or whose process dies, is aborted.

    Example:
        >>> draft = store.create("out", (2, 3), "int32")
        >>> draft.tensor[0] = 1
        >>> handle = draft.seal()
        >>> store.get("out").tolist()
        [[1, 1, 1], [0, 0, 0]]
    """

    def __init__(self, link: Link, payload: Payload, target: Target) -> None:
        self._link = link
        self._target = target
        self._token = os.urandom(16)
        self._pid = os.getpid()
        self._handle: Handle | None = None
        self._open = self._writable = True
        self._added = b""  # the metadata of the last seal that was tried
        # The draft has a link of its own: the service aborts it when that connection ends.
        self._own = Link(link.directory.path, link.timeout)
        link.hand_over(self._own)
        try:
            self._source, self._reader = self._own.run(lambda c: self._create(c, payload))
        except BaseException:
            self._own.close()
            raise
        self._tensor: Filled = self._source.root()

    def _create(self, connection: Connection, payload: Payload) -> tuple[Attached, _Descriptor]:
        sizes = len(payload.manifest), payload.data_size
        request = protocol.Create(self._token, self._target, *sizes, draft=True, wipes=True)
        created = connection.call(request)
        name = (self._target.name or "").encode()
        fd, _ = connection.fd(), connection.fd(1)
        start = write_frame(fd, payload._replace(parts=[]), len(name))
        header = Header(created.id, 0, name, payload.manifest, payload.data_size, time.time())
        source = Attached(self._link, fd, header, os.fstat(fd), writable=True)
        # A decoded manifest may be shared with other objects, and the seal may change its table.
        source.manifest = replace(source.manifest, entries=list(source.manifest.entries))
        if created.dirty:  # here and not in the service, where it would wait for a thread
            wipe_mapped(source.memory, start, start + payload.data_size, created.huge)
        return source, _Descriptor(connection.fds.pop())

    @property
    def tensor(self) -> Filled:
        """The `Tensor`, or the `Bundle` of them, to fill.

        It is writable until the seal, and the sealed version after it.
        """
        return self._tensor

    def seal(self, metadata: Mapping[str, Any] | None = None) -> Handle:
        """Publish the tensor under its name. Sealing it again gives the same handle.

        After the seal, writes to arrays that were taken from the draft no longer reach the store.
        If another process can still write to the draft, as a pool that was forked while it was
        open can, this waits a quarter of a second, then seals a copy and warns.

        A draft whose seal is refused stays open and writable, and keeps its values. If the seal
        is interrupted, or the service is lost during it, the draft takes no more writes, and
        calling `seal` again publishes it, with the metadata of the first call.

        Args:
            metadata: JSON values to add to those that `create` was given, whose keys they
                override. They may add up to 3,000 bytes of JSON.

        Returns:
            The `Handle` of the new version.

        Raises:
            AlreadyExists: The draft has `replace=False`, and the name is taken.
            VersionConflict: The name is not at the draft's `if_version`.
            Busy: A copy had to be sealed, and there is no room for it.
            LimitExceeded: The metadata adds too much. The draft stays open.
            InvalidInput: The draft was aborted, another process created it, or it was sealed with
                other metadata.
            NotFound: The service no longer has the draft.
            ServiceUnavailable: No service answers.
        """
        added = encode_metadata(metadata)
        if self._handle is None and (not self._open or self._pid != os.getpid()):
            raise InvalidInput("only an open draft can be sealed, by the process that created it")
        if not self._writable and metadata is not None and added != self._added:
            raise InvalidInput(
                "an earlier seal has fixed the draft's metadata; seal it with the same or with "
                "none, and then update the name"
            )
        if self._handle is not None:
            return self._handle
        if self._writable and (added or self._added):
            front = with_metadata(self._source.header, metadata)
            self._added = self._added or added  # an interrupt must not hide that it has changed
            self._source.memory.data[: len(front)] = front
            self._added = added
        # Only the service can make the draft writable again, so first see that it is there.
        self._own.call(protocol.Wait(self._target.name or "", 0))
        self._writable = False
        self._remap(self._reader.fd, shared=False)
        try:
            sealed = self._own.run(self._seal)
        except NotFound:
            self._close()
            raise
        except BaseException as error:
            refused = isinstance(error, TensorlibError) and not isinstance(
                error, ServiceUnavailable
            )
            if not (refused and self._reopen()):
                error.add_note("The draft takes no more writes; call seal() again to publish it.")
            raise
        self._handle = Handle(
            self._link.directory.path, sealed.id, self._target.name, sealed.version, sealed.origin
        )
        self._own.hand_over(self._link)
        self._close()
        if sealed.copied:
            warn(
                f"another process could still write to the draft of {quoted(self._target.name)}, "
                "so a copy was sealed; close pools that were forked inside create() before it ends"
            )
        return self._handle

    def _seal(self, connection: Connection) -> Sealed:
        target = replace(self._target, hold=True)
        request = protocol.Seal(self._token, target, self._source.header.id, draft=True)
        sealed = connection.call(request)
        fd = connection.fd()
        found = os.fstat(fd)
        header = sealed_header(fd, found)
        if found.st_ino != self._source.inode:
            self._remap(fd, shared=False)
        source = self._source
        if self._added:
            # In place and together, as the bundles that were taken from the draft have the table.
            manifest, entries = header.decode(), source.manifest.entries
            entries[:], source.start = manifest.entries, header.data_start
            source.manifest = replace(manifest, entries=entries)
        source.header, source.inode = header, found.st_ino
        return sealed

    def _reopen(self) -> bool:
        """Make the draft writable again. That fails if it was sealed after all."""

        def exchange(connection: Connection) -> None:
            connection.call(protocol.OpenDraft(self._source.header.id))
            self._remap(connection.fd(), shared=True)

        try:
            self._own.run(exchange)
        except (TensorlibError, OSError):
            return False
        self._writable = True
        return True

    def _remap(self, fd: int, *, shared: bool) -> None:
        # Arrays that were already handed out keep their address and their writable flag,
        # but from a private mapping their writes no longer reach the file.
        mapping = self._source.mapping
        assert mapping is not None
        mapping.replace(fd, shared=shared)
        self._source.memory = mapping.array(writable=shared)

    def abort(self) -> None:
        """Discard the draft. Arrays taken from it stay valid. Does nothing once it is sealed."""
        if not self._open or self._pid != os.getpid():
            return
        with suppress(TensorlibError, OSError):  # closing the connection aborts it too
            self._own.call_if_up(protocol.Abort(self._source.header.id))
            self._own.hand_over(self._link)
        self._close()

    def _close(self) -> None:
        self._open = False
        self._own.close()
        del self._reader

    def __enter__(self) -> Filled:
        return self._tensor

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if kind is not None:
            self.abort()
        elif self._open and self._pid == os.getpid():
            self.seal()


class _Descriptor:
    def __init__(self, fd: int) -> None:
        self.fd = fd

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.fd)
