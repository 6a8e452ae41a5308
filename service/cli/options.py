"""Options that several commands take."""

from typing import Annotated

import typer

StorePath = Annotated[
    str | None,
    typer.Option(
        "--store",
        envvar="TENSORLIB_STORE",
        metavar="DIR",
        help="The store's directory.  [default: /dev/shm/tensorlib-<uid>]",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Name = Annotated[str, typer.Argument(metavar="NAME", help="A name in the store.")]
Prefix = Annotated[
    str, typer.Argument(metavar="[PREFIX]", help="Only names that start so.", show_default=False)
]
Slice = Annotated[
    str | None,
    typer.Option(
        "--slice",
        metavar="INDEX",
        help="A view, such as '0:10, ::2', or rows, such as 5 or 5:9. --take gets a list of rows.",
    ),
]
Take = Annotated[
    str | None, typer.Option("--take", metavar="ROWS", help="A list of rows, such as 7,0,3.")
]
Member = Annotated[
    str | None,
    typer.Option("--member", metavar="KEYS", help="A part of a bundle, such as encoder.weight."),
]
Wait = Annotated[
    float, typer.Option("--wait", metavar="SECONDS", min=0, help="How long to wait for the name.")
]
NoReplace = Annotated[bool, typer.Option("--no-replace", help="Fail if the name exists.")]
Ttl = Annotated[
    float | None, typer.Option("--ttl", metavar="SECONDS", help="Remove it after this long.")
]
IfVersion = Annotated[
    int | None,
    typer.Option("--if-version", metavar="N", help="Fail unless NAME is at this version."),
]
Metadata = Annotated[
    str, typer.Option("--metadata", metavar="JSON", help="An object to keep with it.")
]
Mutable = Annotated[bool, typer.Option("--mutable", help="Let writers change it.")]
Evictable = Annotated[bool, typer.Option("--evictable", help="Let a full store drop it.")]
