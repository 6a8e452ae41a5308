"""Loan: a message that is filled in place, then sent."""

import os
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

import msgspec
import numpy as np

from ..._core.arguments import deadline_after
from ..._core.blank import regions_of
from ..._core.control import fork_lock
from ..._core.errors import Busy, InvalidInput, LimitExceeded, QueueFull
from ..._core.manifest import encode_metadata
from ..._core.mapping import Mapping as FileMapping
from ..._core.payload import Payload
from ..._core.ring import FILE_HEADER_BYTES, INLINE_BYTES
from ..._ingest import plan
from ..._interop.dlpack import aligned_copy
from ..._value import Value
from .messages import open_held, open_message
from .sender import MessageFile, Sender

_forks = [0]


@lru_cache(maxsize=64, typed=True)  # so that 2.0 is not taken for 2
def _plan_tensor(dtype: object, *shape: Any) -> Payload:
    return plan(regions_of(shape, dtype))


def _plan(shape: Any, dtype: object) -> Payload:
    if type(shape) is tuple:
        try:
            return _plan_tensor(dtype, *shape)
        except TypeError:  # a list cannot be a key; any other such error comes again below
            pass
    return plan(regions_of(shape, dtype))


def _count_fork() -> None:
    fork_lock.acquire()  # so that no loan begins between the count and the fork
    _forks[0] += 1


os.register_at_fork(
    before=_count_fork, after_in_parent=fork_lock.release, after_in_child=fork_lock.release
)


class Loan:
    """A message that is being filled in place. Get one from `Channel.loan`.

    As a context manager it gives the tensor, sends on exit and aborts on an exception. A loan that
    is dropped, or whose process dies, is not sent.

    Example:
        >>> frames = store.channel("frames")
        >>> subscription = frames.subscribe()
        >>> loan = frames.loan((2, 2), "uint8")
        >>> loan.tensor[:] = 9
        >>> loan.send(metadata={"exposure": 0.01})
        >>> subscription.receive().tolist()
        [[9, 9], [9, 9]]
        >>> frames.delete()
    """

    def __init__(self, sender: Sender, shape: Any, dtype: object, timeout: float | None) -> None:
        deadline, payload = deadline_after(timeout), _plan(shape, dtype)
        self._sender, self._timeout = sender, timeout
        with fork_lock:
            self._forks = _forks[0]
        self._file: MessageFile | None = None
        self._is_open, self._is_sent = True, False
        if payload.data_size <= INLINE_BYTES:
            sender.run(sender.succeed(sender.has_room, deadline))
            memory = aligned_copy(np.zeros(payload.data_size, np.uint8))
        else:
            end = FILE_HEADER_BYTES + payload.data_size
            file = sender.reuse_now(end) or sender.run(sender.take_file(end, deadline))
            self._file = file
            # It shares the file's lock. So if the loan is dropped, nobody reuses the file until
            # the last array over this mapping has gone.
            self._mapping = FileMapping(
                file.fd, file.size, shared=True, copy_on_write=sender.link.directory.copy_on_write
            )
            memory = self._mapping.array(writable=True)[FILE_HEADER_BYTES:end]
        self._tensor = open_message(payload.manifest, memory, sender.link.directory.copy_on_write)
        self._source = self._tensor.__tensorlib_part__()[0]

    @property
    def tensor(self) -> Value:
        """The `Tensor`, or the `Bundle` of them, to fill. It is writable until it is sent.

        It does not start as zeros: it may hold the bytes of an earlier message of this channel.
        """
        tensor: Value = self._tensor
        return tensor

    def send(self, metadata: Mapping[str, Any] | None = None) -> None:
        """Send it, waiting for room for up to the loan's `timeout`. A second call does nothing.

        From then on, writes to arrays that were taken from the loan no longer reach the message.
        If this process has forked since the loan began, a copy is sent.

        Args:
            metadata: JSON values to send with it.

        Raises:
            QueueFull: Another sender took the room. The loan stays open, and keeps its values.
            InvalidInput: The loan was aborted, or belongs to another process.
        """
        if self._is_sent:
            return
        if not self._is_open:
            raise InvalidInput("the loan was aborted; take another")
        sender, deadline = self._sender, deadline_after(self._timeout)
        manifest = self._source.header.manifest
        if metadata is not None:
            changed = msgspec.structs.replace(
                self._source.manifest, metadata=encode_metadata(metadata)
            )
            manifest = msgspec.msgpack.encode(changed)
        if not sender.has_room():
            sender.run(sender.succeed(sender.has_room, deadline))
        if self._file and len(manifest) <= INLINE_BYTES and self._detach(self._file):
            self._commit(self._file, manifest, deadline)
        else:
            sender.run(sender.send(self._tensor, metadata, deadline))
        self._is_sent = True
        self.abort()

    def _detach(self, file: MessageFile) -> bool:
        """Make this process's arrays private, unless a child has them too."""
        with fork_lock:
            if self._forks != _forks[0]:
                return False
            fd = open_held(self._sender, file.number)
            try:
                self._is_open = False
                self._mapping.replace(fd, shared=False)
            except (OSError, LimitExceeded):
                self._reopen(file)
                raise
            finally:
                os.close(fd)
        return True

    def _commit(self, file: MessageFile, manifest: bytes, deadline: float) -> None:
        sender, size = self._sender, len(self._source.memory)
        try:
            if not sender.commit_now(file.number, size, manifest):
                commit = partial(sender.commit, file.number, size, b"", manifest)
                sender.run(sender.succeed(commit, deadline))
        except Exception as error:
            # These come before the commit. Any other, as from a signal handler, may come after it.
            if isinstance(error, QueueFull | Busy) or getattr(error, "errno", None):
                self._reopen(file)
            raise
        sender.give_back(file)

    def _reopen(self, file: MessageFile) -> None:
        self._mapping.replace(file.fd, shared=True)
        self._is_open = True

    def abort(self) -> None:
        """Give it up. Arrays taken from it stay valid. It does nothing once the loan is sent."""
        self._is_open, self._file = False, None
        self._source.memory = self._source.memory.view()
        self._source.memory.setflags(write=False)

    def __enter__(self) -> Value:
        return self.tensor

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        try:
            if kind is None and self._is_open and self._sender.is_open:
                self.send()
        finally:
            self.abort()
