"""The version counter, and the record of the commit that is under way.

A commit and its receipt are written in one step of the event loop, so a crash can leave only the
last commit without one. Each run of the service therefore needs one slot, which it overwrites
before every commit. The next run looks at the directory, and records whether that commit landed.
"""

import os
import struct
from collections.abc import Callable
from typing import NamedTuple

from tensorlib._core.fill import write_all
from tensorlib._core.protocol import NO_TOKEN

# What the commit does to its object.
ADDS = 1
REMOVES = 2
SHARES = 3
_LANDED = 4
_VOID = 0

_SLOT = struct.Struct("<QQ16s16sB15x")
_SLOTS = 64


class Intent(NamedTuple):
    run: int
    version: int
    token: bytes
    id: bytes
    action: int


class Journal:
    def __init__(self, root: int) -> None:
        self._fd = os.open("journal", os.O_RDWR | os.O_CREAT, 0o600, dir_fd=root)
        raw = os.pread(self._fd, _SLOT.size * _SLOTS, 0).ljust(_SLOT.size * _SLOTS, b"\0")
        self._slots = [Intent(*fields) for fields in _SLOT.iter_unpack(raw)]
        self.version = max(slot.version for slot in self._slots)
        self.run = max(slot.run for slot in self._slots) + 1
        self._position = self.run % _SLOTS * _SLOT.size
        self._landed: dict[bytes, tuple[str, int]] = {}

    def settle(self, newest: int, landed: Callable[[int, str], bool]) -> None:
        """Decide the last run's last commit, before anything else changes the directory."""
        self.version = max(self.version, newest)
        for i, slot in enumerate(self._slots):
            if slot.action in (ADDS, REMOVES, SHARES):
                verdict = _LANDED if landed(slot.action, slot.id.hex()) else _VOID
                self._slots[i] = slot = slot._replace(action=verdict)
            if slot.action == _LANDED and slot.token != NO_TOKEN:
                self._landed[slot.token] = slot.id.hex(), slot.version
        self._slots[self.run % _SLOTS] = Intent(self.run, self.version, NO_TOKEN, b"", _VOID)
        write_all(self._fd, b"".join(_SLOT.pack(*slot) for slot in self._slots), 0)

    def begin(self, action: int, oid: str, token: bytes = NO_TOKEN, step: int = 1) -> int:
        """Record a commit that is about to happen. Gives the version, if it makes one."""
        self.version += step if action != REMOVES else 0
        slot = _SLOT.pack(self.run, self.version, token, bytes.fromhex(oid), action)
        os.pwrite(self._fd, slot, self._position)
        return self.version

    def recall(self, token: bytes) -> tuple[str, int] | None:
        """The object and version of a request that was the last to take effect in its run."""
        return self._landed.get(token)
