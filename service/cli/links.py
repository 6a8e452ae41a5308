"""The commands that give stored bytes a new name or version: link, mv and set."""

import os
from typing import Annotated

import typer

from .options import (
    Evictable,
    IfVersion,
    Json,
    Member,
    Metadata,
    Mutable,
    Name,
    NoReplace,
    Slice,
    StorePath,
    Ttl,
)
from .writes import report_stored


def link(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The new name.")],
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="The name that has the value.")],
    index: Slice = None,
    member: Member = None,
    metadata: Metadata = "",
    no_replace: NoReplace = False,
    if_version: IfVersion = None,
    ttl: Ttl = None,
    evictable: Evictable = False,
    mutable: Mutable = False,
    as_json: Json = False,
    store: StorePath = None,
) -> None:
    """Name a stored value, or a part of it, with no copy."""
    from tensorlib._core.arguments import make_target
    from tensorlib._core.manifest import decode_metadata

    from .client import connect

    target = make_target(name, not no_replace, if_version, ttl, evictable, mutable)
    notes = decode_metadata(os.fsencode(metadata))
    handle = connect(store)._link_part(target, source, member, index, notes)  # noqa: SLF001
    report_stored(handle, as_json)


def mv(
    name: Name,
    to: Annotated[str, typer.Argument(metavar="TO", help="The name that it gets.")],
    replace: Annotated[
        bool, typer.Option("--replace", help="Take the place of a value that is named TO.")
    ] = False,
    if_version: IfVersion = None,
    as_json: Json = False,
    store: StorePath = None,
) -> None:
    """Move a value to another name, with no copy."""
    from .client import connect

    report_stored(connect(store).rename(name, to, replace=replace, if_version=if_version), as_json)


def set(
    name: Name,
    metadata: Annotated[
        str | None, typer.Option(metavar="JSON", help="An object that replaces its metadata.")
    ] = None,
    ttl: Ttl = None,
    no_ttl: Annotated[bool, typer.Option("--no-ttl", help="Let it never expire.")] = False,
    if_version: IfVersion = None,
    as_json: Json = False,
    store: StorePath = None,
) -> None:
    """Change a name's metadata or expiry, with no copy."""
    from tensorlib._core.manifest import decode_metadata

    from .client import connect

    if no_ttl and ttl is not None:
        raise typer.BadParameter("give --ttl or --no-ttl, and not both")
    keeps_expiry = ttl is None and not no_ttl
    if metadata == "":  # as from a variable that is not set, which must not erase it
        raise typer.BadParameter("--metadata is empty; to remove the metadata, give '{}'")
    if metadata is None and keeps_expiry:
        raise typer.BadParameter("there is nothing to change; give --metadata, --ttl or --no-ttl")
    notes = None if metadata is None else decode_metadata(os.fsencode(metadata))
    handle = connect(store).update(
        name, metadata=notes, ttl=... if keeps_expiry else ttl, if_version=if_version
    )
    report_stored(handle, as_json)
