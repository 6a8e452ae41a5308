"""Draft: a tensor that is filled in place, then sealed."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

from .._core import protocol
from .._core.control import Connection
from .._core.errors import InvalidInput, NotFound, ServiceUnavailable, TensorlibError
from .._core.fill import write_frame
from .._core.handle import Handle
from .._core.objectfile import Header
from .._core.payload import Payload
from .._core.protocol import Sealed, Target
from .._core.text import quoted, warn
from .._tensor import Tensor
from .connection import Link
from .opening import Attached, sealed_header


class Draft:
    """A tensor that is being filled in place. Get one from `Store.create`.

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
        self._open = True
        # The draft has a link of its own: the service aborts it when that connection ends.
        self._own = Link(link.directory.path, link.timeout)
        try:
            self._source, self._reader = self._own.run(lambda c: self._create(c, payload))
        except BaseException:
            self._own.close()
            raise
        self._tensor = self._source.tensor(0)

    def _create(self, connection: Connection, payload: Payload) -> tuple[Attached, _Descriptor]:
        sizes = len(payload.manifest), payload.data_size
        request = protocol.Create(self._token, self._target, *sizes, draft=True)
        created = connection.call(request)
        name = (self._target.name or "").encode()
        fd, _ = connection.fd(), connection.fd(1)
        write_frame(fd, payload, len(name))
        header = Header(created.id, 0, name, payload.manifest, payload.data_size, time.time())
        source = Attached(self._link, fd, header, os.fstat(fd), writable=True)
        return source, _Descriptor(connection.fds.pop())

    @property
    def tensor(self) -> Tensor:
        """The tensor to fill. It is writable until the seal, and the sealed version after it."""
        return self._tensor

    def seal(self) -> Handle:
        """Publish the tensor under its name. Sealing it again gives the same handle.

        After the seal, writes to arrays that were taken from the draft no longer reach the store.
        If another process can still write to the draft, as a pool that was forked while it was
        open can, this waits a quarter of a second, then seals a copy and warns.

        A draft whose seal is refused stays open and writable, and keeps its values. If the seal
        is interrupted, or the service is lost during it, the draft takes no more writes, and
        calling `seal` again publishes it.

        Returns:
            The `Handle` of the new version.

        Raises:
            AlreadyExists: The draft has `replace=False`, and the name is taken.
            VersionConflict: The name is not at the draft's `if_version`.
            Busy: A copy had to be sealed, and there is no room for it.
            InvalidInput: The draft was aborted, or another process created it.
            NotFound: The service no longer has the draft.
            ServiceUnavailable: No service answers.
        """
        if self._handle is not None:
            return self._handle
        if not self._open or self._pid != os.getpid():
            raise InvalidInput("only an open draft can be sealed, by the process that created it")
        # Only the service can make the draft writable again, so first see that it is there.
        self._own.call(protocol.Wait(self._target.name or "", 0))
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
        self._close()
        self._handle = self._tensor.handle
        if sealed.copied:
            warn(
                f"another process could still write to the draft of {quoted(self._target.name)}, "
                "so a copy was sealed; close pools that were forked inside create() before it ends"
            )
        return self._handle

    def _seal(self, connection: Connection) -> Sealed:
        target = msgspec.structs.replace(self._target, hold=True)
        request = protocol.Seal(self._token, target, self._source.header.id, draft=True)
        sealed = connection.call(request)
        fd = connection.fd()
        found = os.fstat(fd)
        header = sealed_header(fd, found)
        if found.st_ino != self._source.inode:
            self._remap(fd, shared=False)
        self._source.header, self._source.inode = header, found.st_ino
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
        self._close()

    def _close(self) -> None:
        self._open = False
        self._own.close()
        del self._reader

    def __enter__(self) -> Tensor:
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
