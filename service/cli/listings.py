"""What `ls` prints: names, queues or channels, and then their totals."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

import tensorlib as tl
from tensorlib._core import protocol
from tensorlib._core.control import Lost, call_once
from tensorlib._core.text import format_size, quoted

from . import client, reports
from .inventory import age, number, subscription
from .output import Cell, count, note, print_json, table

# The figures of the stats that a listing of names says nothing of.
_UNLISTED = {
    "retired": "deleted or replaced versions that are held",
    "queued": "queues",
    "channels": "channels",
    "shared": "nameless objects",
    "drafts": "drafts",
}


def show(
    store: tl.Store, noun: str, prefix: str, order: dict[str, Any], limit: int | None, as_json: bool
) -> None:
    if noun == "name":
        names = store.list(prefix, **order)
        reports.listing(client.described(store, names[:limit], skip_damaged=True), as_json)
        if not as_json:
            _end_names(store, prefix, len(names), limit)
        return
    found: list[Any] = (store.queues if noun == "queue" else store.channels)(prefix, **order)
    (_queues if noun == "queue" else _channels)(found[:limit], as_json)
    if not as_json:
        note(_total(_sum(found), noun) + _shown(len(found), limit))


def totals(store: tl.Store, noun: str, prefix: str, as_json: bool) -> None:
    if noun == "name":
        found = store.totals(prefix)
    else:
        found = _sum(store.queues(prefix) if noun == "queue" else store.channels(prefix))
    if as_json:
        print_json(msgspec.to_builtins(found))
    else:
        print(_total(found, noun))


def _sum(found: Sequence[tl.QueueInfo | tl.ChannelInfo]) -> tl.Totals:
    return tl.Totals(len(found), sum(each.size for each in found))


def _total(found: tl.Totals, noun: str) -> str:
    on_disk = f", {format_size(found.spilled)} on disk" if found.spilled else ""
    return f"{count(found.count, noun)}, {format_size(found.size)} in memory{on_disk}"


def _shown(names: int, limit: int | None) -> str:
    return f"; {limit:,} shown" if limit and limit < names else ""


def _end_names(store: tl.Store, prefix: str, names: int, limit: int | None) -> None:
    """It says what else has memory, so that a short listing does not pass for an empty store."""
    total, stats, sizes = count(names, "name"), None, {}
    with suppress(Lost, tl.InvalidInput):  # there is no service, or it is too old for totals
        stats = call_once(store.path, protocol.GetStats())
        sizes = {what: getattr(stats, key) for key, what in _UNLISTED.items() if not prefix}
        total = _total(call_once(store.path, protocol.GetTotals(prefix)), "name")
    if names:
        note(total + _shown(names, limit))
    elif prefix:
        note(f"no name starts with {quoted(prefix)}")
    elif stats and stats.used == stats.pooled:
        note("the store is empty; add a tensor with `tensorlib put NAME FILE`")
    else:
        note("the store has no names")
        if stats:  # which are then copies, and the bases of deleted links
            sizes |= {"copies from other nodes": stats.stored, "bases of links": stats.linked}
    if others := [f"{format_size(size)} in {what}" for what, size in sizes.items() if size]:
        note(f"not listed: {', '.join(others)}; `tensorlib du` shows whose they are")


def _queues(found: list[tl.QueueInfo], as_json: bool) -> None:
    if as_json:
        print_json(msgspec.to_builtins(found))
    elif found:
        rows: list[list[Cell]] = [
            [
                (each.name, "cyan"),
                format_size(each.size),
                *map(number, (each.length, each.claimed)),
                number(each.maxsize) if each.maxsize else "-",
                age(each.created),
            ]
            for each in found
        ]
        table(rows, ("QUEUE", "SIZE", "ITEMS", "CLAIMED", "MAXSIZE", "OLDEST"), "<>>>>>")


def _channels(found: list[tl.ChannelInfo], as_json: bool) -> None:
    if as_json:
        print_json(msgspec.to_builtins(found))
        return
    rows = list[list[Cell]]()
    for each in found:
        first, *others = [*map(subscription, each.subscriptions)] or ["none"]
        figures = *map(number, (each.depth, each.sent)), age(each.created)
        state = "finished" if each.finished else "open"
        rows.append([(each.name, "cyan"), format_size(each.size), *figures, state, first])
        rows += [[*[""] * 6, other] for other in others]
    if rows:
        heads = "CHANNEL", "SIZE", "DEPTH", "SENT", "AGE", "STATE", "SUBSCRIPTIONS"
        table(rows, heads, "<>>>><<")
