"""What one machine asks of another, and the ids under which it keeps the answers."""

from typing import NamedTuple

import msgspec

from .handle import Handle, place_of

MOST_ROWS = 4096  # in one request, which must fit in a control message and in a URL


class Wanted(NamedTuple):
    """What a handle names, or less. The origin may send the whole object instead."""

    handle: Handle
    rows: tuple[int, ...] = ()  # only these rows of it, in rising order
    outline: bool = False  # if the object is a large table, only its manifest

    @property
    def part_id(self) -> str:
        rows = (self.rows,) if self.rows else ()
        return _id(self.handle.id, *place_of(self.handle), *rows)

    @property
    def outline_id(self) -> str:
        return _id(self.handle.id)

    def ids(self) -> list[str]:
        """Of the copies that would answer it, the most useful first."""
        return [self.handle.id, self.part_id, *([self.outline_id] if self.outline else [])]


def _id(*facts: object) -> str:
    import hashlib

    return hashlib.blake2b(msgspec.msgpack.encode(facts), digest_size=16).hexdigest()
