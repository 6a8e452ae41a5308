"""A broadcast: which node fetches from which, and what runs on the nodes. Dask carries it out."""

import asyncio
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from .._core.control import Connection, is_served
from .._core.errors import InvalidInput, ServiceUnavailable, StoreFull, TensorlibError
from .._core.handle import parse_handle
from .._core.parts import Wanted
from .._core.protocol import Wait
from .attach import fetch, find, open_copy, receiver

_MOST_RELAYS = 2  # that one node tries
_PING_SECONDS = 10  # then its thread is free again


class Node(NamedTuple):
    url: str | None  # None if it does not advertise one, so that it cannot pass a copy on
    place: str = ""  # what tells it from the others then


class SourceFailed(Exception):
    """The node is well as far as it knows, so another source may do. Its argument is the error."""


class Silent(ServiceUnavailable):
    """A worker or its service has stopped answering, though nothing says that it has ended."""


async def ping(path: str) -> None:
    def ask() -> None:
        with closing(Connection(path)) as connection:
            connection.send(Wait("ping", 0))  # any reply will do, of any release
            connection.socket.settimeout(_PING_SECONDS)
            connection.socket.recv(1)

    await asyncio.to_thread(ask)


async def survey(text: str) -> tuple[str | None, str, bool]:
    """The URL and the path of this worker's store, and whether that has what the handle names."""
    return await asyncio.to_thread(_survey, text)  # it runs on the worker's event loop


def _survey(text: str) -> tuple[str | None, str, bool]:
    handle = parse_handle(text)
    if (source := find(handle, False, None)) is None and handle.origin is None:
        raise InvalidInput(
            "a worker's store lacks the value, and its handle has no origin to fetch it from; "
            "keep it stored, in a service that has --advertise, as NodeStore(peers=...) starts"
        )
    here = source.link if source else receiver(None, handle, False)
    has_it = bool(source or open_copy(here, Wanted(handle).part_id))
    return here.directory.origin(), here.directory.path, has_it


def receive(text: str, source: str) -> None:
    handle = parse_handle(text)
    here = receiver(None, handle, False)
    try:
        fetch(here, Wanted(handle), source)
    except TensorlibError as error:
        # Another node may refuse a request that the origin takes, as an older release would.
        is_final = isinstance(error, InvalidInput) and source == handle.origin
        if is_final or isinstance(error, StoreFull) or not is_served(here.directory.path):
            raise
        raise SourceFailed(error) from None


class Rounds:
    """Each source serves one node at a time, and a node that has its copy becomes a source."""

    def __init__(
        self, origin: str, nodes: list[Node], holders: set[Node], is_first: bool = True
    ) -> None:
        self.holders = holders
        self.failed: dict[Node, BaseException] = {}
        self._origin = origin
        self._idle = [n.url for n in nodes if n in holders and n.url and n.url != origin]
        # The sources that each has tried, with their errors. Those that can pass it on go first.
        self._tried: dict[Node, dict[str, BaseException]] = {node: {} for node in nodes}
        self._waiting = sorted((n for n in nodes if n not in holders), key=lambda n: not n.url)
        self._running: dict[Node, str] = {}
        # As many as there are rounds. Otherwise a quick origin would serve more than its share.
        # After a first pass it has had that share.
        self._turns = len(self._waiting).bit_length() * is_first

    def start(self) -> Iterator[tuple[Node, str]]:
        """The transfers that can begin now, each as a node and its source."""
        is_free = self._origin not in self._running.values()
        for node in [*self._waiting]:
            tried = self._tried[node]
            may_relay = len(tried.keys() - {self._origin}) < _MOST_RELAYS
            has_no_other = not may_relay or not self._running
            if self._idle and may_relay:
                source = self._idle.pop(0)
            elif self._origin not in tried and is_free and (self._turns > 0 or has_no_other):
                source, is_free = self._origin, False
                self._turns -= 1
            elif self._origin in tried and has_no_other:
                self._waiting.remove(node)
                self.failed[node] = tried[self._origin]
                continue
            elif self._idle or is_free:
                continue
            else:
                return
            self._waiting.remove(node)
            self._running[node] = source
            yield node, source

    def finish(self, node: Node) -> None:
        self._release(self._running.pop(node))
        self.holders.add(node)
        self._release(node.url)

    def fail(self, node: Node, error: BaseException) -> None:
        source = self._running.pop(node)
        if not isinstance(error, SourceFailed):
            self.failed[node] = error
            self._release(source)
            return
        # A source that failed is asked by no other node, except for the origin as a last resort.
        self._tried[node][source] = error.args[0]
        self._waiting.append(node)
        if source == self._origin:
            self._turns = 0

    def give_up(self, error: BaseException) -> None:
        self.failed |= dict.fromkeys([*self._running, *self._waiting], error)

    def _release(self, source: str | None) -> None:
        if source and source != self._origin:
            self._idle.append(source)
