"""The control protocol: one request and one reply at a time on a SOCK_SEQPACKET socket.

A request is the protocol's version in one byte, then a tagged MessagePack array. A reply is a
status byte, then MessagePack, and may carry descriptors. Fields are only ever appended, and a
service ignores those that it does not know.
"""

from functools import cache
from typing import Annotated, Any, Literal

import msgspec

from . import errors
from .handle import Count, ObjectId
from .limits import HEADER_BYTES, KIB

VERSION = b"\x01"
OK = b"\x00"
FAILED = b"\x01"
MESSAGE_BYTES = 128 * KIB
PAGE_ITEMS = 256  # names or events in one reply

# Random, and the same on every retry, so that a request takes effect once.
Token = Annotated[bytes, msgspec.Meta(min_length=16, max_length=16)]
NO_TOKEN = bytes(16)
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e10)]
Size = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
ManifestSize = Annotated[int, msgspec.Meta(ge=1, le=HEADER_BYTES)]


class _Message(msgspec.Struct, array_like=True, gc=False):
    pass


class Target(_Message):
    """Where an object goes at seal, and with which options. With no name or queue it is shared."""

    name: str | None = None
    replace: bool = True
    if_version: Count | None = None
    ttl: Seconds | None = None
    evictable: bool = False
    mutable: bool = False
    hold: bool = False  # reply with a read-only descriptor
    queue: str | None = None
    timeout: Seconds | None = None  # for a place in the queue


class Request(_Message):
    pass


class Put(Request, tag=1):
    """Store a small object. ``body`` is all that follows the name in its file."""

    token: Token
    target: Target
    manifest_size: ManifestSize
    data_size: Size
    body: bytes


class Create(Request, tag=2):
    """Reserve a file. A draft's is zeroed, and comes with a read-only descriptor too."""

    token: Token
    target: Target
    manifest_size: ManifestSize
    data_size: Size
    draft: bool = False


class Seal(Request, tag=3):
    token: Token
    target: Target
    id: ObjectId
    draft: bool = False


class Abort(Request, tag=4):
    id: ObjectId


class Delete(Request, tag=5):
    token: Token
    name: str
    if_version: Count | None = None


class Wait(Request, tag=6):
    """Reply when the name exists, or when the time is up."""

    name: str
    timeout: Seconds | None


class OpenWritable(Request, tag=7):
    """A writable descriptor of a mutable object."""

    id: ObjectId


class Restore(Request, tag=8):
    """Bring a spilled object back, and reply with a descriptor that holds it."""

    id: ObjectId


class Pin(Request, tag=9):
    """Keep an object that has no name for the grace time, or until the token is unpinned."""

    id: ObjectId
    token: Token


class Unpin(Request, tag=10):
    id: ObjectId
    token: Token


class Lock(Request, tag=11):
    """Wait for the lock that lets one client load a name. The lock ends with the connection."""

    name: str
    timeout: Seconds | None


class Events(Request, tag=12):
    """Wait for changes after a cursor. With no cursor, reply at once with the present one."""

    prefix: str
    cursor: str | None
    timeout: Seconds | None


class List(Request, tag=13):
    prefix: str
    after: str


class IsHeld(Request, tag=14):
    id: ObjectId


class GetStats(Request, tag=15):
    pass


class OpenQueue(Request, tag=16):
    """Set a queue's maxsize, if one is given, and reply with its length."""

    name: str
    maxsize: Count | None
    token: Token = NO_TOKEN


class Take(Request, tag=17):
    """Remove a queue's oldest item, and reply with a descriptor that holds it.

    With ``confirm`` the service keeps the item until ``Confirm`` or ``PutBack``, or for the grace
    time, and replies True to say that it does.
    """

    token: Token
    name: str
    timeout: Seconds | None
    confirm: bool = False


class DeleteQueue(Request, tag=18):
    name: str
    token: Token = NO_TOKEN


class OpenDraft(Request, tag=19):
    """A writable descriptor of an open draft."""

    id: ObjectId


class Stop(Request, tag=20):
    """Stop the service, as SIGTERM does. For the store's owner only."""


class Fetch(Request, tag=21):
    """Copy what a handle names from its origin, and reply with a descriptor that holds it."""

    handle: str


class Pull(Request, tag=22):
    """Copy the current version of a name from another service."""

    token: Token
    target: Target
    url: str
    name: str


class Confirm(Request, tag=23):
    """The consumer has the item of this ``Take``. It is the one message with no reply."""

    token: Token


class PutBack(Request, tag=24):
    """The consumer could not accept the item of this ``Take``, so it goes back to the head."""

    token: Token
    name: str


class Sealed(_Message):
    id: ObjectId
    version: int
    origin: str | None = None
    copied: bool = False  # another process could still write to the draft


class Created(_Message):
    id: ObjectId
    size: int = 0
    huge: bool = False
    done: Sealed | None = None  # an earlier try of this request already took effect


class Event(msgspec.Struct, frozen=True, gc=False):
    """A change to a name. ``missed`` has no name: it stands for events that are no longer known."""

    kind: Literal["put", "delete", "expire", "evict", "missed"]
    name: str | None = None
    version: int | None = None


class EventPage(_Message):
    cursor: str
    events: list[Event]


class Stats(msgspec.Struct, frozen=True):
    """A store's use of memory, in bytes of whole pages, and its counts since the service began."""

    store: str
    capacity: int
    used: int  # the sum of the next six
    stored: int  # named objects, and the headers of spilled ones
    queued: int
    shared: int
    retired: int  # deleted or replaced, but still held
    drafts: int
    pooled: int  # free, and kept briefly for reuse
    spilled: int  # on disk
    objects: int
    queue_items: int
    evictions: int
    spills: int
    restores: int
    refusals: int
    reuses: int
    damaged: int
    huge_pages: bool
    leases: bool
    pid: int

    @property
    def free(self) -> int:
        """What can be stored without evicting or spilling."""
        return max(0, self.capacity - self.used + self.pooled)

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON values, ``free`` included."""
        return msgspec.structs.asdict(self) | {"free": self.free}


class Failure(_Message):
    error: str
    message: str

    def exception(self) -> errors.TensorlibError:
        kind = vars(errors).get(self.error)
        known = isinstance(kind, type) and issubclass(kind, errors.TensorlibError)
        error: errors.TensorlibError = (kind if known else errors.TensorlibError)(self.message)  # type: ignore[misc]
        return error


encode = msgspec.msgpack.Encoder().encode


def encode_failure(error: errors.TensorlibError) -> bytes:
    kind = next(base for base in type(error).__mro__ if vars(errors).get(base.__name__) is base)
    return FAILED + encode(
        Failure(kind.__name__, str(error)[:4000].encode(errors="replace").decode())
    )


_decoder = cache(msgspec.msgpack.Decoder)


def decode_reply(message: memoryview, reply: Any) -> Any:
    if message[0] != OK[0]:
        raise msgspec.msgpack.decode(message[1:], type=Failure).exception()
    return _decoder(reply).decode(message[1:])
