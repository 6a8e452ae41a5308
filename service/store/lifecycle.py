"""What the service remembers of each object file."""

from typing import Literal, TypeAlias

import msgspec

from tensorlib._core.objectfile import SPILLED, Header

State: TypeAlias = Literal["drafts", "stored", "queued", "shared", "retired", "pooled", "freed"]


class Record(msgspec.Struct, eq=False, gc=False):
    """Hidden from the garbage collector, whose full passes would grow with the store."""

    id: str
    size: int  # whole pages: what it counts against the capacity
    end: int  # the file is zero from here on
    state: State = "drafts"
    open: bool = True  # neither sealed nor aborted
    huge: bool = False
    reusable: bool = False
    name: str = ""
    version: int = 0
    expires: float = 0.0
    flags: int = 0
    disk_size: int = 0
    spilling: bool = False
    pins: dict[bytes, float] | None = None  # deadlines, by token
    due: float = 0.0  # of the next probe, or of leaving the pool
    delay: float = 0.0
    used: int = 0  # its place in the order of use
    place: str | None = None  # the queue in which this draft has a place reserved

    @property
    def spilled(self) -> bool:
        return bool(self.flags & SPILLED)

    def adopt(self, header: Header) -> None:
        self.open = False
        self.name = header.name.decode(errors="replace")
        self.version = header.version
        self.expires = header.expires
        self.flags = header.flags

    def reopen(self) -> None:
        """Undo ``adopt``, for a draft whose commit failed."""
        self.open, self.name, self.version, self.expires, self.flags = True, "", 0, 0.0, 0
