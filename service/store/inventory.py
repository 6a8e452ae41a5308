"""Who has the memory: the largest owners of each kind, and totals for the rest.

The sizes are all read in one step, from rankings that are kept up to date, so they add up and the
work does not grow with the store. The details are then looked up at a pace.
"""

import copy
import heapq
import math
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from io import FileIO
from itertools import islice
from operator import attrgetter, itemgetter
from typing import Any

from tensorlib._core import limits
from tensorlib._core.errors import Damaged
from tensorlib._core.inventory import SHOWN, ChannelInfo, Owner, QueueInfo, Usage, UsagePart
from tensorlib._core.objectfile import CACHED, MAGIC, PREFIX_SIZE, SHARED, draft_sizes
from tensorlib._core.text import format_size, quoted

from . import channel_info
from .catalogue import Catalogue
from .channels import Channel, Channels
from .drafts import Drafts
from .lifecycle import Record
from .pacing import Pacer
from .queues import Queues
from .reclaim import Reclaimer
from .space import Space

_IN_A_REFUSAL = 3
_NAME_CHARS = 60  # there
_PHRASES = {
    "copied": "a copy from another node of",
    "linked": "a base of links, once named",
    "queue": "the queue",
    "channel": "the channel",
    "replaced": "a held old version of",
    "deleted": "a held deleted version of",
    "abandoned": "an abandoned draft of",
    "writing": "a draft of",
    "shared": "a held object with",
    "taken": "a held queue item with",
}


class Inventory:
    def __init__(
        self,
        space: Space,
        reclaimer: Reclaimer,
        catalogue: Catalogue,
        queues: Queues,
        channels: Channels,
        drafts: Drafts,
    ) -> None:
        self._space = space
        self._files = space.files
        self._ledger = space.ledger
        self._reclaimer = reclaimer
        self._catalogue = catalogue
        self._queues = queues
        self._channels = channels
        self._drafts = drafts

    async def usage(self, limit: int) -> Usage:
        """With no holders, which whoever can see them adds."""
        ledger, pace = self._ledger, Pacer()
        await self._catalogue.expire()
        for kind in ("retired", "nameless"):  # some were let go since they were last probed
            for record in ledger.rankings()[kind].largest(limit):
                self._reclaimer.probe(record)
                await pace()
        self._reclaimer.probe_recent()

        used, channels = ledger.used, self._channels.every()
        totals = {kind: ranking.totals() for kind, ranking in ledger.rankings().items()}
        totals["queues"] = self._queues.ranking.totals()
        totals["channels"] = len(channels), sum(channel.size for channel in channels)
        records = {
            kind: [(record, copy.copy(record)) for record in ranking.largest(limit)]
            for kind, ranking in ledger.rankings().items()
        }
        owners = {"queues": [_queue(each) for each in self._queues.largest(limit)]}
        sizes = heapq.nlargest(limit, ((each, each.size) for each in channels), itemgetter(1))

        owners["channels"] = [await _channel(channel, size, pace) for channel, size in sizes]
        for kind, found in records.items():
            owners[kind] = []
            for record, then in found:
                owners[kind].append(self._object(record, then))
                await pace()
        parts = {kind: _part(*totals[kind], owners[kind]) for kind in totals}
        return Usage(self._space.capacity, used, **parts)

    def _object(self, record: Record, then: Record) -> Owner:
        held: bool | None = False
        inode, state = None, self._state(record, then)
        if state not in ("spilled", "pooled", "freeing"):
            held = None
            with suppress(OSError):  # freed meanwhile, or out of descriptors
                inode = os.stat(then.id, dir_fd=self._files.objects).st_ino
                held = self._files.is_held(then.id)
        expires = then.expires if then.state in ("stored", "spilled") else 0.0
        pinned = self._reclaimer.pinned_until(record)
        if pinned == math.inf:  # by a snapshot, until that has copied it
            held, pinned = True, None
        return Owner(
            name=self._name(then),
            size=then.size,
            state=state,
            version=then.version or None,
            created=then.created or None,
            expires=expires or pinned,
            held=held,
            links=list(islice(self._link_names(record), SHOWN)),
            link_count=then.links,
            keeps=sum(base.size for base in then.bases),
            bases=[base.version for base in then.bases],
            source=then.came_from or None,
            id=then.id if then.is_draft and then.id in self._drafts else None,
            inode=inode,
        )

    def _state(self, record: Record, then: Record) -> Any:
        if then.state == "stored" and then.flags & CACHED:
            return "copied"
        if then.state == "shared":
            return "shared" if then.flags & SHARED else "taken"
        if then.state != "retired":
            return "spilled" if then.spilled else then.state
        if not then.version:
            return "abandoned" if self._reclaimer.is_watching(record) else "freeing"
        if not then.name:  # a restart cannot tell where it came from
            return "deleted"
        return "replaced" if then.name in self._catalogue else "deleted"

    def _name(self, record: Record) -> str | None:
        """A draft's is only in its file, which its writer may have spoiled."""
        if record.version or record.state == "pooled":
            return record.name or None
        with (
            suppress(OSError, Damaged, struct.error),
            FileIO(self._files.open_read(record.id)) as file,
        ):
            if not any(file.read(len(MAGIC))):  # else that is the file's last object
                size = min(draft_sizes(file.fileno(), record.size)[0], limits.NAME_BYTES)
                return os.pread(file.fileno(), size, PREFIX_SIZE).decode(errors="replace") or None
        return None

    def _link_names(self, base: Record) -> Iterator[str]:
        """The newest come first, as the oldest are the likeliest to have lost their names."""
        links = islice(reversed(self._ledger.links.get(base, {})), 16 * SHOWN)
        return (link.name for link in links if link.name and link.state in ("stored", "spilled"))

    def largest(self) -> list[str]:
        """The largest owners of all, in words, for a refusal. It is quick, and awaits nothing."""
        count, rankings = _IN_A_REFUSAL, self._ledger.rankings()
        found: list[Record | QueueInfo | Channel] = [*self._queues.largest(count)]
        found += self._channels.every()
        for kind in rankings.keys() - {"pool"}:
            records = rankings[kind].largest(count)
            found += [record for record in records if self._state(record, record) != "freeing"]
        chosen = heapq.nlargest(count, found, attrgetter("size"))
        return [f"{self._phrase(each)} ({format_size(each.size)})" for each in chosen if each.size]

    def _phrase(self, owner: Record | QueueInfo | Channel) -> str:
        if isinstance(owner, Record):
            name, words = self._name(owner), _PHRASES.get(self._state(owner, owner), "")
            if owner.state == "linked" and (link := next(self._link_names(owner), None)):
                name, words = link, "a base of the link"
        elif isinstance(owner, QueueInfo):
            name, words = owner.name, _PHRASES["queue"]
        else:
            name, words = owner.name, _PHRASES["channel"] if owner.ring else "the deleted channel"
        return f"{words} {quoted(name, _NAME_CHARS) if name else 'no name'}".lstrip()

    async def channels(
        self, names: list[str], has_room: Callable[[ChannelInfo], bool] = bool
    ) -> list[ChannelInfo]:
        """Those that still exist, until one finds no room."""
        found, pace = [], Pacer()
        for name in names:
            if (channel := self._channels.named(name)) and channel.ring:
                info = await channel_info.describe(channel, channel.ring, channel.size, pace)
                if not has_room(info):
                    break
                found.append(info)
            await pace()
        return found


def _part(count: int, size: int, largest: list[Owner]) -> UsagePart:
    shown = sum(owner.size for owner in largest)
    return UsagePart(count, size, largest, count - len(largest), size - shown)


def _queue(info: QueueInfo) -> Owner:
    return Owner(info.name, info.size, "queue", created=info.created, queue=info)


async def _channel(channel: Channel, size: int, pace: Pacer) -> Owner:
    info = await channel_info.describe(channel, channel.ring, size, pace) if channel.ring else None
    await pace()
    name, created = channel.name or None, channel.created
    state: Any = "channel" if info else "deleted"
    return Owner(name, size, state, created=created, id=channel.id, channel=info)
