"""Every error is a TensorlibError and also the built-in exception that fits."""

import queue
from typing import Self


class TensorlibError(Exception):
    """The base of all errors that tensorlib raises."""


class NotFound(TensorlibError, KeyError):
    """No such name, member or version."""

    def __str__(self) -> str:
        # KeyError would show the message in quotes.
        return Exception.__str__(self)


class AlreadyExists(TensorlibError, FileExistsError):
    """The name is taken and replacing it was not allowed."""


class VersionConflict(TensorlibError, RuntimeError):
    """The name is not at the version that the caller expected."""


class StoreFull(TensorlibError, MemoryError):
    """The store has no room, even after reclaiming all that it may."""

    def __new__(cls, *args: object) -> Self:
        # Dask unpickles errors by calling this, and MemoryError's own refuses the class.
        return Exception.__new__(cls, *args)


class Busy(TensorlibError, TimeoutError):
    """Something else is in the way for now; the same call may succeed later."""


class ServiceUnavailable(TensorlibError, ConnectionError):
    """The call needs a service, and none answers."""


class AccessDenied(TensorlibError, PermissionError):
    """This user may not do that in this store."""


class Damaged(TensorlibError, OSError):
    """Stored bytes fail their checks, or are in a format newer than this release."""


class InvalidInput(TensorlibError, ValueError):
    """An argument or a file is malformed."""


class LimitExceeded(InvalidInput):
    """The input is past one of the stated limits."""


class BadIndexText(InvalidInput, IndexError):
    """Text that does not spell a basic index."""


class UnsupportedType(TensorlibError, TypeError):
    """The value or dtype has no faithful form on the other side."""


class CopyRequired(TensorlibError, BufferError, ValueError):
    """The result cannot share memory, and copying was not allowed."""


class QueueEmpty(TensorlibError, queue.Empty, TimeoutError):
    """No item arrived in time."""


class QueueFull(TensorlibError, queue.Full, TimeoutError):
    """No place in the queue came free in time."""
