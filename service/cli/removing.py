"""What `rm` does, for each kind of thing."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import tensorlib as tl
from tensorlib._core import protocol
from tensorlib._core.arguments import plain_name
from tensorlib._core.text import quoted

from .client import missing

_LISTED_BY = {"queue": "ls --queues", "channel": "ls --channels", "draft": "du"}


def remove(
    store: tl.Store, noun: str, names: list[str], subscription: str | None, missing_ok: bool
) -> list[str]:
    """Those that were there. All are checked first, so that a typing mistake removes nothing."""
    actions = {name: _action(store, noun, name, subscription) for name in names}
    if not missing_ok and (absent := [name for name, action in actions.items() if not action]):
        if noun == "name":
            raise missing(store, absent)
        having = "" if subscription is None else f" with a subscription {quoted(subscription)}"
        raise tl.NotFound(
            f"there is no {noun} {' or '.join(map(quoted, absent))}{having} in "
            f"{quoted(store.path)}; `tensorlib {_LISTED_BY[noun]}` lists them"
        )
    for action in filter(None, actions.values()):
        action()
    return [name for name, action in actions.items() if action]


def _action(
    store: tl.Store, noun: str, name: str, subscription: str | None
) -> Callable[[], object] | None:
    """What removes it; None if it is not there."""
    if noun == "draft":
        with suppress(FileNotFoundError):  # a store of release 1
            entries = os.listdir(os.path.join(store.path, "drafts"))
            if any(entry.partition(".")[0] == name for entry in entries):
                return partial(store._link.call, protocol.Abort(name))  # noqa: SLF001
        return None
    if noun == "name":
        with suppress(tl.Damaged):
            if name not in store:
                return None
        return partial(store.delete, name, missing_ok=True)
    if noun == "queue":
        is_there = any(each.name == name for each in store.queues(plain_name(name)))
        return store.queue(name).delete if is_there else None
    channel = next((each for each in store.channels(plain_name(name)) if each.name == name), None)
    if channel is None or subscription not in [None, *(s.name for s in channel.subscriptions)]:
        return None
    # Not through a `Channel`, which would have to join it, and cannot if it has too many members.
    found = store._link.call(protocol.FindChannel(name, None))  # noqa: SLF001
    request = protocol.DeleteChannel(os.urandom(16), found.channel, subscription)
    return partial(store._link.call, request)  # noqa: SLF001
