"""The life of an object file: its record, its states, and every transition between them.

The ledger is the only writer of records, so the bytes that it counts for each state are always
those of the records in that state.
"""

from typing import Literal, TypeAlias

import msgspec

from tensorlib._core.objectfile import CACHED, SPILLED, Header

from .ranking import Ranking

State: TypeAlias = Literal[
    "writing",  # a draft, which its writer is filling
    "abandoned",  # a draft whose writer has disconnected, but may return while it holds the file
    "stored",  # under a name, or kept as a copy of another machine's object
    "spilled",  # under a name, with only its header in memory
    "queued",  # waiting in a queue
    "shared",  # without a name, and in use: from Store.share, or taken from a queue
    "linked",  # without a name, and kept for the links that point into it
    "shelved",  # likewise, with only its header in memory, as all of those links are spilled
    "channel",  # not an object, but one of a channel's files
    "retired",  # no longer wanted, and freed once nobody holds it
    "pooled",  # free, and kept briefly for reuse
    "freed",
]
Event: TypeAlias = Literal[
    "store", "enqueue", "share", "disconnect", "reconnect", "abort", "remove", "spill", "restore",
    "take", "put back", "join", "keep", "pool", "reuse", "free",
]  # fmt: skip

# Every transition is in this table. Any other is a fault, and raises.
TRANSITIONS: dict[State, dict[Event, State]] = {
    "writing": {
        "store": "stored",
        "enqueue": "queued",
        "share": "shared",
        "join": "channel",
        "disconnect": "abandoned",
        "abort": "retired",
        "free": "freed",
    },
    "abandoned": {"reconnect": "writing", "abort": "retired", "pool": "pooled", "free": "freed"},
    "stored": {"remove": "retired", "spill": "spilled"},
    "spilled": {"remove": "freed", "restore": "stored", "keep": "shelved"},
    "queued": {"take": "shared"},
    "shared": {"put back": "queued", "keep": "linked", "pool": "pooled", "free": "freed"},
    "linked": {"put back": "queued", "share": "shared", "remove": "retired", "spill": "shelved"},
    "shelved": {"remove": "freed", "restore": "linked"},
    "channel": {"free": "freed"},
    "retired": {"put back": "queued", "keep": "linked", "pool": "pooled", "free": "freed"},
    "pooled": {"reuse": "writing", "free": "freed"},
    "freed": {},
}


# The part of the inventory that has each state. Queues and channels rank themselves.
_PARTS: dict[State, str] = {
    "writing": "drafts",
    "abandoned": "retired",
    "stored": "names",
    "spilled": "names",
    "shared": "nameless",
    "linked": "bases",
    "shelved": "bases",
    "retired": "retired",
    "pooled": "pool",
}
_RANKED_AT_ONCE = 32


class Record(msgspec.Struct, eq=False, gc=False):
    """What the service remembers of one object file.

    It is hidden from the garbage collector, whose full passes would grow with the store.
    """

    id: str
    size: int  # whole pages: what it counts against the capacity
    end: int  # the file is zero from here on
    state: State = "writing"
    huge: bool = False  # most of its pages are huge ones
    reusable: bool = False  # once free, its file may hold another object
    # From its header, once it is sealed.
    name: str = ""
    version: int = 0
    expires: float = 0.0
    flags: int = 0
    format: int = 1
    reuses: int = 0  # how many other objects its file has held
    bases: tuple["Record", ...] = ()  # of a link
    links: int = 0  # how many links that are not freed yet have it as a base
    links_in_memory: int = 0  # how many of those are not spilled, and so keep it in memory
    # For listings and the inventory.
    nbytes: int = 0  # of its data
    created: float = 0.0
    came_from: str = ""  # a queue or another node
    part: str = ""  # where it was last ranked, and with which size
    ranked_size: int = 0

    @property
    def is_draft(self) -> bool:
        return self.state in ("writing", "abandoned")

    @property
    def spilled(self) -> bool:
        return self.state in ("spilled", "shelved")


class Ledger:
    """All the records, by id, and the bytes that they take."""

    def __init__(self) -> None:
        self.records: dict[str, Record] = {}
        self.bytes = dict.fromkeys(TRANSITIONS, 0)
        self.used = 0
        self.links: dict[Record, dict[Record, None]] = {}  # of each base, oldest first
        self.idle: dict[Record, None] = {}  # nameless bases in memory whose links are all spilled
        self._rankings = {part: Ranking[Record]() for part in (*_PARTS.values(), "copies")}
        # Ranked in batches, as a record often goes through all its states within a few requests.
        self._unranked: dict[Record, None] = {}

    def add(self, record: Record, header: Header | None = None) -> Record:
        """Enter a new file, or with its header one that was found at the start."""
        if header is not None:
            _describe(record, header)
        self.records[record.id] = record
        self.used += record.size
        self.bytes[record.state] += record.size
        self._unranked[record] = None
        if len(self._unranked) > _RANKED_AT_ONCE:
            self.rankings()
        return record

    def rankings(self) -> dict[str, Ranking[Record]]:
        """By the parts of the inventory. They are right until the next change."""
        for record in self._unranked:
            if record.part:
                self._rankings[record.part].remove(record, record.ranked_size)
            is_copy = record.flags & CACHED and record.state == "stored"
            record.part = "copies" if is_copy else _PARTS.get(record.state, "")
            if record.part:
                self._rankings[record.part].add(record, record.size)
                record.ranked_size = record.size
        self._unranked.clear()
        return self._rankings

    def apply(self, record: Record, event: Event) -> None:
        state = TRANSITIONS[record.state].get(event)
        if state is None:
            raise RuntimeError(f"object {record.id} is {record.state}, and cannot {event}")
        self.bytes[record.state] -= record.size
        record.state = state
        if state == "freed":
            self.used -= record.size
            del self.records[record.id]
        else:
            self.bytes[state] += record.size
        if len(self._unranked) > _RANKED_AT_ONCE:
            self.rankings()
        self._unranked[record] = None
        if record.links:
            self._note(record)

    def _note(self, base: Record) -> None:
        if base.state == "linked" and base.links and not base.links_in_memory:
            self.idle[base] = None
        else:
            self.idle.pop(base, None)

    def _need_bases(self, link: Record, change: int) -> None:
        for base in link.bases:
            base.links_in_memory += change
            self._note(base)

    # The transitions that change more than the state.

    def seal(self, record: Record, event: Event, header: Header) -> None:
        self.apply(record, event)
        _describe(record, header)

    def spill(self, record: Record, stub_size: int) -> None:
        self.apply(record, "spill")
        self._resize(record, stub_size)
        self._need_bases(record, -1)

    def restore(self, record: Record, copy: Record) -> None:
        """The file of ``copy``, which was filled from the disk, becomes the record's own."""
        self.apply(copy, "free")
        self.apply(record, "restore")
        self._resize(record, copy.size)
        self._need_bases(record, 1)
        record.huge, record.reusable = copy.huge, record.reusable and copy.reusable

    def pool(self, record: Record, new_id: str) -> Record:
        """The file goes on as a new record, so that whoever has the old one sees it as freed."""
        self.apply(record, "pool")
        self.apply(record, "free")
        pooled = Record(new_id, record.size, record.end, "pooled", record.huge, True)
        pooled.reuses = record.reuses
        return self.add(pooled)

    def reuse(self, record: Record, end: int) -> None:
        self.apply(record, "reuse")
        record.end, record.reuses = end, record.reuses + 1

    # Changes within a state.

    def bind(self, link: Record, bases: tuple[Record, ...]) -> None:
        """Set the bases of a link that is sealed, or take them away as it is freed."""
        for base in link.bases:
            base.links -= 1
            self.links[base].pop(link, None)
            if not base.links:
                del self.links[base]
        self._need_bases(link, 0 if link.spilled else -1)
        link.bases = bases
        for base in bases:
            base.links += 1
            self.links.setdefault(base, {})[link] = None
        self._need_bases(link, 0 if link.spilled else 1)

    def stand_in(self, bases: tuple[Record, ...], state: State = "stored") -> Record:
        """A link with no file, which keeps some objects until ``Reclaimer.let_go``."""
        self.bind(link := Record("", 0, 0, state), bases)
        return link

    def rename(self, record: Record, new_id: str) -> None:
        del self.records[record.id]
        record.id = new_id
        self.records[new_id] = record

    def set_huge(self, record: Record, huge: bool) -> None:
        record.huge = huge

    def set_origin(self, record: Record, came_from: str) -> None:
        record.came_from = came_from

    def forbid_reuse(self, record: Record) -> None:
        record.reusable = False

    def _resize(self, record: Record, size: int) -> None:
        self.bytes[record.state] += size - record.size
        self.used += size - record.size
        record.size = size
        self._unranked[record] = None


def _describe(record: Record, header: Header) -> None:
    record.name = header.name.decode(errors="replace")
    record.version, record.expires, record.format = header.version, header.expires, header.format
    record.nbytes, record.created = header.data_size, header.created
    record.flags = header.flags & ~SPILLED  # the state says that
