"""The tensorlib command. Commands import what they need when they run, so that --help is quick."""

import importlib
import io
import os
import sys
from typing import Annotated, NoReturn

try:
    import typer
except ModuleNotFoundError:
    sys.exit(
        "tensorlib: this environment has only the client; for the command and the service, "
        "install tensorlib with its dependencies"
    )

from . import admin, links, reads, serve, snapshots, writes

app = typer.Typer(
    help="Share tensors and tables between the processes of one machine, with no copy.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)
for _command in (
    serve.serve,
    admin.stop,
    reads.ls,
    reads.info,
    reads.show,
    writes.put,
    writes.get,
    writes.pull,
    links.link,
    links.mv,
    links.set,
    writes.rm,
    writes.clear,
    snapshots.snapshot,
    snapshots.restore,
    reads.watch,
    reads.stats,
    reads.du,
    admin.doctor,
    admin.console,
    serve.token,
):
    app.command()(_command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from tensorlib import __version__

        print(f"tensorlib {__version__}")
        raise typer.Exit


@app.callback()
def _before(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    pass


def _fail(text: str, status: int) -> NoReturn:
    print(f"error: {text if text.isprintable() else repr(text)[1:-1]}", file=sys.stderr)
    sys.exit(status)


def main() -> None:
    if sys.platform != "linux":
        try:
            importlib.import_module("tensorlib")  # which has the remedy
        except ImportError as error:
            _fail(str(error), 1)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy only copies here
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = app(sys.argv[1:] or ["--help"], prog_name="tensorlib", standalone_mode=False)
        print(end="", flush=True)
    except BrokenPipeError:  # as under `| head`
        os._exit(1)
    except typer.Abort:
        _fail("cancelled; nothing was changed", 1)
    except Exception as error:
        # Usage errors are told by their method, as typer has moved their class between releases.
        if explain := getattr(error, "format_message", None):
            command = getattr(getattr(error, "ctx", None), "command_path", "tensorlib")
            _fail(f"{explain()} (see `{command} --help`)", 2)

        from tensorlib import TensorlibError

        if isinstance(error, TensorlibError):
            _fail(str(error), 1)
        if not isinstance(error, OSError):
            raise
        _fail(f"{error.filename!r}: {error.strerror}" if error.filename else str(error), 1)
    sys.exit(status)
