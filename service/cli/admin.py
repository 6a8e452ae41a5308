"""The commands for whoever runs the service: stop, doctor and console."""

import fcntl
import os
import time
from contextlib import suppress
from typing import Annotated

import typer

from .options import Json, StorePath


def _is_locked(store: str) -> bool:
    """A service keeps this lock until its process ends, whichever container it is in."""
    with open(os.path.join(store, "lock"), "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def stop(
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="How long to wait for it to end.")
    ] = 30,
    as_json: Json = False,
    store: StorePath = None,
) -> None:
    """Stop the service. Its tensors stay readable."""
    from tensorlib import Busy
    from tensorlib._core import protocol
    from tensorlib._core.control import Lost, call_once, is_served

    from .client import connect
    from .output import print_json, safe

    opened = connect(store)
    if running := is_served(opened.path):
        with suppress(Lost):  # it may be gone before its reply
            call_once(opened.path, protocol.Stop())
        end = time.monotonic() + timeout
        with suppress(FileNotFoundError):  # a temporary store goes with its service
            while _is_locked(opened.path):
                if time.monotonic() > end:
                    raise Busy(
                        f"the service still runs after {timeout:g} s; kill it, which loses nothing"
                    )
                time.sleep(0.01)
    if as_json:
        print_json({"stopped": running})
    elif running:
        print(safe(f"stopped; the tensors in {opened.path} stay in memory and can be read"))
    else:
        print(safe(f"no service was running on {opened.path}"))


def doctor(as_json: Json = False, store: StorePath = None) -> None:
    """Check the machine and the store, and suggest remedies."""
    from tensorlib._core.directory import resolve_path

    from .checks import examine
    from .output import Cell, print_json, table

    findings = examine(resolve_path(store))
    if as_json:
        print_json([finding._asdict() for finding in findings])
    else:
        rows: list[list[Cell]] = []
        for check, status, detail, remedy in findings:
            colour = {"ok": "green", "warning": "yellow", "error": "red"}[status]
            rows.append([(status, colour), (check, "bold"), detail])
            if remedy:
                rows.append(["", "", (f"remedy: {remedy}", colour)])
        table(rows)
    if any(finding.status == "error" for finding in findings):
        raise typer.Exit(1)


def console(
    url: Annotated[
        str | None,
        typer.Option("--url", metavar="URL", help="The service's address as the browser sees it."),
    ] = None,
    as_json: Json = False,
    store: StorePath = None,
) -> None:
    """Print a link that signs in to the web console."""
    from urllib.parse import quote

    from tensorlib import NotFound, ServiceUnavailable
    from tensorlib._core.control import is_served
    from tensorlib._core.directory import read_description
    from tensorlib._core.text import quoted

    from ..tokens import find_token
    from .client import connect
    from .output import print_json, safe

    path = connect(store).path
    description = read_description(path)
    if not is_served(path):
        raise ServiceUnavailable(f"no service runs on {quoted(path)}; run `tensorlib serve`")
    if not (description and description.url):
        raise ServiceUnavailable(
            "the service has no HTTP; run `tensorlib stop`, then `tensorlib serve` without "
            "--no-http, which keeps its tensors"
        )
    link = f"{(url or description.url).rstrip('/')}/"
    with suppress(NotFound):  # --no-auth makes no token
        # Browsers never send a fragment, so it reaches no log. The console only reads.
        link += f"#token={quote(find_token(path, read_only=True), safe='')}"
    if as_json:
        print_json({"url": link})
    else:
        print(safe(link))
