"""Finding the object that a handle names, on this machine or another."""

import os
from functools import partial
from typing import Any, overload

from .._core import protocol
from .._core.control import DEFAULT_TIMEOUT, Connection
from .._core.directory import (
    check_default_owner,
    is_folder,
    read_description,
    resolve_path,
)
from .._core.errors import (
    InvalidInput,
    NotFound,
    ServiceUnavailable,
    UnsupportedType,
)
from .._core.handle import Handle, parse_handle, view_copy_id
from .._core.text import quoted
from .._value import Value
from .connection import Link, known_stores, link_to
from .opening import Attached, Kind, from_reply, of_kind, open_id


def find(
    handle: Handle, writable: bool, link: Link | None, copy_on_write: bool = True
) -> Attached | None:
    if link is not None:
        return open_id(link, handle, writable)
    # A container may have the store mounted at another path. Ids are unique everywhere.
    for path in dict.fromkeys((handle.store, *known_stores(), resolve_path(None))):
        if _is_store(path) and (
            source := open_id(link_to(path, DEFAULT_TIMEOUT, copy_on_write), handle, writable)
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
    source = find(handle, writable, link)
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
            partial(_fetch, here, handle)
        )
        return source.select(handle) if source.header.id == handle.id else source.root()
    raise ServiceUnavailable(
        f"the tensor is at {quoted(handle.origin)}, and this machine has no store to fetch it "
        "into; run `tensorlib serve --peer` with that URL"
    )


def _fetch(link: Link, handle: Handle, connection: Connection) -> Attached:
    connection.call(protocol.Fetch(str(handle)))
    return from_reply(link, connection)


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
    machine's service fetches a copy.

    Args:
        handle: A `Handle`, its text, or a descriptor from the HTTP interface.
        writable: Give a view whose writes every process sees. The value must have been put with
            `mutable=True`. A view of an open draft is always writable.
        kind: The class of the result, if you know what to expect. It is checked, and type checkers
            then know the exact type of the result.

    Returns:
        A `Tensor` or a `Bundle`, read-only unless `writable` is set. It stays valid for as long
            as anything refers to it.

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
    return of_kind(attach_in(None, handle, writable), kind)
