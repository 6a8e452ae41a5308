"""The sockets on which the members of a channel sleep."""

import os
import socket
from contextlib import closing, suppress

from tensorlib._core.ring import connect_bell


def new_bell(address: str) -> int:
    """A descriptor that alone can receive there. Anyone who may enter the store can send to it."""
    with closing(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)) as bell:
        bell.bind(address)
        os.chmod(address, 0o666)
        return bell.detach()


def ring_bell(address: str) -> None:
    with suppress(OSError):  # a member sleeps only briefly anyway
        if bell := connect_bell(address):
            with closing(bell):
                bell.send(b"\0", socket.MSG_NOSIGNAL)
