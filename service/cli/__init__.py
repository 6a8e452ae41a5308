"""The tensorlib command. Commands import what they need when they run, so that --help is quick."""

import os
import sys

import typer

from . import serve

app = typer.Typer(
    help="Share tensors between the processes of one machine, with no copy.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command()(serve.serve)
app.command()(serve.token)


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy only copies here
    try:
        app(prog_name="tensorlib")
    except Exception as error:
        from tensorlib import TensorlibError

        if not isinstance(error, TensorlibError | OSError):
            raise
        text = str(error)
        sys.exit(f"error: {text if text.isprintable() else repr(text)[1:-1]}")
