"""A handle: the plain value that names one version, or one view of it."""

import binascii
from typing import Annotated, NamedTuple, TypeAlias

import msgspec

from . import limits
from .errors import InvalidInput
from .text import quoted

ObjectId = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]
Count = Annotated[int, msgspec.Meta(ge=0)]
Path: TypeAlias = tuple[str | int, ...]
View: TypeAlias = tuple[tuple[int, ...], tuple[int, ...], int]  # shape, strides and offset

_PREFIX = "tl1."
_TO_URL = bytes.maketrans(b"+/", b"-_")
_FROM_URL = bytes.maketrans(b"-_", b"+/")


class Place(NamedTuple):
    """The part of an object that a handle names. The default is all of it."""

    path: Path = ()  # the keys that lead from a bundle's root to a dict in it
    member: int | None = None  # a tensor's position in the object's table
    view: View | None = None


class Handle(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """A small value that names one version of a stored tensor or bundle, or a view of it.

    Handles come from `Store.put` and from the `handle` of a tensor or a bundle. Send one to another
    process, as a pickle or as `str(handle)`, which is safe in a URL and in a shell; `attach` takes
    either. A handle is immutable and hashable, and keeps nothing alive. It can be attached while
    its version is current or held by some process, and may raise `NotFound` after that.

    Attributes:
        store: The directory of the store, as the process that made the handle sees it.
        id: The 32 hexadecimal digits that identify this version among all stores.
        name: The name that it was put under, or `None` if it has none.
        version: Its version number, which is 0 for an open draft.
        origin: The URL from which other machines can fetch it, if its service advertises one.

    Example:
        >>> _ = store.put("grid", np.arange(6).reshape(2, 3))
        >>> text = str(store.get("grid")[1].handle)
        >>> tl.attach(text).tolist()
        [3, 4, 5]
    """

    store: str
    id: ObjectId
    name: str | None
    version: Count
    origin: str | None = None
    # The fields of Place.
    _path: Path = ()
    _member: Count | None = None
    _view: View | None = None

    def __str__(self) -> str:
        text = binascii.b2a_base64(msgspec.msgpack.encode(self), newline=False)
        return _PREFIX + text.translate(_TO_URL, b"=").decode()

    def __repr__(self) -> str:
        part = ", a part" if self._path or self._view else ""
        return f"<Handle of {self.name or self.id!r}, version {self.version}{part}>"


def place_of(handle: Handle) -> Place:
    return tuple.__new__(Place, msgspec.structs.astuple(handle)[5:])


def narrow(whole: Handle, place: Place) -> Handle:
    """The handle of a part of the object that `whole` names."""
    return Handle(whole.store, whole.id, whole.name, whole.version, whole.origin, *place)


_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(Handle).decode


def checked(handle: Handle) -> Handle:
    """One that was built by hand may hold anything."""
    packed = _encode(handle)
    if len(packed) < limits.HANDLE_CHARS // 2:
        try:
            return _decode(packed)
        except (ValueError, msgspec.DecodeError):
            pass
    return parse_handle(str(handle))  # which says what is wrong


def parse_handle(text: str) -> Handle:
    text = text.strip()
    try:
        if not text.startswith(_PREFIX) or len(text) > limits.HANDLE_CHARS:
            raise ValueError
        body = text.removeprefix(_PREFIX).encode("ascii").translate(_FROM_URL)
        packed = binascii.a2b_base64(body + b"=" * (-len(body) % 4), strict_mode=True)
        return _decode(packed)
    except (ValueError, msgspec.DecodeError, RecursionError):
        raise InvalidInput(
            f"{quoted(text, 60)} is not a handle; pass str(tensor.handle) whole, "
            "or use Store.get for a name"
        ) from None
