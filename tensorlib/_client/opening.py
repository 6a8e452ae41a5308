"""Opening stored objects, by name or by handle, and what their tensors can do afterwards."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from .._bundle import Bundle
from .._column import Column
from .._core import protocol
from .._core.bases import BaseGone
from .._core.control import Connection
from .._core.directory import (
    file_name,
    has_expired,
    is_at,
    is_folder,
)
from .._core.dtype import Array
from .._core.errors import (
    Damaged,
    InvalidInput,
    NotFound,
    ServiceUnavailable,
    TensorlibError,
    UnsupportedType,
    VersionConflict,
)
from .._core.handle import Handle, Place
from .._core.manifest import decode_manifest
from .._core.nodes import BundleNode, ColumnNode, PickledNode, TensorNode, counterpart, root
from .._core.objectfile import (
    CACHED,
    DRAFT_MODE,
    EVICTABLE,
    MUTABLE,
    SPILLED,
    Header,
    parse_header,
    read_draft,
    read_header,
)
from .._core.payload import Payload
from .._core.text import quoted
from .._pickled import Pickled
from .._source import Sourced
from .._stored import Stored
from .._tensor import Tensor
from .connection import Link

Kind = TypeVar("Kind", bound=Tensor | Bundle | Column | Pickled)
Made = TypeVar("Made", bound="Opened")
_KINDS: dict[type, type] = {
    TensorNode: Tensor,
    BundleNode: Bundle,
    ColumnNode: Column,
    PickledNode: Pickled,
}


class _Later:
    """An attribute that is worked out on first use. `cached_property` would take a lock."""

    def __init__(self, work_out: Callable[[Any], Any]) -> None:
        self._work_out = work_out

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, source: object, owner: type) -> Any:
        if source is None:
            return self
        setattr(source, self._name, value := self._work_out(source))
        return value


_later: Callable[[Callable[[Any], Any]], Any] = _Later


class Opened(Stored):
    """An object that knows its store, so it can find newer versions.

    `_c/reads.c` makes these with only their slots set, as most are read and never asked for more.
    """

    __slots__ = ("inode", "link", "memory", "packed", "sole")
    inode: int
    link: Link
    packed: bytes  # its header
    sole: Array | None  # its values, if it is one tensor

    directory = _later(lambda self: self.link.directory)
    header = _later(lambda self: parse_header(self.packed, sys.maxsize))
    manifest = _later(lambda self: self.header.decode())
    mapping = _later(lambda self: self.memory.base)
    start = _later(lambda self: self.header.data_start)

    def __init__(
        self, link: Link, fd: int, header: Header, found: os.stat_result, writable: bool = False
    ) -> None:
        raise NotImplementedError

    @property
    def is_shared(self) -> bool:
        """Whether writes to it reach the store."""
        return self.memory.flags.writeable

    def is_current(self) -> bool:
        raise NotImplementedError

    def latest(self, value: Sourced) -> Any:
        if self.is_current() or not self.header.version or self.name is None:
            return value
        if self.header.flags & CACHED:
            raise has_no_versions(self.name)
        newest = open_name(self.link, self.name, self.is_shared, None, type(self))
        if newest is None:
            raise not_found(self.link, self.name)
        if newest.header.id == self.header.id:
            return value
        node = counterpart(self.node_at(value.__tensorlib_part__()[1]), newest.manifest)
        if node is None:
            raise VersionConflict(
                f"version {newest.version} of {quoted(self.name)} has another shape, order or "
                "members, so this view does not carry over; get the name again"
            )
        return newest.value(node)


class Attached(Opened):
    """A mapped object, whose values pickle as handles."""

    __slots__ = ()
    path = _later(lambda self: self.directory.path_of(self.header.name))

    def __init__(
        self, link: Link, fd: int, header: Header, found: os.stat_result, writable: bool = False
    ) -> None:
        open_base = partial(_open_base, link) if writable else None
        Stored.__init__(self, link.directory, fd, header, found.st_size, writable, open_base)
        self.link = link
        self.inode = found.st_ino

    def is_current(self) -> bool:
        # While the file is mapped, no other file can have its inode number.
        is_there = self.mapping is not None and is_at(self.inode, self.path)
        return is_there and not has_expired(self.header)

    def load_again(self, place: Place) -> Any:
        again = open_id(self.link, self.whole(), False)
        return again and again.load(place)

    def reduce(self, value: Sourced) -> tuple[Any, ...] | None:
        if self.mapping is None and not isinstance(value, Bundle):
            return None  # read, not mapped: nothing holds the file
        from .pickling import reduce_value  # which imports this module

        return reduce_value(value)

    def __reduce__(self) -> tuple[Any, ...]:
        from .pickling import reduce_source

        return reduce_source(self)


def _open_base(link: Link, oid: str) -> int:
    def exchange(connection: Connection) -> int:
        connection.call(protocol.OpenWritable(oid))
        return os.dup(connection.fd())

    return link.run(exchange)


def has_no_versions(name: str) -> InvalidInput:
    return InvalidInput(
        f"{quoted(name)} is a copy from another machine, which alone knows its versions; "
        "use Store.pull, or attach a new handle"
    )


def of_kind(value: Any, kind: object, remedy: str = "") -> Any:
    """The value, once it is seen to be of the kind that the caller expects, if any."""
    if kind is None or type(value) is kind:
        return value
    raise _wrong_kind(quoted(value.name) if value.name else "the value", type(value), kind, remedy)


def check_kind(payload: Payload, kind: object) -> None:
    """Likewise for a value that is not stored yet."""
    if kind is not None:
        found = _KINDS[type(root(decode_manifest(payload.manifest, payload.data_size)))]
        if found is not kind:
            raise _wrong_kind("the loaded value", found, kind, "it was not stored; ")


def _wrong_kind(what: str, found: type, kind: object, remedy: str) -> TensorlibError:
    if not isinstance(kind, type) or kind not in _KINDS.values():
        names = " or ".join(f"tensorlib.{each.__name__}" for each in _KINDS.values())
        return InvalidInput(f"kind must be {names}, not {quoted(kind)}")
    return UnsupportedType(
        f"{what} is a {found.__name__}, not a {kind.__name__}; "
        f"{remedy}pass kind={found.__name__}, or leave it out"
    )


def not_found(link: Link, name: str, waited: float | None = 0) -> TensorlibError:
    path = link.directory.path
    if not is_folder(link.directory.names):
        return ServiceUnavailable(f"the store {quoted(path)} is gone, with its tensors")
    hint = f"after {waited:g} s" if waited else "(pass timeout= to wait for it)"
    return NotFound(f"no tensor is named {quoted(name)} in {quoted(path)} {hint}")


def open_name(
    link: Link,
    name: str,
    writable: bool = False,
    timeout: float | None = None,
    make: type[Opened] = Attached,
) -> Opened | None:
    """The current version of a name, if there is one.

    A timeout above 0 replaces the client's, in case the service is needed and does not answer.
    """
    path = link.directory.names + file_name(name)
    while opened := link.directory.open(path, timeout):
        fd, header, found = opened
        try:
            if header is None:
                raise Damaged(f"the header of {quoted(name)} was erased; put it again")
            if header.expires and has_expired(header):
                return None
            if not (writable or header.flags & SPILLED):
                return make(link, fd, header, found)
            with suppress(NotFound):  # replaced or deleted meanwhile: look again
                return _open_by_service(link, header, writable, make, timeout)
            if is_at(found.st_ino, path):
                return None
        except BaseGone:
            if is_at(found.st_ino, path):
                raise Damaged(
                    f"{quoted(name)} is a link to an object whose file was removed; put it again"
                ) from None
        finally:
            os.close(fd)
    return None


def sealed_header(fd: int, found: os.stat_result) -> Header:
    header = read_header(fd, found.st_size)
    if header is None:
        raise Damaged("the service handed over an object that is not sealed")
    return header


def from_reply(link: Link, connection: Connection, writable: bool = False) -> Attached:
    """Map the sealed object whose descriptor came with the last reply."""
    fd = connection.fd()
    found = os.fstat(fd)
    return Attached(link, fd, sealed_header(fd, found), found, writable)


def _open_by_service(
    link: Link, header: Header, writable: bool, make: type[Made], timeout: float | None = None
) -> Made:
    if writable and not header.flags & MUTABLE:
        raise InvalidInput(
            f"{quoted(header.name.decode(errors='replace') or header.id)} is immutable; "
            "put it with mutable=True, or write to a .copy()"
        )
    request = (protocol.OpenWritable if writable else protocol.Restore)(header.id)
    deadline = time.monotonic() + timeout if timeout else None

    def exchange(connection: Connection) -> Made:
        connection.call(request, deadline=deadline)
        found = os.fstat(fd := connection.fd())
        return make(link, fd, sealed_header(fd, found), found, writable)

    return link.run(exchange, deadline)


def _open_draft(link: Link, handle: Handle) -> Attached:
    def exchange(connection: Connection) -> Attached:
        connection.call(protocol.OpenDraft(handle.id))
        fd = connection.fd()
        found = os.fstat(fd)
        return Attached(link, fd, read_draft(fd, handle.id, found.st_size), found, writable=True)

    return link.run(exchange)


def _may_be_draft(path: bytes) -> bool:
    try:
        return os.stat(path).st_mode & 0o777 == DRAFT_MODE
    except FileNotFoundError:
        return False


def open_id(link: Link, handle: Handle, writable: bool) -> Attached | None:
    """The object that a handle names, if this store has it."""
    directory, entry = link.directory, handle.id.encode()
    if not handle.version and _may_be_draft(directory.objects + entry):
        with suppress(NotFound):  # sealed meanwhile
            return _open_draft(link, handle)
    # A spill or a restore may move it between two looks.
    for folder in (directory.objects, directory.stubs, directory.objects):
        opened = directory.open(folder + entry)
        if opened is None:
            continue
        fd, header, found = opened
        try:
            if header is None or header.id != handle.id:
                return None
            if writable or header.flags & SPILLED:
                return _open_by_service(link, header, writable, Attached)
            if header.flags & (EVICTABLE | CACHED) == EVICTABLE:
                directory.mark_read(header.name)
            return Attached(link, fd, header, found)
        except BaseGone:
            return None
        finally:
            os.close(fd)
    return None
