"""The commands that move or remove tensors: put, get, pull, rm and clear."""

import os
import signal
import sys
import warnings
from contextlib import nullcontext
from typing import TYPE_CHECKING, Annotated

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
    Prefix,
    Slice,
    StorePath,
    Take,
    Ttl,
    Wait,
)

if TYPE_CHECKING:
    from tensorlib import Handle


def report_stored(handle: "Handle", as_json: bool) -> None:
    from .output import print_json, safe

    if as_json:
        print_json({"name": handle.name, "version": handle.version, "handle": str(handle)})
    else:
        print(safe(f"stored {handle.name} as version {handle.version}"))


def _report_removed(names: list[str], as_json: bool, noun: str = "name") -> None:
    from .output import count, print_json

    if as_json:
        print_json({"removed": names})
    else:
        print(f"removed {count(len(names), noun)}")


def put(
    name: Name,
    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE",
            help="The path or URL of an npy, npz, safetensors, Arrow, Parquet or JSON file, or of "
            "a folder of shards; - for standard input.",
        ),
    ],
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Keep only this column or member; repeatable."),
    ] = None,
    metadata: Metadata = "",
    no_replace: NoReplace = False,
    if_version: IfVersion = None,
    ttl: Ttl = None,
    evictable: Evictable = False,
    mutable: Mutable = False,
    as_json: Json = False,
    store: StorePath = None,
) -> None:
    """Load a file into the store."""
    from tensorlib._core.manifest import decode_metadata

    from .client import connect
    from .progress import progress

    opened, notes = connect(store), decode_metadata(os.fsencode(metadata))
    with (
        open(0, "rb", closefd=False) if file == "-" else nullcontext(file) as path,
        progress(name) as report,
    ):
        handle = opened.load(
            name,
            path,
            columns=column or None,
            metadata=notes,
            progress=report,
            replace=not no_replace,
            if_version=if_version,
            ttl=ttl,
            evictable=evictable,
            mutable=mutable,
        )
    report_stored(handle, as_json)


def get(
    name: Name,
    file: Annotated[
        str,
        typer.Argument(metavar="FILE", help="Its suffix tells the format; - for standard output."),
    ],
    index: Slice = None,
    take: Take = None,
    member: Member = None,
    format: Annotated[
        str | None,
        typer.Option(
            "--format",
            metavar="NAME",
            help="npy, npz, safetensors, arrow, arrows, parquet, json or raw.",
        ),
    ] = None,
    shard_size: Annotated[
        str, typer.Option(metavar="SIZE", help="For a FILE that ends in .safetensors.index.json.")
    ] = "5GB",
    wait: Wait = 0,
    as_json: Json = False,
    store: StorePath = None,
) -> None:
    """Write a stored value, or a part of it, to a file."""
    from tensorlib._core.manifest import leaves
    from tensorlib._core.selection import values_of
    from tensorlib._core.text import format_size, parse_size
    from tensorlib._formats.files import encode, save_file

    from .client import chosen, connect
    from .output import note, print_json, safe
    from .progress import progress

    # As an exception, so that the unfinished file is removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if file == "-" and (format is None or as_json):
        raise typer.BadParameter("to write to standard output, give --format and not --json")
    stored, part = chosen(connect(store), name, member, index, take, wait)
    value = values_of(stored, part)
    if file == "-" and format:
        sys.stdout.buffer.writelines(encode(value, stored.metadata, format).chunks)
        return
    written, total = 0, part.node.nbytes
    if part.rows is not None:
        total = sum(getattr(leaf, "nbytes", 0) for _, leaf in leaves(value))

    def advance(nbytes: int) -> None:
        nonlocal written
        report(written := written + nbytes, total)

    with progress(name) as report, warnings.catch_warnings(record=True, action="always") as said:
        save_file(value, file, format, parse_size(shard_size), advance, stored.metadata)
    for each in said:  # without Python's lines of source
        note(f"warning: {each.message}")
    if as_json:
        print_json({"name": name, "version": stored.version, "nbytes": total, "file": file})
    else:
        print(safe(f"wrote {format_size(total)} of {name}, version {stored.version}, to {file}"))


def pull(
    url: Annotated[str, typer.Argument(metavar="URL", help="A --peer of this store's service.")],
    name: Annotated[str, typer.Argument(metavar="NAME", help="The name there.")],
    to: Annotated[
        str | None, typer.Option(metavar="NAME", help="The name here, if it differs.")
    ] = None,
    no_replace: NoReplace = False,
    ttl: Ttl = None,
    evictable: Evictable = False,
    as_json: Json = False,
    store: StorePath = None,
) -> None:
    """Copy a tensor from another machine's service."""
    from .client import connect
    from .progress import progress

    opened = connect(store)
    with progress(name, counted=False):
        handle = opened.pull(url, name, to=to, replace=not no_replace, ttl=ttl, evictable=evictable)
    report_stored(handle, as_json)


def rm(
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help="Names in the store.")],
    missing_ok: Annotated[
        bool, typer.Option("--missing-ok", "-f", help="Pass over names that do not exist.")
    ] = False,
    queue: Annotated[bool, typer.Option("--queue", help="They are queues.")] = False,
    channel: Annotated[bool, typer.Option("--channel", help="They are channels.")] = False,
    subscription: Annotated[
        str | None,
        typer.Option("--subscription", metavar="NAME", help="With --channel: only this one of it."),
    ] = None,
    draft: Annotated[bool, typer.Option("--draft", help="They are ids of HTTP drafts.")] = False,
    as_json: Json = False,
    store: StorePath = None,
) -> None:
    """Remove names, queues, channels or drafts. Whoever holds a tensor keeps it."""
    from . import removing
    from .client import connect

    if queue + channel + draft > 1:
        raise typer.BadParameter("give only one of --queue, --channel and --draft")
    if subscription is not None and not channel:
        raise typer.BadParameter("--subscription needs --channel")
    noun = "queue" if queue else "channel" if channel else "draft" if draft else "name"
    removed = removing.remove(connect(store), noun, names, subscription, missing_ok)
    _report_removed(removed, as_json, noun if subscription is None else "subscription")


def clear(
    prefix: Prefix = "",
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    as_json: Json = False,
    store: StorePath = None,
) -> None:
    """Remove every name, or those with a prefix."""
    from tensorlib import InvalidInput
    from tensorlib._core.text import quoted

    from .client import connect
    from .output import count

    opened = connect(store)
    names = opened.list(prefix)
    if names and not yes:
        what = f"{count(len(names), 'name')} from {quoted(opened.path)}"
        if not sys.stdin.isatty():
            raise InvalidInput(f"there is no terminal to ask on; pass --yes to remove {what}")
        print(f"Remove {what}? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise typer.Abort
    for name in names:
        opened.delete(name, missing_ok=True)
    _report_removed(names, as_json)
