"""What a service is started with. `tensorlib serve` makes its flags from these fields."""

import ipaddress
from dataclasses import dataclass, field
from typing import Any


def _setting(default: object, metavar: str | None, help: str, **option: object) -> Any:
    """A field with a flag of its name. A switch that is on by default gets `--no-` before that.

    The metavar says how the flag's text is read, and `option` is passed on to `typer.Option`.
    """
    return field(default=default, metadata={"metavar": metavar, "help": help, **option})


@dataclass(frozen=True)
class Settings:
    store: str
    capacity: int | None = _setting(
        None, "SIZE", "Such as 8GiB.  [default: what the tmpfs and cgroup allow]"
    )
    host: str = _setting("127.0.0.1", "ADDRESS", "The address for HTTP.")
    port: int = _setting(8470, "N", "The port for HTTP; 0 picks one.", min=0, max=65535)
    spill_dir: str | None = _setting(None, "DIR", "When full, move the least used tensors here.")
    restore: str | None = _setting(None, "DIR", "Fill a new store from the snapshot in here.")
    read_group: int | None = _setting(None, "GROUP", "A Unix group that may read.")
    write_group: int | None = _setting(None, "GROUP", "A Unix group that may read and write.")
    auth: bool = _setting(True, None, "Ask for no token; on loopback only.")
    cors_origins: tuple[str, ...] = _setting(
        (),
        "ORIGIN",
        "Allow web pages from here, such as http://localhost:5173; repeatable.",
    )
    tls_cert: str | None = _setting(None, "FILE", "Serve HTTPS with this PEM chain.")
    tls_key: str | None = _setting(None, "FILE", "Its key, if in another file.")
    advertise: str | None = _setting(
        None, "URL", "This service's address, as other machines reach it."
    )
    peers: tuple[str, ...] = _setting(
        (), "URL|CIDR", "A service, or a network of them, to fetch from; repeatable."
    )
    http: bool = _setting(True, None, "Serve only the control socket.")
    huge_pages: bool = _setting(True, None, "Use small pages only.")
    grace: float = _setting(60, "SECONDS", "How long a pickled, nameless tensor is kept.", min=0)
    stall_timeout: float = _setting(30, "SECONDS", "How long a transfer may stall.", min=0.1)
    temporary_for: int | None = _setting(
        None, "PID", "Remove the store when this parent process ends.", hidden=True, envvar=None
    )


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
