"""The outcome of each connection's last write, so that a request that is sent again is not redone.

A connection has one request under way at a time, so only its last reply can have been lost. It
keeps one slot, and overwrites it at each write. When it closes, the slot stays as it is until
``KEPT`` more have closed. The slots are mirrored in a file, for a restart.
"""

import os
import struct
from collections import deque

import msgspec

from tensorlib._core.objectfile import NewerFormat
from tensorlib._core.protocol import NO_TOKEN

from .journal import Journal

FORMAT = 1
KEPT = 4096

# What the request did.
DONE = 1
TAKEN = 2  # it removed an item from a queue, and its consumer has not confirmed
UNDONE = 3  # and that item was put back, so the request may run again

_SLOT = struct.Struct("<BB6xQ16s16sQ8x")


class Receipt(msgspec.Struct, frozen=True, gc=False):
    outcome: int
    id: str
    version: int
    slot: int = -1


class Receipts:
    def __init__(self, root: int, journal: Journal) -> None:
        self._journal = journal
        self._fd = os.open("receipts", os.O_RDWR | os.O_CREAT, 0o600, dir_fd=root)
        size = os.fstat(self._fd).st_size
        slots = list(_SLOT.iter_unpack(os.pread(self._fd, size - size % _SLOT.size, 0)))
        if any(fields[0] > FORMAT for fields in slots):
            raise NewerFormat("the store's receipts are in a newer format; upgrade tensorlib")
        self.by_token: dict[bytes, Receipt] = {}
        self._tokens: list[bytes] = [fields[3] for fields in slots]
        self._closed = deque(sorted(range(len(slots)), key=lambda slot: slots[slot][2]))
        self._sequence = 0
        for slot in self._closed:
            _, outcome, self._sequence, token, oid, version = slots[slot]
            if outcome:
                self.by_token[token] = Receipt(outcome, oid.hex(), version, slot)

    def recall(self, token: bytes) -> tuple[str, int] | None:
        """The object and version of the request with this token, if it took effect."""
        if (receipt := self.by_token.get(token)) is None:
            return self._journal.recall(token)
        return None if receipt.outcome == UNDONE else (receipt.id, receipt.version)

    def undelivered(self) -> dict[str, bytes]:
        """The items that may be on their way to consumers, and the tokens that will ask again."""
        return {r.id: token for token, r in self.by_token.items() if r.outcome == TAKEN}

    def open_slot(self) -> int:
        if len(self._closed) > KEPT:
            return self._closed.popleft()
        self._tokens.append(NO_TOKEN)
        return len(self._tokens) - 1

    def close_slot(self, slot: int) -> None:
        self._closed.append(slot)

    def write(self, slot: int, token: bytes, outcome: int, oid: str, version: int) -> None:
        """Never raises, as the request has taken effect already."""
        earlier = self.by_token.get(self._tokens[slot])
        if earlier is not None and earlier.slot == slot:
            del self.by_token[self._tokens[slot]]
        self._tokens[slot] = token
        self.by_token[token] = Receipt(outcome, oid, version, slot)
        self._sequence += 1
        packed = _SLOT.pack(FORMAT, outcome, self._sequence, token, bytes.fromhex(oid), version)
        try:  # noqa: SIM105 (on every write)
            os.pwrite(self._fd, packed, slot * _SLOT.size)
        except OSError:  # on a full tmpfs, a restart has only the journal's last commit
            pass
