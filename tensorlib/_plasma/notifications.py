"""A store's events, as the stream of messages that Plasma sent to a subscriber's socket."""

import socket
import struct
import threading
import warnings
from contextlib import suppress
from queue import SimpleQueue

import tensorlib as tl

from .names import ANNOUNCED, SEALED, SUBSCRIBED, ObjectID, id_of, oldest_first, sizes_of

_LENGTH = struct.Struct("=Q")
_BODY = struct.Struct("=20sqq")
_REMOVED = -1, -1
_BEHIND = (
    "this subscriber fell thousands of events behind its Plasma store, so it gets no notifications "
    "of some objects that came and went meanwhile; subscribe in a process that is less busy"
)


def announce(store: tl.Store, name: str, sizes: tuple[int, int]) -> None:
    """Tell subscribers the sizes of an object that is about to be written.

    An event has only a name, and the object may be gone before a subscriber can look at it.
    So the sizes go into a name of their own, which expires at once.
    """
    if SUBSCRIBED in store:
        store.put(f"{ANNOUNCED}{name.removeprefix(SEALED)}/{sizes[0]}/{sizes[1]}", 0, ttl=0.001)


def decode(body: bytes) -> tuple[ObjectID, int, int]:
    if len(body) != _BODY.size:
        raise tl.InvalidInput(
            f"a notification has {_BODY.size} bytes, not {len(body)}; "
            "read its length from the socket first, as 8 bytes, and then that many more"
        )
    binary, data_size, metadata_size = _BODY.unpack(body)
    return ObjectID(binary), data_size, metadata_size


class Subscription:
    """One thread keeps up with the store, however far behind the socket's reader is."""

    def __init__(self, store: tl.Store) -> None:
        if SUBSCRIBED not in store:
            store.put(SUBSCRIBED, 0)
        self._store = store
        self._watch = store.watch("plasma")
        self._ended = "the client has disconnected"
        self._waiting = SimpleQueue[bytes]()
        self._versions: dict[str, int] = {}  # of the objects that the subscriber knows to exist
        self._announced: dict[ObjectID, tuple[int, int] | None] = {}
        self._catch_up()
        self.socket, self._sender = socket.socketpair()
        self.socket.setblocking(True)  # whatever socket.setdefaulttimeout says
        self._sender.setblocking(True)
        for work in (self._follow, self._send):
            threading.Thread(target=work, name="plasma-notifications", daemon=True).start()

    def _notify(self, name: str, sizes: tuple[int, int]) -> None:
        self._waiting.put(_LENGTH.pack(_BODY.size) + _BODY.pack(id_of(name).binary(), *sizes))

    def _catch_up(self) -> None:
        """Report how the store differs from what the subscriber knows."""
        found = oldest_first(self._store)
        versions = {info.name: info.version for info in found}
        for name, _ in self._versions.items() - versions.items():
            self._notify(name, _REMOVED)
        for info in found:
            if self._versions.get(info.name) != info.version:
                self._notify(info.name, sizes_of(info))
        self._versions = versions
        self._announced.clear()

    def _follow(self) -> None:
        try:
            for event in self._watch:
                if event.name is None or event.version is None:
                    warnings.warn(_BEHIND, RuntimeWarning, stacklevel=1)
                    self._catch_up()
                elif event.name.startswith(SEALED):
                    self._changed(event.kind, event.name, event.version)
                elif event.name.startswith(ANNOUNCED) and event.kind == "put":
                    data_size, metadata_size = map(int, event.name.split("/")[2:])
                    object_id, sizes = id_of(event.name), (data_size, metadata_size)
                    # Of two writers that disagree, only the object can tell which one won.
                    agreed = self._announced.get(object_id, sizes) == sizes
                    self._announced[object_id] = sizes if agreed else None
        except OSError as error:
            self._ended = str(error)
        finally:
            self._watch.close()
            self._waiting.put(b"")

    def _changed(self, kind: str, name: str, version: int) -> None:
        # An event may be older than the last listing, which has then covered it.
        known = self._versions.get(name)
        if kind == "put":
            sizes = self._announced.pop(id_of(name), None)
            if known is None:
                self._versions[name] = version
                self._notify(name, sizes or self._look(name))
        elif known == version:
            del self._versions[name]
            self._notify(name, _REMOVED)

    def _look(self, name: str) -> tuple[int, int]:
        try:
            return sizes_of(self._store.info(name))
        except tl.NotFound:
            return 0, 0

    def _send(self) -> None:
        with self._sender, suppress(OSError):
            while message := self._waiting.get():
                self._sender.sendall(message, socket.MSG_NOSIGNAL)
            self._sender.shutdown(socket.SHUT_WR)  # a forked child may have it open too

    def next(self) -> tuple[ObjectID, int, int]:
        message = self.socket.recv(_LENGTH.size + _BODY.size, socket.MSG_WAITALL)
        if not message:
            raise tl.ServiceUnavailable(f"the notifications have ended: {self._ended}")
        return decode(message[_LENGTH.size :])

    def close(self) -> None:
        self._watch.close()
        self.socket.close()
