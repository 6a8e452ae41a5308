"""Opening stored objects, by name or by handle, and what their tensors can do afterwards."""

import os
import time
from contextlib import suppress
from typing import Any

from .._bundle import Bundle, make_bundle
from .._core import protocol
from .._core.directory import (
    check_default_owner,
    has_expired,
    is_at,
    is_folder,
    read_description,
    resolve_path,
)
from .._core.dtype import numpy_dtype
from .._core.errors import (
    Damaged,
    InvalidInput,
    NotFound,
    ServiceUnavailable,
    TensorlibError,
    UnsupportedType,
    VersionConflict,
)
from .._core.handle import Handle, parse_handle, view_copy_id
from .._core.layout import Layout, fields
from .._core.manifest import descend, members
from .._core.objectfile import (
    CACHED,
    DRAFT_MODE,
    EVICTABLE,
    MUTABLE,
    SPILLED,
    Header,
    read_draft,
    read_header,
)
from .._core.text import file_name, quoted
from .._stored import Stored, narrow
from .._tensor import Source, Tensor, make_tensor
from .connection import PATIENCE, Connection
from .link import Link, known_stores, link_to


class Attached(Stored):
    """A mapped object that knows its store, so it can find newer versions and be pickled."""

    __slots__ = ("inode", "link", "path")

    def __init__(
        self, link: Link, fd: int, header: Header, found: os.stat_result, writable: bool = False
    ) -> None:
        Stored.__init__(self, link.directory, fd, header, found.st_size, writable)
        self.link = link
        self.inode = found.st_ino
        self.path = link.directory.path_of(header.name)

    def root(self) -> Any:
        return self.value(self.manifest.tree)

    def is_current(self) -> bool:
        # While the file is mapped, no other file can have its inode number.
        return is_at(self.inode, self.path) and not has_expired(self.header)

    def latest(self, value: Any) -> Any:
        if (self.mapping is not None and self.is_current()) or not self.header.version:
            return value
        if self.name is None:
            return value
        if self.header.flags & CACHED:
            raise InvalidInput(
                f"{quoted(self.name)} is a copy from another machine, which alone knows its "
                "versions; use Store.pull, or attach a new handle"
            )
        newest = open_name(self.link, self.name, self.memory.flags.writeable)
        if newest is None:
            raise not_found(self.link, self.name)
        return value if newest.header.id == self.header.id else self._same_part(value, newest)

    def _same_part(self, value: Any, newest: "Attached") -> Any:
        if isinstance(value, Bundle):
            paths, is_view = [value._path], False
        else:
            paths = [path for path, at in members(self.manifest.tree) if at == value._member]
            is_view = value.layout != self.manifest.entries[value._member].layout
        path, node = paths[0], descend(newest.manifest.tree, paths[0])
        # A tied tensor does not know by which of its keys it was taken.
        still_tied = all(descend(newest.manifest.tree, other) == node for other in paths[1:])
        same_kind = type(node) is (dict if isinstance(value, Bundle) else int)
        if not (path or is_view) or (same_kind and still_tied):
            part = newest.value(node, path)
            if not is_view:
                return part
            if part.layout == self.manifest.entries[value._member].layout:
                return make_tensor(newest, node, part._start, part.dtype, value.layout)
        raise VersionConflict(
            f"version {newest.version} of {quoted(self.name)} has another shape, order or "
            "members, so this view does not carry over; get the name again"
        )

    def reduce(self, value: Any) -> tuple[Any, ...]:
        if self.mapping is None and isinstance(value, Tensor):
            return Source.reduce(self, value)  # read, not mapped: nothing holds the file
        return _reduce(self, value)

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle calls this once for all the views in one pickle, so they share one mapping.
        token = None
        writable = self.memory.flags.writeable
        if self.header.version and not (self.header.name and self.is_current()):
            token = os.urandom(16)
            with suppress(ServiceUnavailable, NotFound):  # a stopped service frees nothing
                self.link.call_if_up(protocol.Pin(self.header.id, token))
        # Left out by default, so that workers of release 1 can unpickle it.
        read_only = () if self.directory.copy_on_write else (False,)
        return _unpickle_source, (str(self.whole()), writable, token, *read_only)


class Deferred(Source):
    """An unpickled object that could not be attached. First use tries again, and raises."""

    __slots__ = ("whole", "writable")

    def __init__(self, whole: Handle, writable: bool) -> None:
        super().__init__(None)
        self.whole = whole
        self.writable = writable

    @property
    def name(self) -> str | None:
        return self.whole.name

    @property
    def version(self) -> int | None:
        return self.whole.version or None

    @property
    def metadata(self) -> dict[str, Any]:
        return dict(attach(self.whole).metadata)

    def handle(self, value: Any) -> Handle:
        return narrow(self.whole, value, None)

    def load(self, value: Any) -> Any:
        return attach(self.handle(value), writable=self.writable and bool(self.whole.version))

    def latest(self, value: Any) -> Any:
        return self.load(value).latest()

    def reduce(self, value: Any) -> tuple[Any, ...]:
        return _reduce(self, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_source, (str(self.whole), self.writable, None)


def _reduce(source: Source, value: Any) -> tuple[Any, ...]:
    if isinstance(value, Bundle):
        return make_bundle, (source, value._path)
    return _unpickle_tensor, (source, value._member, value.dtype.name, *fields(value.layout))


def _unpickle_source(
    text: str, writable: bool, token: bytes | None, copy_on_write: bool = True
) -> Source:
    # An error here would kill a pool's result thread and hang its caller.
    whole = parse_handle(text)
    try:
        source = _find(whole, writable and bool(whole.version), None, copy_on_write)
    except (TensorlibError, OSError):
        source = None
    if source is None:
        return Deferred(whole, writable)
    if token is not None:
        with suppress(TensorlibError, OSError):
            source.link.call_if_up(protocol.Unpin(whole.id, token))
    return source


def _unpickle_tensor(source: Source, member: int, dtype: str, *view: Any) -> Any:
    if isinstance(source, Attached):
        return source.select(Handle("", "", None, 0, None, (), member, view))
    return make_tensor(source, member, 0, numpy_dtype(dtype), Layout(*view))


def not_found(link: Link, name: str, waited: float | None = 0) -> TensorlibError:
    path = link.directory.path
    if not is_folder(link.directory.names):
        return ServiceUnavailable(f"the store {quoted(path)} is gone, with its tensors")
    hint = f"after {waited:g} s" if waited else "(pass timeout= to wait for it)"
    return NotFound(f"no tensor is named {quoted(name)} in {quoted(path)} {hint}")


def open_name(
    link: Link, name: str, writable: bool = False, timeout: float | None = None
) -> Attached | None:
    """The current version of a name, if there is one.

    A timeout above 0 replaces the client's, in case the service is needed and is stopped.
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
                return Attached(link, fd, header, found)
            with suppress(NotFound):  # replaced or deleted meanwhile: look again
                return _open_by_service(link, header, writable, timeout)
            if is_at(found.st_ino, path):
                return None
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
    link: Link, header: Header, writable: bool, timeout: float | None = None
) -> Attached:
    if writable and not header.flags & MUTABLE:
        raise InvalidInput(
            f"{quoted(header.name.decode(errors='replace') or header.id)} is immutable; "
            "put it with mutable=True, or write to a .copy()"
        )
    request = (protocol.OpenWritable if writable else protocol.Restore)(header.id)
    deadline = time.monotonic() + timeout if timeout else None

    def exchange(connection: Connection) -> Attached:
        connection.call(request, None, deadline)
        return from_reply(link, connection, writable)

    return link.run(exchange)


def _open_draft(link: Link, handle: Handle) -> Attached:
    def exchange(connection: Connection) -> Attached:
        connection.call(protocol.OpenDraft(handle.id), None)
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
                return _open_by_service(link, header, writable)
            if header.flags & (EVICTABLE | CACHED) == EVICTABLE:
                directory.mark_read(header.name)
            return Attached(link, fd, header, found)
        finally:
            os.close(fd)
    return None


def _find(
    handle: Handle, writable: bool, link: Link | None, copy_on_write: bool = True
) -> Attached | None:
    if link is not None:
        return open_id(link, handle, writable)
    # A container may have the store mounted at another path. Ids are unique everywhere.
    for path in dict.fromkeys((handle.store, *known_stores(), resolve_path(None))):
        if _is_store(path) and (
            source := open_id(link_to(path, PATIENCE, copy_on_write), handle, writable)
        ):
            return source
    return None


def _is_store(path: str) -> bool:
    if not (os.path.isabs(path) and is_folder(path)):
        return False
    check_default_owner(path)
    return read_description(path) is not None


def as_handle(reference: object) -> Handle:
    if isinstance(reference, dict) and "handle" in reference:
        reference = reference["handle"]
    if isinstance(reference, Handle):
        reference = str(reference)  # checks one that was built by hand
    if not isinstance(reference, str):
        raise UnsupportedType(
            f"attach takes a Handle, its text or an HTTP descriptor, not {type(reference).__name__}"
        )
    return parse_handle(reference)


def attach_in(link: Link | None, reference: object, writable: bool) -> Any:
    handle = as_handle(reference)
    source = _find(handle, writable, link)
    if source is not None:
        return source.select(handle)
    if handle.origin is not None:
        return _from_origin(link, handle, writable)
    if link is None and not is_folder(handle.store):
        raise NotFound(
            f"the tensor is in the store {quoted(handle.store)}, which does not exist here; "
            "mount that volume, and set TENSORLIB_STORE if its path differs"
        )
    raise _gone(handle)


def _gone(handle: Handle) -> NotFound:
    return NotFound(
        f"version {handle.version} of {quoted(handle.name or handle.id)} is gone: it was deleted, "
        "replaced or let go, and nothing held it; get the name for its current version"
    )


def _from_origin(link: Link | None, handle: Handle, writable: bool) -> Any:
    """Have this machine's service fetch the object, or just the view, from its origin."""
    paths = (resolve_path(None), *reversed(known_stores()), handle.store)
    for here in [link] if link else map(link_to, filter(_is_store, paths)):
        if here.directory.origin() == handle.origin:
            raise _gone(handle)
        if writable or not handle.version:
            raise InvalidInput(
                "mutable tensors and drafts cannot be used from another machine; "
                "seal or put an immutable version"
            )
        source = open_id(here, Handle("", view_copy_id(handle), None, 1), False) or here.run(
            lambda connection, here=here: _fetch(here, connection, handle)  # type: ignore[misc]
        )
        return source.select(handle) if source.header.id == handle.id else source.root()
    raise ServiceUnavailable(
        f"the tensor is at {quoted(handle.origin)}, and this machine has no store to fetch it "
        "into; run `tensorlib serve --peer` with that URL"
    )


def _fetch(link: Link, connection: Connection, handle: Handle) -> Attached:
    connection.call(protocol.Fetch(str(handle)), None)
    return from_reply(link, connection)


def attach(handle: Handle | str | dict[str, Any], *, writable: bool = False) -> Any:
    """The Tensor or Bundle that a handle, its text or an HTTP descriptor names.

    It works while that version is current or held by any process, and needs no service.
    """
    return attach_in(None, handle, writable)
