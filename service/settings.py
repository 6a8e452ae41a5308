"""What a service is started with."""

import ipaddress
from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    store: str
    capacity: int | None = None
    spill_dir: str | None = None
    huge_pages: bool = True
    grace: float = 60.0  # how long a pickled, nameless tensor is kept for its receiver
    read_group: int | None = None
    write_group: int | None = None
    http: bool = True
    host: str = "127.0.0.1"
    port: int = 8470
    auth: bool = True
    tls_cert: str | None = None
    tls_key: str | None = None
    stall_timeout: float = 30.0  # how long an upload, a download or a fetch may be silent
    advertise: str | None = None
    peers: tuple[str, ...] = ()
    temporary_for: int | None = None  # remove the store when this parent process ends


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
