"""The serve and token commands."""

import os
import signal
from enum import StrEnum
from typing import Annotated, Any

import typer

from .options import StorePath


class LogFormat(StrEnum):
    plain = "plain"
    json = "json"


def _flag(name: str, help: str, metavar: str | None = None, **more: Any) -> Any:
    variable = "TENSORLIB_" + name.upper().replace("-", "_")
    return typer.Option(f"--{name}", envvar=variable, help=help, metavar=metavar, **more)


def _group(name: str | None) -> int | None:
    import grp

    if name is None or (name.isascii() and name.isdigit()):
        return None if name is None else int(name)
    try:
        return grp.getgrnam(name).gr_gid
    except KeyError:
        raise typer.BadParameter(
            f"there is no group {name!r}; create it, or give its number"
        ) from None


def serve(
    store: StorePath = None,
    capacity: Annotated[
        str | None,
        _flag("capacity", "Such as 8GiB.  [default: what the tmpfs and cgroup allow]", "SIZE"),
    ] = None,
    host: Annotated[str, _flag("host", "The address for HTTP.", "ADDRESS")] = "127.0.0.1",
    port: Annotated[
        int, _flag("port", "The port for HTTP; 0 picks one.", "N", min=0, max=65535)
    ] = 8470,
    spill_dir: Annotated[
        str | None, _flag("spill-dir", "When full, move the least used tensors here.", "DIR")
    ] = None,
    read_group: Annotated[
        str | None, _flag("read-group", "A Unix group that may read.", "GROUP")
    ] = None,
    write_group: Annotated[
        str | None, _flag("write-group", "A Unix group that may read and write.", "GROUP")
    ] = None,
    no_auth: Annotated[bool, _flag("no-auth", "Ask for no token; on loopback only.")] = False,
    tls_cert: Annotated[
        str | None, _flag("tls-cert", "Serve HTTPS with this PEM chain.", "FILE")
    ] = None,
    tls_key: Annotated[str | None, _flag("tls-key", "Its key, if in another file.", "FILE")] = None,
    advertise: Annotated[
        str | None, _flag("advertise", "This service's address, as other machines reach it.", "URL")
    ] = None,
    peer: Annotated[
        list[str] | None,
        _flag("peer", "A service, or a network of them, to fetch from; repeatable.", "URL|CIDR"),
    ] = None,
    no_http: Annotated[bool, _flag("no-http", "Serve only the control socket.")] = False,
    no_huge_pages: Annotated[bool, _flag("no-huge-pages", "Use small pages only.")] = False,
    grace: Annotated[
        float, _flag("grace", "How long a pickled, nameless tensor is kept.", "SECONDS", min=0)
    ] = 60,
    stall_timeout: Annotated[
        float,
        _flag("stall-timeout", "How long a transfer may stall.", "SECONDS", min=0.1),
    ] = 30,
    log_format: Annotated[
        LogFormat, _flag("log-format", "The form of log lines.")
    ] = LogFormat.plain,
    detach: Annotated[
        bool, _flag("detach", "Go on in the background, logging to service.log in the store.")
    ] = False,
    temporary_for: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Run the service. Tensors stay in the store when it stops."""
    from .detach import detached

    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # process 1 has no default for it

    on_ready = detached() if detach else None  # forks, so before any thread exists

    from tensorlib._core.directory import resolve_path
    from tensorlib._core.text import parse_size

    from .. import logs
    from ..main import run
    from ..settings import Settings

    logs.configure(log_format is LogFormat.json)
    settings = Settings(
        store=resolve_path(store),
        capacity=None if capacity is None else parse_size(capacity),
        spill_dir=os.path.abspath(spill_dir) if spill_dir else None,
        huge_pages=not no_huge_pages,
        grace=grace,
        read_group=_group(read_group),
        write_group=_group(write_group),
        http=not no_http,
        host=host,
        port=port,
        auth=not no_auth,
        tls_cert=tls_cert,
        tls_key=tls_key,
        advertise=advertise,
        peers=tuple(one for text in peer or () for one in text.split(",") if one),
        stall_timeout=stall_timeout,
        temporary_for=temporary_for,
    )
    run(settings, log_format is LogFormat.plain, on_ready)


def token(
    store: StorePath = None,
    read_only: Annotated[
        bool, typer.Option("--read-only", help="The token that cannot write.")
    ] = False,
) -> None:
    """Print the token for the HTTP interface."""
    from tensorlib._core.directory import check_default_owner, resolve_path

    from ..tokens import find_token

    check_default_owner(path := resolve_path(store))
    print(find_token(path, read_only))
