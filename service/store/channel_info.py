"""What a channel's ring tells of its members. They write to it, so any number may be nonsense."""

from collections import Counter

from tensorlib._core import ring
from tensorlib._core.inventory import ChannelInfo, SubscriptionInfo
from tensorlib._core.ring import CURSOR, HEAD, ID, KIND, PID, Kind, Ring

from .channels import Channel
from .pacing import Pacer

_MOST = (1 << 63) - 1
_MEMBERS = Kind.SENDER, Kind.LOSSLESS, Kind.LOSSY, Kind.WORKER


async def describe(channel: Channel, found: Ring, size: int, pace: Pacer) -> ChannelInfo:
    words, alive = found.words, []
    for entry in found.of_kind(*_MEMBERS):
        if found.has_bell(words[entry + ID]):  # the next sweep drops the others
            alive.append(entry)
        await pace()
    workers = Counter(words[at + ring.BLOCK] for at in alive if words[at + KIND] == Kind.WORKER)
    subscriptions = [_named(found, each, workers) for each in found.of_kind(Kind.NAMED)]
    subscriptions += filter(None, (_lone(found, each) for each in alive))
    return ChannelInfo(
        name=channel.name,
        size=size,
        depth=found.depth,
        sent=min(words[HEAD], _MOST),
        unread=max((each.lag or 0 for each in subscriptions if each.kind != "lossy"), default=0),
        finished=bool(words[ring.FINISHED]),
        created=channel.created,
        senders=sum(words[each + KIND] == Kind.SENDER for each in alive),
        subscriptions=subscriptions,
    )


def _behind(found: Ring, position: int) -> tuple[int, int]:
    """How many messages after a position are in the ring, and how many were overwritten."""
    behind = max(0, found.words[HEAD] - position)
    return min(behind, found.depth), max(0, behind - found.depth)


def _named(found: Ring, entry: int, workers: Counter[int]) -> SubscriptionInfo:
    words, block = found.words, found.block_of(entry)
    lag, dropped = _behind(found, words[entry + CURSOR])[0], min(words[block + ring.DROPPED], _MOST)
    claimed = sum(map(bool, words[block + ring.OWNERS : block + ring.PINS].tolist()))
    working = workers[words[entry + ID]]
    return SubscriptionInfo("named", found.text(block), None, lag, dropped, working, claimed)


def _lone(found: Ring, entry: int) -> SubscriptionInfo | None:
    words = found.words
    kind, pid = words[entry + KIND], min(words[entry + PID], _MOST)
    if kind == Kind.LOSSLESS:
        return SubscriptionInfo("lossless", None, pid, _behind(found, words[entry + CURSOR])[0], 0)
    if kind != Kind.LOSSY:
        return None
    if words[entry + ring.REPORTER] != words[entry + ID]:
        return SubscriptionInfo("lossy", None, pid, None, None)
    missed = words[entry + ring.MISSED]
    # It counts what was overwritten only at its next receive, which may never come.
    lag, lost = _behind(found, words[entry + ring.POSITION])
    return SubscriptionInfo("lossy", None, pid, lag, min(missed + lost, _MOST))
