"""What `du` prints."""

import time
from collections.abc import Iterator

import tensorlib as tl
from tensorlib._core.text import format_size, quoted

from .output import Cell, count, cut, duration, print_json, table

_COMMAND_CHARS = 120
# What each part is, and how to be rid of it.
_PARTS = {
    "names": "`tensorlib rm NAME` removes one",
    "copies": "of other nodes' objects; evicted when room is needed and nobody holds them",
    "bases": "with no name; a link keeps the whole of each, so remove it, or put a compact copy",
    "queues": "`tensorlib rm --queue NAME` removes one",
    "channels": "`tensorlib rm --channel NAME` removes one",
    "nameless": "freed when their holders let go or end",
    "retired": "deleted or replaced; freed when their holders let go or end",
    "drafts": "being written",
    "pool": "free, and kept briefly for reuse",
}


def age(created: float | None) -> str:
    return "-" if created is None else duration(time.time() - created)


def number(value: int | None) -> str:
    return "unknown" if value is None else f"{value:,}"


def _queue(queue: tl.QueueInfo) -> Iterator[str]:
    yield count(queue.length, "item")
    if queue.claimed:
        yield f"{queue.claimed:,} claimed"
    yield f"maxsize {queue.maxsize:,}" if queue.maxsize else "no maxsize"


def subscription(each: tl.SubscriptionInfo) -> str:
    lag = f"lag {number(each.lag)}"
    if each.kind == "named":
        who = f"subscription {quoted(each.name)} with {count(each.workers, 'worker')}"
        return f"{who}: {lag}, claimed {each.claimed}, dropped {number(each.missed)}"
    return f"{each.kind} subscriber in pid {each.pid}: {lag}, missed {number(each.missed)}"


def _facts(owner: tl.Owner) -> Iterator[str]:
    if owner.queue:
        yield from _queue(owner.queue)
    elif owner.channel:
        yield f"depth {owner.channel.depth}, {owner.channel.sent:,} sent"
        yield from ["finished"] * owner.channel.finished
    elif owner.state not in ("stored", "copied", "linked", "pooled"):
        yield owner.state
    if owner.source:
        yield f"from {quoted(owner.source)}"
    if owner.version:
        yield f"version {owner.version}"
    if owner.created:
        yield f"{age(owner.created)} old"
    if owner.expires:
        why = "expires in" if owner.state in ("stored", "spilled") else "kept for a pickle for"
        yield f"{why} {duration(owner.expires - time.time())}"
    if owner.bases:
        yield f"a link that keeps {format_size(owner.keeps)} in {count(len(owner.bases), 'base')}"


def _details(owner: tl.Owner) -> Iterator[str]:
    if owner.link_count:
        links = [*map(quoted, owner.links)]
        if more := owner.link_count - len(links):
            links.append(count(more, "other link" if links else "deleted but held link"))
        yield f"kept whole by {', '.join(links)}"
    if owner.state == "writing" and owner.id:
        yield f"made over HTTP; `tensorlib rm --draft {owner.id}` discards it"
    yield from map(subscription, owner.channel.subscriptions if owner.channel else ())
    for holder in owner.holders:
        yield f"held by pid {holder.pid}: {cut(holder.command, _COMMAND_CHARS)}"
    if more := owner.holder_count - len(owner.holders):
        yield f"and by {more:,} more"
    if owner.held and not owner.holders:
        yield "held by a process of another user or container; run this as root on the host"


def usage(found: tl.Usage, as_json: bool) -> None:
    if as_json:
        print_json(found.to_dict())
        return
    share = found.used / max(1, found.capacity)
    print(f"{format_size(found.used)} of {format_size(found.capacity)} is used ({share:.0%})")
    for kind, part in sorted(found.parts.items(), key=lambda item: -item[1].size):
        if not part.count:
            continue
        print()
        title = f"{kind} ({part.count:,})", "bold"
        rows: list[list[Cell]] = [[(format_size(part.size), "bold"), title, (_PARTS[kind], "dim")]]
        for owner in part.largest:
            was = "was " if owner.state == "linked" else ""
            name = (f"  {was}{owner.name}", "cyan") if owner.name else ("  (no name)", "dim")
            rows.append([format_size(owner.size), name, ", ".join(_facts(owner))])
            rows += [["", "", f"  {line}"] for line in _details(owner)]
        if part.rest_count and part.largest:
            rows.append(
                [format_size(part.rest_size), (f"  and {part.rest_count:,} more", "dim"), ""]
            )
        table(rows, right=">", least=(10, 22))
