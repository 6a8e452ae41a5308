"""The commands that write the store to disk and bring it back: snapshot and restore."""

import warnings
from typing import Annotated

import typer

from .options import Json, Prefix, StorePath

Folder = Annotated[str, typer.Argument(metavar="DIR", help="The snapshot's folder.")]


def snapshot(
    folder: Folder,
    prefix: Prefix = "",
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a snapshot of another store or prefix.")
    ] = False,
    as_json: Json = False,
    store: StorePath = None,
) -> None:
    """Write the names, as they are now, to a folder on disk."""
    import msgspec

    from tensorlib._core.text import format_size

    from .client import connect
    from .output import count, note, print_json, safe
    from .progress import progress

    with warnings.catch_warnings(record=True) as said, progress(folder, counted=False):
        warnings.simplefilter("always", RuntimeWarning)
        taken = connect(store).snapshot(folder, prefix, overwrite=overwrite)
    for warning in said:
        note(f"warning: {warning.message}")
    if as_json:
        print_json(msgspec.structs.asdict(taken))
    else:
        has = f"{count(taken.names, 'name')} of {format_size(taken.nbytes)}"
        print(safe(f"{folder} has {has}; {format_size(taken.written)} had to be written"))


def restore(
    folder: Folder,
    prefix: Prefix = "",
    no_replace: Annotated[
        bool, typer.Option("--no-replace", help="Leave the names that exist as they are.")
    ] = False,
    as_json: Json = False,
    store: StorePath = None,
) -> None:
    """Bring back the names of a snapshot."""
    import msgspec

    from tensorlib._core.text import format_size

    from .client import connect
    from .output import count, moment, print_json
    from .progress import progress

    with progress(folder, counted=False):
        done = connect(store).restore(folder, prefix, replace=not no_replace)
    if as_json:
        print_json(msgspec.structs.asdict(done))
        return
    others = {"had expired": done.expired, "existed already": done.existing}
    print(
        f"restored {count(done.names, 'name')} of {format_size(done.nbytes)}, "
        f"as of {moment(done.taken)}" + "".join(f"; {n:,} {why}" for why, n in others.items() if n)
    )
