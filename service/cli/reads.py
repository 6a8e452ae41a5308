"""The commands that only look: ls, info, show, watch, stats and du."""

from enum import StrEnum
from typing import Annotated

import typer

from .options import Json, Member, Name, Prefix, Slice, StorePath, Take, Wait


class Sort(StrEnum):
    NAME = "name"
    SIZE = "size"
    AGE = "age"


def ls(
    prefix: Prefix = "",
    sort: Annotated[
        Sort, typer.Option("--sort", help="size gives the largest first, and age the oldest.")
    ] = Sort.NAME,
    reverse: Annotated[bool, typer.Option("--reverse", "-r", help="The opposite order.")] = False,
    limit: Annotated[
        int | None, typer.Option("--limit", "-n", metavar="N", min=1, help="Only the first N.")
    ] = None,
    queues: Annotated[bool, typer.Option("--queues", help="List the queues.")] = False,
    channels: Annotated[bool, typer.Option("--channels", help="List the channels.")] = False,
    totals: Annotated[bool, typer.Option("--totals", help="Print only the totals.")] = False,
    as_json: Json = False,
    store: StorePath = None,
) -> None:
    """List what is stored."""
    from . import client, listings

    if queues and channels:
        raise typer.BadParameter("give either --queues or --channels")
    noun = "queue" if queues else "channel" if channels else "name"
    opened = client.connect(store)
    if totals:
        listings.totals(opened, noun, prefix, as_json)
    else:
        listings.show(
            opened, noun, prefix, {"sort": sort.value, "reverse": reverse}, limit, as_json
        )


def info(name: Name, as_json: Json = False, store: StorePath = None) -> None:
    """Describe a stored value, and tell who holds it."""
    from tensorlib._core.holders import holders_of

    from . import client, reports

    opened = client.connect(store)
    found = next(client.described(opened, [name]), None)
    if found is None:
        raise client.missing(opened, [name])
    reports.details(*found, holders_of(opened.path, found[0].handle.id), as_json)


def show(
    name: Name,
    index: Slice = None,
    take: Take = None,
    member: Member = None,
    wait: Wait = 0,
    as_json: Json = False,
    store: StorePath = None,
) -> None:
    """Print the values of a tensor, or the rows of a column or a table."""
    from . import client, values

    values.show(*client.chosen(client.connect(store), name, member, index, take, wait), as_json)


def watch(
    prefix: Prefix = "",
    timeout: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", min=0, help="End after this long with no change."),
    ] = None,
    as_json: Json = False,
    store: StorePath = None,
) -> None:
    """Print each change as it happens."""
    from . import client, output, reports

    opened = client.connect(store)
    events = opened.watch(prefix, timeout)
    output.note(f"watching {opened.path}; Ctrl-C ends it")
    for event in events:
        reports.event(event, as_json)


def stats(as_json: Json = False, store: StorePath = None) -> None:
    """Tell how the store's memory is used."""
    from . import client, reports

    reports.usage(client.connect(store).stats(), as_json)


def du(
    limit: Annotated[
        int,
        typer.Option("--limit", "-n", metavar="N", min=0, max=100, help="How many of each kind."),
    ] = 10,
    as_json: Json = False,
    store: StorePath = None,
) -> None:
    """Tell who has the store's memory."""
    from . import client, inventory

    inventory.usage(client.connect(store).usage(limit), as_json)
