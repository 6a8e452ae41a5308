"""What the inventory and the listings report. It has one form in Python, as JSON and on the wire.

Fields are only ever added, with a default.
"""

from typing import Any, Literal, TypeAlias

import msgspec

Sort: TypeAlias = Literal["name", "size", "age"]

SHOWN = 16  # of one owner's holders, and of its links


class Holder(msgspec.Struct, frozen=True):
    """A process that has some of the store's memory mapped or open.

    Attributes:
        pid: Its process id, as whoever looked for it sees it.
        command: The start of its command line.
    """

    pid: int
    command: str


class QueueInfo(msgspec.Struct, frozen=True, gc=False):
    """A queue that has items or a `maxsize`.

    Attributes:
        name: Its name.
        size: The memory of its items, claimed ones included.
        length: How many items wait.
        claimed: How many were taken over HTTP, and are not acknowledged yet.
        maxsize: The most that may wait, or 0 for no limit.
        created: When the oldest item that waits was put, in Unix time.
    """

    name: str
    size: int
    length: int
    claimed: int
    maxsize: int
    created: float | None


class SubscriptionInfo(msgspec.Struct, frozen=True):
    """How far one subscription of a channel has come.

    Attributes:
        kind: `lossless`, `lossy` or `named`.
        name: The name of a named one.
        pid: The process of any other, as that process sees itself.
        lag: How many messages wait for it. This and `missed` are unknown for a subscriber of the
            read group, which cannot write to the channel.
        missed: How many it has lost or skipped if it is lossy, or dropped if it is named.
        workers: How many workers a named one has.
        claimed: How many of a named one's messages are claimed, or are to go out again.
    """

    kind: Literal["lossless", "lossy", "named"]
    name: str | None
    pid: int | None
    lag: int | None
    missed: int | None
    workers: int = 0
    claimed: int = 0


class ChannelInfo(msgspec.Struct, frozen=True):
    """A channel, and who uses it.

    Attributes:
        name: Its name.
        size: The memory of its ring and of its large messages, those that are held included.
        depth: How many messages a subscription can be behind.
        sent: How many messages were ever sent.
        unread: The lag of the slowest subscription that holds senders back.
        finished: Whether the stream was ended.
        created: When it was made, in Unix time.
        senders: How many could send, as every `Channel` of a writer can.
        subscriptions: Its subscriptions.
    """

    name: str
    size: int
    depth: int
    sent: int
    unread: int
    finished: bool
    created: float | None
    senders: int
    subscriptions: list[SubscriptionInfo]


class Owner(msgspec.Struct, frozen=True):
    """One thing that takes memory: an object, a queue or a channel.

    Attributes:
        name: Its name, the one that it had, or the one that a draft will get.
        size: Its own memory, in bytes of whole pages.
        state: Why it is there. A name is `stored` or `spilled`. What is retired was `replaced` or
            `deleted`, is an `abandoned` draft, or is `freeing` now. A nameless object was `shared`,
            or `taken` from a queue. A `channel` may be `deleted`. The other parts have one each.
        version: An object's version.
        created: When it was put or made, in Unix time.
        expires: When its `ttl` ends, or the time for which a pickle keeps it.
        held: Whether any process has it open, visible or not, if that is known.
        holders: The first 16 of those that are visible.
        holder_count: How many are visible.
        links: The names of the first 16 links that keep all of it in memory.
        link_count: How many links do, counting deleted ones that are still held.
        keeps: The memory of a link's bases, which is counted with them and not with the link.
        bases: The versions of those bases.
        source: The queue that an item was taken from, or the node that a copy came from. A
            restart of the service forgets it.
        id: The id of a channel, or of a draft that was made over HTTP.
        inode: The inode of an object's file, as `/proc/PID/maps` and `lsof` show it.
        queue: More about a queue.
        channel: More about a channel, unless it was deleted.
    """

    name: str | None
    size: int
    state: Literal[
        "stored", "spilled", "copied", "linked", "queue", "channel", "shared", "taken", "replaced",
        "deleted", "abandoned", "freeing", "writing", "pooled",
    ]  # fmt: skip
    version: int | None = None
    created: float | None = None
    expires: float | None = None
    held: bool | None = None
    holders: list[Holder] = []
    holder_count: int = 0
    links: list[str] = []
    link_count: int = 0
    keeps: int = 0
    bases: list[int] = []
    source: str | None = None
    id: str | None = None
    inode: int | None = None
    queue: QueueInfo | None = None
    channel: ChannelInfo | None = None


class UsagePart(msgspec.Struct, frozen=True):
    """All the owners of one kind.

    Attributes:
        count: How many there are.
        size: Their memory, which is that of the `largest` and the `rest_size`.
        largest: The largest of them, in falling order.
        rest_count: How many are left out of those.
        rest_size: The memory of those that are left out.
    """

    count: int
    size: int
    largest: list[Owner]
    rest_count: int
    rest_size: int


class Usage(msgspec.Struct, frozen=True):
    """Who has a store's memory at one moment, in bytes of whole pages.

    Attributes:
        capacity: The most memory that the store may use.
        used: What it uses, which is the sum of the sizes of the nine parts.
        names: Named objects. Of a link or a spilled object, only the header is counted here.
        copies: Copies of other nodes' objects. They are evicted once nobody holds them.
        bases: Objects that have no name, and that links keep.
        queues: Queues, with their items.
        channels: Channels, with deleted ones that a process still holds a part of.
        nameless: Objects that were shared or taken from a queue, and that a process holds.
        retired: Versions that were replaced or deleted, and that a process still holds.
        drafts: Objects that are being written.
        pool: Free memory that is kept briefly for reuse.
    """

    capacity: int
    used: int
    names: UsagePart
    copies: UsagePart
    bases: UsagePart
    queues: UsagePart
    channels: UsagePart
    nameless: UsagePart
    retired: UsagePart
    drafts: UsagePart
    pool: UsagePart

    @property
    def parts(self) -> dict[str, UsagePart]:
        """The nine parts, by their names."""
        fields = msgspec.structs.asdict(self).items()
        return {name: part for name, part in fields if isinstance(part, UsagePart)}

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON values, as `GET /v1/usage` gives them."""
        found: dict[str, Any] = msgspec.to_builtins(self)
        return found


class Totals(msgspec.Struct, frozen=True):
    """The sums over a listing.

    Attributes:
        count: How many names it has.
        size: Their memory, in bytes of whole pages. A base that has no name of its own counts
            once, however many of them link to it.
        spilled: The bytes of their data that are on disk.
    """

    count: int
    size: int
    spilled: int = 0
