"""The addresses of other services, and which of them may be contacted."""

import dataclasses
import ipaddress
import logging
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from tensorlib._core.errors import AccessDenied, InvalidInput
from tensorlib._core.text import quoted

from ..settings import Settings, is_loopback

log = logging.getLogger("tensorlib")

# Stricter than urlsplit, so that the host that is checked is the only one that it can mean.
_URL = re.compile(
    r"(https?)://(?:([a-z0-9_.-]{1,253})|\[([0-9a-f:.]{2,45})\])(?::([0-9]{1,5}))?/?",
    re.ASCII | re.IGNORECASE,
)


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int

    @property
    def address(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        """None for a host name."""
        try:
            return ipaddress.ip_address(self.host)
        except ValueError:
            return None

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}"


def parse_origin(url: str, role: str = "the URL") -> Origin:
    if match := _URL.fullmatch(url):
        scheme, name, literal, digits = match.groups()
        scheme = scheme.lower()
        port = int(digits or (443 if scheme == "https" else 80))
        with suppress(ValueError):
            host = str(ipaddress.IPv6Address(literal)) if literal else name.lower()
            host.encode("idna")  # as the resolver will: no empty or overlong label
            if 0 < port < 65536:
                return Origin(scheme, host, port)
    raise InvalidInput(
        f"{role} {quoted(url)} is not a service's address; write it like http://10.0.0.5:8470, "
        "with no path or user"
    )


class Allowed:
    """What --peer allows."""

    def __init__(self, peers: Iterable[str]) -> None:
        self._origins: set[Origin] = set()
        self._networks: list[ipaddress.IPv4Network | ipaddress.IPv6Network] = []
        for peer in map(str.strip, peers):
            if "://" in peer:
                self._origins.add(parse_origin(peer, "--peer"))
                continue
            try:
                self._networks.append(ipaddress.ip_network(peer))
            except ValueError:
                raise InvalidInput(
                    f"--peer {quoted(peer)} is neither a URL nor a network; write it like "
                    "http://10.0.0.5:8470 or 10.0.0.0/24"
                ) from None

    def check(self, url: str) -> Origin:
        origin = parse_origin(url)
        # A name never matches a network: it could resolve elsewhere by the time it is used.
        address = origin.address
        if origin in self._origins or (address and any(address in n for n in self._networks)):
            return origin
        raise AccessDenied(
            f"this machine's service may not contact {origin}; start it with --peer {origin}"
            + (", or with a network that holds that address" if address else "")
        )


def check_settings(settings: Settings) -> Settings:
    """Refuse a bad --peer or --advertise, and give the latter its one spelling."""
    Allowed(settings.peers)
    if not settings.advertise:
        return dataclasses.replace(settings, advertise=None)
    origin = parse_origin(settings.advertise, "--advertise")
    if not settings.http:
        raise InvalidInput(
            "other machines fetch over HTTP, so --advertise cannot go with --no-http"
        )
    if origin.address and origin.address.is_unspecified:
        raise InvalidInput(
            f"no other machine can reach {origin}; give --advertise this machine's own address"
        )
    if is_loopback(settings.host) and not is_loopback(origin.host):
        log.warning("%s is advertised, but HTTP listens on loopback only; set --host", origin)
    return dataclasses.replace(settings, advertise=str(origin))
