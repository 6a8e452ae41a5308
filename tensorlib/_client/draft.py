"""Draft: a tensor that is filled in place, then sealed."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType

import msgspec

from .._core import protocol
from .._core.control import Connection
from .._core.errors import InvalidInput, NotFound, ServiceUnavailable, TensorlibError
from .._core.fill import write_frame
from .._core.handle import Handle
from .._core.objectfile import Header
from .._core.payload import Payload
from .._core.protocol import Created, Sealed, Target
from .._core.text import quoted
from .._tensor import Tensor
from .connection import Link
from .opening import Attached, sealed_header


class Draft:
    """A tensor that is being filled in place. Nobody can get it until it is sealed.

    As a context manager it gives the tensor, seals on exit and aborts on an exception.
    A draft that is dropped, or whose process dies, is aborted.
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
        created = connection.call(request, Created)
        name = (self._target.name or "").encode()
        fd, _ = connection.fd(), connection.fd(1)
        write_frame(fd, payload, len(name))
        header = Header(created.id, 0, name, payload.manifest, payload.data_size, time.time())
        source = Attached(self._link, fd, header, os.fstat(fd), writable=True)
        return source, _Descriptor(connection.fds.pop())

    @property
    def tensor(self) -> Tensor:
        """Writable until the draft is sealed; from then on, the sealed tensor."""
        return self._tensor

    def seal(self) -> Handle:
        """Publish the tensor. If this raises, the draft stays open and keeps its values."""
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
            warnings.warn(
                f"another process could still write to the draft of {quoted(self._target.name)}, "
                "so a copy was sealed; close pools that were forked inside create() before it ends",
                RuntimeWarning,
                stacklevel=2,
            )
        return self._handle

    def _seal(self, connection: Connection) -> Sealed:
        target = msgspec.structs.replace(self._target, hold=True)
        request = protocol.Seal(self._token, target, self._source.header.id, draft=True)
        sealed: Sealed = connection.call(request, Sealed)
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
            connection.call(protocol.OpenDraft(self._source.header.id), None)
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

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is not None:
            self.abort()
        elif self._open and self._pid == os.getpid():
            self.seal()


class _Descriptor:
    def __init__(self, fd: int) -> None:
        self.fd = fd

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.fd)
