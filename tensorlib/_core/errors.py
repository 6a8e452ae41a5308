"""Every error is a TensorlibError and also the built-in exception that fits."""

import queue
from typing import Self


class TensorlibError(Exception):
    """The base of tensorlib's errors.

    Each of them is also the built-in exception that fits, so `except KeyError` catches `NotFound`.
    A bad index or axis raises `IndexError` or NumPy's `AxisError`, as it does for an array.
    """


class NotFound(TensorlibError, KeyError):
    """There is no such name or member, or the version that a handle names is gone.

    To wait for a name, give `Store.get` a `timeout`.
    """

    def __str__(self) -> str:
        # KeyError would show the message in quotes.
        return Exception.__str__(self)


class AlreadyExists(TensorlibError, FileExistsError):
    """The name is taken, and the call had `replace=False`. Nothing was changed."""


class VersionConflict(TensorlibError, RuntimeError):
    """The name is not at the version that `if_version` gave. Nothing was changed.

    `latest()` also raises it when a view does not fit the newest version. Get the name again.
    """


class StoreFull(TensorlibError, MemoryError):
    """The store has no room, even after evicting and spilling all that it may.

    Nothing was changed. The message says what takes up the room, and how to free some.
    """

    def __new__(cls, *args: object) -> Self:
        # Dask unpickles errors by calling this, and MemoryError's own refuses the class.
        return Exception.__new__(cls, *args)


class Busy(TensorlibError, TimeoutError):
    """Something else is in the way for now, so the same call may succeed later.

    For example, another process is still loading the name, or can still write to the draft.
    """


class ServiceUnavailable(TensorlibError, ConnectionError):
    """There is no store at that path, or the call needs a service and none answered in time.

    Tensors that a process already holds stay valid.
    """


class AccessDenied(TensorlibError, PermissionError):
    """This user may not read the store, or may not write to it.

    A service admits other users through `--read-group` and `--write-group`.
    """


class Damaged(TensorlibError, OSError):
    """Stored bytes fail their checks, or are in a format newer than this release.

    Put the value again, or upgrade tensorlib, as the message says.
    """


class InvalidInput(TensorlibError, ValueError):
    """An argument or a file is malformed, or the call does not apply to this object."""


class LimitExceeded(InvalidInput):
    """The input is past one of the stated limits, which the message names."""


class BadIndexText(InvalidInput, IndexError):
    """Text that does not spell a basic index."""


class UnsupportedType(TensorlibError, TypeError):
    """The value or its dtype cannot be stored or converted without changing it.

    The message says how to convert it.
    """


class CopyRequired(TensorlibError, BufferError, ValueError):
    """The result cannot share memory, and the call does not allow a copy.

    Leave out `copy=False`, or call `copy()` first.
    """


class QueueEmpty(TensorlibError, queue.Empty, TimeoutError):
    """No item of a queue, or message of a channel, arrived before the `timeout`."""


class QueueFull(TensorlibError, queue.Full, TimeoutError):
    """A queue or a channel stayed full until the `timeout`. Nothing was added."""


class EndOfStream(TensorlibError, EOFError):
    """The channel was finished, so it takes no more messages, and has no more to give.

    To start a new stream under its name, delete it and open it again.
    """
