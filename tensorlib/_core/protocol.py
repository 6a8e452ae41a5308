"""The control protocol: one request and one reply at a time on a SOCK_SEQPACKET socket.

A request is the protocol's version in one byte, then a tagged MessagePack array. A reply is a
status byte, then MessagePack, and may carry descriptors. Fields are only ever appended, and a
service ignores those that it does not know.
"""

from functools import cache
from typing import Annotated, Any, Generic, Literal, TypeVar, get_args

import msgspec

from . import errors
from .handle import Count, ObjectId
from .inventory import ChannelInfo, QueueInfo, Totals
from .limits import CHANNEL_DEPTH, HEADER_BYTES, KIB, USAGE_OWNERS
from .parts import MOST_ROWS

VERSION = b"\x01"
OK = b"\x00"
FAILED = b"\x01"
MESSAGE_BYTES = 128 * KIB
PAGE_ITEMS = 256  # names or events in one reply

# Random, and the same on every retry, so that a request takes effect once.
Token = Annotated[bytes, msgspec.Meta(min_length=16, max_length=16)]
NO_TOKEN = bytes(16)
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e10)]
Moment = Annotated[float, msgspec.Meta(ge=0, le=1e11)]  # in Unix seconds
Size = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
ManifestSize = Annotated[int, msgspec.Meta(ge=1, le=HEADER_BYTES)]
Reply = TypeVar("Reply", covariant=True)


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
    link: bool = False  # the manifest is a link's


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
    dirty: bool = False  # the file has an earlier object's bytes, which the writer must overwrite


class Event(msgspec.Struct, frozen=True, gc=False):
    """A change to a name, as `Store.watch` reports it.

    Attributes:
        kind: What happened: `put`, `delete`, `expire` or `evict`. The kind `missed` stands for
            events that are no longer known, because the watcher fell too far behind or the
            service restarted. List the names again after it.
        name: The name that changed; `None` for `missed`.
        version: The version that was put or removed; `None` for `missed`.
    """

    kind: Literal["put", "delete", "expire", "evict", "missed"]
    name: str | None = None
    version: int | None = None


class EventPage(_Message):
    cursor: str
    events: list[Event]


class Stats(msgspec.Struct, frozen=True):
    """A store's use of memory, in bytes of whole pages, and its counts since the service began.

    Attributes:
        store: The store's directory.
        capacity: The most memory that the store may use.
        used: The sum of `stored`, `linked`, `queued`, `channels`, `shared`, `retired`, `drafts`
            and `pooled`.
        stored: Named objects, and the headers of spilled ones.
        queued: Items that wait in queues.
        shared: Objects with no name that a process holds.
        retired: Versions that were deleted or replaced, but are still held.
        drafts: Objects that are being written.
        pooled: Free memory that is kept briefly for reuse.
        spilled: Objects that were moved to disk.
        objects: The number of names.
        queue_items: The number of items in all queues.
        evictions: How many evictable objects were dropped to make room.
        spills: How many objects were moved to disk.
        restores: How many objects were read back from disk.
        refusals: How many writes were refused for lack of room.
        reuses: How many writes reused pooled memory.
        damaged: How many damaged files were set aside.
        huge_pages: Whether large objects get huge pages.
        leases: Whether file leases work here, so that the service can tell what is held.
        pid: The service's process id.
        channels: The rings of channels, and their large messages.
        linked: Objects with no name that links point into.
    """

    store: str
    capacity: int
    used: int
    stored: int
    queued: int
    shared: int
    retired: int
    drafts: int
    pooled: int
    spilled: int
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
    channels: int = 0
    linked: int = 0

    @property
    def free(self) -> int:
        """The bytes that can be stored without evicting or spilling."""
        return max(0, self.capacity - self.used + self.pooled)

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON values, `free` included."""
        return msgspec.structs.asdict(self) | {"free": self.free}


class Joined(_Message):
    channel: ObjectId
    depth: int
    member: int = 0
    start: int = 0  # the number of the first message that a new subscriber sees
    subscription: int = 0  # the id of a named one


class Sized(_Message):
    """A name, with what listings sort it by."""

    name: str
    size: int
    created: float


class Request(_Message, Generic[Reply]):
    """A message to the service. Its type argument is the type of the reply."""


class Put(Request[Sealed], tag=1):
    """Store a small object. ``body`` is all that follows the name in its file."""

    token: Token
    target: Target
    manifest_size: ManifestSize
    data_size: Size
    body: bytes


class Create(Request[Created], tag=2):
    """Reserve a file. A draft's comes with a read-only descriptor too.

    It is zeroed, unless the client ``wipes`` a dirty one itself before anything can read it.
    """

    token: Token
    target: Target
    manifest_size: ManifestSize
    data_size: Size
    draft: bool = False
    wipes: bool = False


class Seal(Request[Sealed], tag=3):
    token: Token
    target: Target
    id: ObjectId
    draft: bool = False


class Abort(Request[None], tag=4):
    id: ObjectId


class Delete(Request[None], tag=5):
    token: Token
    name: str
    if_version: Count | None = None


class Wait(Request[None], tag=6):
    """Reply when the name exists, or when the time is up."""

    name: str
    timeout: Seconds | None


class OpenWritable(Request[None], tag=7):
    """A writable descriptor of a mutable object."""

    id: ObjectId


class Restore(Request[None], tag=8):
    """Restore a spilled object, and reply with a descriptor that holds it."""

    id: ObjectId


class Pin(Request[None], tag=9):
    """Keep an object that has no name for the grace time, or until the token is unpinned."""

    id: ObjectId
    token: Token


class Unpin(Request[None], tag=10):
    id: ObjectId
    token: Token


class Lock(Request[bool], tag=11):
    """Wait for the lock that lets one client load a name. The lock ends with the connection."""

    name: str
    timeout: Seconds | None


class Events(Request[EventPage], tag=12):
    """Wait for changes after a cursor. With no cursor, reply at once with the present one."""

    prefix: str
    cursor: str | None
    timeout: Seconds | None


class List(Request[list[str]], tag=13):
    prefix: str
    after: str


class IsHeld(Request[bool | None], tag=14):
    id: ObjectId


class GetStats(Request[Stats], tag=15):
    pass


class OpenQueue(Request[int], tag=16):
    """Set a queue's maxsize, if one is given, and reply with its length."""

    name: str
    maxsize: Count | None
    token: Token = NO_TOKEN


class Take(Request[bool | None], tag=17):
    """Remove a queue's oldest item, and reply with a descriptor that holds it.

    With ``confirm`` the service keeps the item until ``Confirm`` or ``PutBack``, or for the grace
    time, and replies True to say that it does. A service of release 1 replies None.

    An item in a later ``format`` than the client reads is refused, and stays in the queue.
    """

    token: Token
    name: str
    timeout: Seconds | None
    confirm: bool = False
    format: Count = 1


class DeleteQueue(Request[None], tag=18):
    name: str
    token: Token = NO_TOKEN


class OpenDraft(Request[None], tag=19):
    """A writable descriptor of an open draft."""

    id: ObjectId


class Stop(Request[None], tag=20):
    """Stop the service, as SIGTERM does. For the store's owner only."""


class Fetch(Request[None], tag=21):
    """Copy what a handle names from its origin, and reply with a descriptor that holds it.

    The fields are those of ``Wanted``. The id of the copy says how much of the object it has.
    """

    handle: str
    rows: Annotated[tuple[Count, ...], msgspec.Meta(max_length=MOST_ROWS)] = ()
    outline: bool = False
    via: str | None = None  # the URL of a node that has a copy, to ask in place of the origin


class Pull(Request[Sealed], tag=22):
    """Copy the current version of a name from another service."""

    token: Token
    target: Target
    url: str
    name: str


class Confirm(Request[None], tag=23):
    """The consumer has the item of this ``Take``. It is the one message with no reply."""

    token: Token


class PutBack(Request[None], tag=24):
    """The consumer could not accept the item of this ``Take``, so it goes back to the head."""

    token: Token
    name: str


class OpenChannel(Request[Joined], tag=25):
    """Find a channel by its name, first making it if there is none."""

    name: str
    depth: Annotated[int, msgspec.Meta(ge=1, le=CHANNEL_DEPTH)] | None


class FindChannel(Request[Joined], tag=26):
    """As ``OpenChannel``, for a reader, who cannot make one."""

    name: str
    depth: Count | None


class Join(Request[Joined], tag=27):
    """Become a member of a channel, for as long as the first descriptor of the reply is open.

    That is the member's bell. The others are the ring and a worker's claims.
    """

    channel: ObjectId
    kind: Literal["sender", "lossless", "lossy", "worker"]
    pid: Size
    subscription: str = ""
    max_attempts: Size | None = None


class Listen(Request[Joined], tag=28):
    """As ``Join``, for a reader: a lossy subscriber, with a read-only ring."""

    channel: ObjectId
    pid: Size


class MessageFile(Request[int], tag=29):
    """The number of a file for a large message, with a writable descriptor that holds it."""

    channel: ObjectId
    size: Annotated[int, msgspec.Meta(ge=64, le=1 << 62)]


class DeleteChannel(Request[None], tag=30):
    """Delete a channel, or only one of its named subscriptions."""

    token: Token
    channel: ObjectId
    subscription: str | None = None


class Update(Request[Sealed], tag=35):
    """Make a new version over the same bytes. Under another name ``to``, the old name goes.

    What is None stays as it was, and a ``ttl`` of 0 is no expiry. Metadata that would not fit
    here is that of the object ``metadata_of``. ``if_version`` is about ``name``.
    """

    token: Token
    name: str
    to: str | None = None
    replace: bool = False
    if_version: Count | None = None
    ttl: Seconds | None = None
    metadata: bytes | None = None
    metadata_of: ObjectId | None = None


class LinkPart(Request[Sealed], tag=36):
    """Link to the current version of a name, or to a member or a slice that is given as text."""

    token: Token
    target: Target
    name: str
    member: str | None = None
    index: str | None = None
    metadata: bytes = b""
    metadata_of: ObjectId | None = None


class GetUsage(Request[int], tag=47):
    """The size of a `Usage`, which is in the reply's descriptor, as it may not fit in a message."""

    limit: Annotated[int, msgspec.Meta(ge=0, le=USAGE_OWNERS)]


class GetTotals(Request[Totals], tag=48):
    prefix: str


class ListSized(Request[list[Sized]], tag=49):
    """A page in order of name, like the next two. Only an empty one is the last."""

    prefix: str
    after: str


class ListQueues(Request[list[QueueInfo]], tag=50):
    prefix: str
    after: str


class ListChannels(Request[list[ChannelInfo]], tag=51):
    prefix: str
    after: str


class Captured(_Message):
    taken: float
    left_out: list[str]
    lineages: list[ObjectId]  # of the snapshots that it may replace; the first is for new ones


class Capture(Request[Captured], tag=55):
    """Keep the names as they are now, until all have been read or the connection ends."""

    prefix: str


class NextCaptured(Request[list[tuple[ObjectId, str]] | None], tag=56):
    """The ids and names of some more, which stay until the next such request. None at the end."""


class OpenCaptured(Request[int | None], tag=57):
    """A descriptor of one of those. A spilled one comes from disk, with its file's checksum."""

    id: ObjectId


class Existing(Request[list[str]], tag=58):
    """Which of these names the store has. It does not count as a read."""

    names: Annotated[list[str], msgspec.Meta(max_length=PAGE_ITEMS)]


class Reinstate(Request[ObjectId], tag=59):
    """Store an object from a snapshot, as ``Put`` does its body or ``Seal`` a draft.

    ``name`` is its header's, which a base keeps even if the target has none. It is kept for the
    number of ``links`` that are to come on this connection.
    """

    target: Target
    name: str
    version: Count
    created: Moment
    expires: Moment
    links: Count
    manifest_size: ManifestSize
    data_size: Size
    body: bytes = b""
    draft: ObjectId | None = None
    has_columns: bool = False  # the draft's are checked first


class ReinstateEach(Request[list[ObjectId]], tag=60):
    """In order. The reply ends before the first that fails, which can be sent alone to see why."""

    requests: Annotated[list[Reinstate], msgspec.Meta(max_length=PAGE_ITEMS)]


class Inherit(Request[None], tag=61):
    """A whole snapshot was restored, so this store's snapshots may replace those of its lineage."""

    lineage: ObjectId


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


@cache
def _decoder(request: Any) -> "msgspec.msgpack.Decoder[Any]":
    return msgspec.msgpack.Decoder(get_args(request.__orig_bases__[0])[0])


def decode_reply(message: memoryview, request: type) -> Any:
    """The reply to a request of this class. A failure is raised."""
    if message[0] != OK[0]:
        raise msgspec.msgpack.decode(message[1:], type=Failure).exception()
    return _decoder(request).decode(message[1:])
