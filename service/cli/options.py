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
