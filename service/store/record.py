"""What the service remembers of each object file."""

from typing import Literal, TypeAlias

from tensorlib._shm.objectfile import SPILLED, Header

State: TypeAlias = Literal["drafts", "stored", "queued", "shared", "retired", "pooled", "freed"]


class Record:
    __slots__ = (
        "delay",
        "disk_size",
        "due",
        "end",
        "expires",
        "flags",
        "huge",
        "id",
        "name",
        "open",
        "pins",
        "reusable",
        "size",
        "spilling",
        "state",
        "version",
    )

    def __init__(self, oid: str, size: int, end: int) -> None:
        self.id = oid
        self.size = size  # whole pages: what it counts against the capacity
        self.end = end  # the file is zero from here on
        self.state: State = "drafts"
        self.open = True  # neither sealed nor aborted
        self.huge = False
        self.reusable = False
        self.name = ""
        self.version = 0
        self.expires = 0.0
        self.flags = 0
        self.disk_size = 0
        self.spilling = False
        self.pins: dict[bytes, float] | None = None  # deadlines, earliest first
        self.due = 0.0  # of the next probe, or of leaving the pool
        self.delay = 0.0

    @property
    def spilled(self) -> bool:
        return bool(self.flags & SPILLED)

    def adopt(self, header: Header) -> None:
        self.open = False
        self.name = header.name.decode(errors="replace")
        self.version = header.version
        self.expires = header.expires
        self.flags = header.flags
