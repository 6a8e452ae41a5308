"""Snapshots: a store's names in a folder on disk. docs/internals/format.md gives the format.

The files are written and read by whoever was given the path, and never by a service for a client.
"""

from typing import Protocol

import msgspec

from ..._core.protocol import Reply, Request


class Service(Protocol):
    """One connection to a store's service. It owns the descriptors of the last reply."""

    def call(self, request: Request[Reply]) -> Reply: ...
    def fd(self) -> int: ...
    def close_fds(self) -> None: ...


class Snapshot(msgspec.Struct, frozen=True):
    """What `Store.snapshot` wrote.

    Attributes:
        taken: The moment that the snapshot shows, in Unix seconds.
        names: How many names it has.
        nbytes: The size of their objects, and of the bases of their links.
        written: How many bytes of those had to be written. The others were in the folder already.
        left_out: What the store had that no snapshot holds: any of `queues`, `channels` and
            `nameless objects`.
    """

    taken: float
    names: int
    nbytes: int
    written: int
    left_out: list[str]


class Restored(msgspec.Struct, frozen=True):
    """What `Store.restore` brought back.

    Attributes:
        taken: The moment that the snapshot shows, in Unix seconds.
        names: How many names were restored.
        nbytes: The size of their objects, and of the bases of their links.
        expired: How many names were left out because their time has passed.
        existing: How many names were left as they are in the store, under `replace=False`.
    """

    taken: float
    names: int
    nbytes: int
    expired: int
    existing: int
