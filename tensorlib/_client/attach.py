"""Finding the object that a handle names, on this machine or another."""

import os
from typing import Any, overload

from msgspec.structs import astuple

from .._core import protocol
from .._core.control import DEFAULT_TIMEOUT, Connection
from .._core.directory import (
    check_default_owner,
    is_folder,
    own_default_path,
    read_description,
    resolve_path,
)
from .._core.errors import (
    InvalidInput,
    NotFound,
    ServiceUnavailable,
    UnsupportedType,
)
from .._core.handle import Handle, Place, checked, narrow, parse_handle, place_of
from .._core.native import native
from .._core.parts import Wanted
from .._core.text import quoted
from .._value import Value
from .connection import Link, known_stores, link_to, proven
from .opening import Attached, Kind, from_reply, of_kind, open_id


def find_quickly(handle: Handle, link: Link | None = None) -> Attached | None:
    """The usual case of `find`, if there is the extension."""
    if not native or not handle.version:  # a draft's file may have no pages yet
        return None
    known = (link, None) if link else proven.get(handle.store)
    source: Attached | None = known and native.open_id(known[0], handle.id, known[1])
    return source


def find(
    handle: Handle, writable: bool, link: Link | None, copy_on_write: bool = True
) -> Attached | None:
    if link is not None:
        return open_id(link, handle, writable)
    if copy_on_write and (known := proven.get(handle.store)):
        check_default_owner(handle.store)
        if source := open_id(known[0], handle, writable):
            return source
    # A container may have the store mounted at another path. Ids are unique everywhere.
    for path in dict.fromkeys((handle.store, *known_stores(), resolve_path(None))):
        if _is_store(path) and (
            source := open_id(link_to(path, DEFAULT_TIMEOUT, copy_on_write), handle, writable)
        ):
            # Anyone could make the default directory anew, but not with this user's files in it.
            proven[path] = source.link, os.geteuid() if path == own_default_path() else None
            return source
    return None


def _is_store(path: str) -> bool:
    if not (os.path.isabs(path) and is_folder(path)):
        return False
    check_default_owner(path)
    return read_description(path) is not None


def as_handle(reference: object) -> Handle:
    if type(reference) is Handle:  # at a fraction of the cost of isinstance
        return checked(reference)
    if isinstance(reference, dict) and "handle" in reference:
        reference = reference["handle"]
    if isinstance(reference, Handle):
        return checked(reference)
    if not isinstance(reference, str):
        raise UnsupportedType(
            f"attach takes a Handle, its text or an HTTP descriptor, not {type(reference).__name__}"
        )
    return parse_handle(reference)


def attach_in(link: Link | None, reference: object, writable: bool) -> Any:
    handle = as_handle(reference)
    source = None if writable else find_quickly(handle, link)
    if source and (tensor := native.load(source, *astuple(handle)[5:])) is not None:
        return tensor
    source = source or find(handle, writable, link)
    if source is not None:
        return source.select(handle)
    from .deferred import Deferred  # which imports this module

    return Deferred(narrow(handle, Place()), writable, link).attach(place_of(handle))


def receiver(link: Link | None, handle: Handle, writable: bool) -> Link:
    """The store that fetches an object which this machine lacks. Raises if none can."""
    if handle.origin is None:
        if link is None and not is_folder(handle.store):
            raise NotFound(
                f"the tensor is in the store {quoted(handle.store)}, which does not exist here; "
                "mount that volume, and set TENSORLIB_STORE if its path differs"
            )
        raise _gone(handle)
    paths = (resolve_path(None), *reversed(known_stores()), handle.store)
    for here in [link] if link else map(link_to, filter(_is_store, paths)):
        if here.directory.origin() == handle.origin:
            raise _gone(handle)
        if writable or not handle.version:
            raise InvalidInput(
                "mutable tensors and drafts cannot be used from another machine; "
                "seal or put an immutable version"
            )
        return here
    raise ServiceUnavailable(
        f"the tensor is at {quoted(handle.origin)}, and this machine has no store to fetch it "
        "into; run `tensorlib serve --peer` with that URL"
    )


def _gone(handle: Handle) -> NotFound:
    return NotFound(
        f"version {handle.version} of {quoted(handle.name or handle.id)} is gone: it was deleted, "
        "replaced or let go, and nothing held it; get the name for its current version"
    )


def open_copy(here: Link, oid: str) -> Attached | None:
    return open_id(here, Handle("", oid, None, 1), False)


def _in_part(source: Attached, handle: Handle) -> Any:
    """A part is just what was asked for, except that a dict comes with all of its link."""
    return source.select(handle) if type(source.manifest.tree) is dict else source.root()


def copy_in(here: Link, handle: Handle) -> Any:
    """What a handle names, if a store has a copy of that part or of its member; else None."""
    if source := open_copy(here, Wanted(handle).part_id):
        return _in_part(source, handle)
    place = place_of(handle)
    member = Wanted(narrow(handle, place._replace(view=None)))
    if place.view is not None and (source := open_copy(here, member.part_id)):
        return source.load(Place((), None if place.member is None else 0, place.view))
    return None


def fetch(here: Link, wanted: Wanted, via: str | None = None) -> Attached:
    """A copy that answers a request. The store's service fetches one if it has none."""

    def exchange(connection: Connection) -> Attached:
        connection.call(protocol.Fetch(str(wanted.handle), wanted.rows, wanted.outline, via))
        return from_reply(here, connection)

    return open_copy(here, wanted.ids()[-1]) or here.run(exchange)


def part_of(source: Attached, wanted: Wanted) -> Any:
    """What was asked for, from the copy that came."""
    if source.header.id == wanted.part_id:
        return _in_part(source, wanted.handle)
    value = source.select(wanted.handle) if source.header.id == wanted.handle.id else source.root()
    return value.take(wanted.rows) if wanted.rows else value


@overload
def attach(
    handle: Handle | str | dict[str, Any], *, writable: bool = False, kind: None = None
) -> Value: ...
@overload
def attach(
    handle: Handle | str | dict[str, Any], *, writable: bool = False, kind: type[Kind]
) -> Kind: ...
def attach(
    handle: Handle | str | dict[str, Any], *, writable: bool = False, kind: Any = None
) -> Any:
    """Open the version, or the view of it, that a handle names, with no copy.

    It works while that version is current or held by any process, and needs no service for an
    ordinary read. It looks in the handle's store, then in the stores that this process has
    connected to, and then in the default store. If the handle comes from another machine, this
    machine's service fetches a copy. A large bundle that has columns is fetched in parts, as they
    are read, so its origin must keep it until then.

    Args:
        handle: A `Handle`, its text, or a descriptor from the HTTP interface.
        writable: Give a view whose writes every process sees. The value must have been put with
            `mutable=True`. A view of an open draft is always writable.
        kind: The class of the result, if you know what to expect. It is checked, and type checkers
            then know the exact type of the result.

    Returns:
        A `Tensor`, `Bundle`, `Column` or `Pickled`, read-only unless `writable` is set. It stays
            valid for as long as anything refers to it.

    Raises:
        NotFound: That version is gone, or its store is not mounted here.
        InvalidInput: The text is not a handle, or `writable` is set and the value is immutable.
        UnsupportedType: The value is not of the given `kind`.
        ServiceUnavailable: A service is needed, and none answers.

    Example:
        >>> handle = store.put("emb", np.zeros((4000, 64), "float32"))
        >>> text = str(store.get("emb")[1000:2000, ::2].handle)  # to send to another process
        >>> tl.attach(text, kind=tl.Tensor).shape
        (1000, 32)
    """
    value = attach_in(None, handle, writable)
    return value if kind is None else of_kind(value, kind)
