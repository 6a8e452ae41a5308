"""The commands that only look: ls, info, show, watch and stats."""

from typing import Annotated

import typer

from .options import Json, Member, Name, Prefix, Slice, StorePath, Take, Wait


def ls(prefix: Prefix = "", as_json: Json = False, store: StorePath = None) -> None:
    """List what is stored."""
    from . import client, reports

    opened = client.connect(store)
    found = client.described(opened, opened.list(prefix), skip_damaged=True)
    reports.listing(found, prefix, as_json)


def info(name: Name, as_json: Json = False, store: StorePath = None) -> None:
    """Describe a stored value, and tell who holds it."""
    from ..store.linux.holders import holders_of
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
