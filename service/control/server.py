"""Accepting connections, and passing their requests and replies."""

from __future__ import annotations

import asyncio
import logging
import operator
import os
import resource
import select
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from time import perf_counter

import msgspec

from tensorlib._core import limits, protocol
from tensorlib._core.control import socket_address
from tensorlib._core.directory import SOCKET
from tensorlib._core.errors import (
    AccessDenied,
    Busy,
    InvalidInput,
    ServiceUnavailable,
    TensorlibError,
)

from .. import failures
from ..store.engine import Engine
from . import eager
from .credentials import OWNER, WRITER, role_of
from .linger import Linger
from .operations import TABLE, Operations

log = logging.getLogger("tensorlib")

_SPARE_DESCRIPTORS = 64  # for the store's own files, and the requests under way
_MOST_SURPLUS = 16
_NOSIGNAL = int(socket.MSG_NOSIGNAL)
_decode = msgspec.msgpack.Decoder(reduce(operator.or_, TABLE)).decode


def parse_request(message: memoryview) -> protocol.Request[object]:
    if message[:1] != protocol.VERSION:
        raise InvalidInput(
            f"this service speaks control protocol {protocol.VERSION[0]}, not {message[0]}; "
            "upgrade the service to the client's release"
        )
    try:
        request: protocol.Request[object] = _decode(message[1:])
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise InvalidInput(
            f"the request is malformed, or newer than this service: {str(error)[:200]!r}"
        ) from None
    return request


class ControlServer:
    def __init__(self, engine: Engine, stop: Callable[[], None]) -> None:
        self.engine = engine
        self.loop = asyncio.get_running_loop()
        self.buffer = memoryview(bytearray(protocol.MESSAGE_BYTES))  # decoding copies out of it
        self.connections: set[Connection] = set()
        self.in_flight: dict[bytes, Connection] = {}  # by the token of a request that is waiting
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.limit = min(
            limits.CONNECTIONS, max(descriptors - _SPARE_DESCRIPTORS, descriptors // 2)
        )
        self.linger = Linger(self.loop)
        self._stop = stop
        with suppress(FileNotFoundError):
            os.unlink(SOCKET, dir_fd=engine.directory)
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with socket_address(engine.path) as address:
            self._listener.bind(address)
        groups = {engine.settings.read_group, engine.settings.write_group} - {None}
        os.chmod(SOCKET, 0o666 if groups else 0o600, dir_fd=engine.directory)
        self._file = os.stat(SOCKET, dir_fd=engine.directory)
        self._listener.listen(limits.CONNECTIONS)
        self._listener.setblocking(False)
        self._listen()

    def _listen(self) -> None:
        if self._listener.fileno() >= 0:
            self.loop.add_reader(self._listener.fileno(), self._accept)

    def _pause(self, seconds: float) -> None:
        self.loop.remove_reader(self._listener.fileno())
        self.loop.call_later(seconds, self._listen)

    def _accept(self) -> None:
        if len(self.connections) >= self.limit + _MOST_SURPLUS:
            return self._pause(0.01)
        try:
            connection, _ = self._listener.accept()
        except BlockingIOError:
            return
        except OSError as error:
            log.error("cannot accept a connection: %s", failures.explain(error) or error.strerror)
            return self._pause(0.1)
        try:
            connection.setblocking(False)
            self.connections.add(Connection(self, connection, self._stop))
        except OSError:  # the client tries again
            connection.close()

    def close(self) -> None:
        self.loop.remove_reader(self._listener.fileno())
        # If the directory was emptied, the socket there may be that of another service.
        with suppress(OSError):
            if os.path.samestat(os.stat(SOCKET, dir_fd=self.engine.directory), self._file):
                os.unlink(SOCKET, dir_fd=self.engine.directory)
        self._listener.close()
        for connection in list(self.connections):
            connection.close()


class Connection:
    """One connection. It never buffers: a client that does not read its reply is dropped."""

    def __init__(
        self, server: ControlServer, connection: socket.socket, stop: Callable[[], None]
    ) -> None:
        self._server = server
        self._socket = connection
        self._role = role_of(connection, server.engine.settings)
        self._operations = Operations(server.engine, stop, self._answer)
        self._session = self._operations.session
        self._surplus = len(server.connections) >= server.limit
        self.task: asyncio.Task[None] | None = None
        self._closed = self._answered = False
        self._hang_up = select.poll()
        self._hang_up.register(connection, select.POLLHUP)
        server.loop.add_reader(connection.fileno(), self._read)
        if self._surplus:  # it stays only long enough to be told why
            server.loop.call_later(1, self.close)

    def _read(self) -> None:
        buffer = self._server.buffer
        try:
            size = self._socket.recv_into(buffer)
        except BlockingIOError:
            return
        except OSError as error:
            # Linux resets the connection when a peer closes it with a message unread.
            return self.close(unread=isinstance(error, ConnectionResetError))
        if not size or self.task is not None:
            self.close()
        else:
            self._session.reply_was_read()
            self.task = eager.start(self._serve(buffer[:size]))

    async def _serve(self, message: memoryview) -> None:
        began, name, failure, filling = perf_counter(), "unknown", None, 0
        try:
            if self._surplus:
                raise self._too_many()
            request = parse_request(message)
            handler, role = TABLE[type(request)]
            name = handler.__name__
            if self._role < role:
                raise AccessDenied(
                    f"this user may not {name.replace('_', ' ')} in this store; that takes "
                    + ("its owner" if role == OWNER else "a member of the service's --write-group")
                )
            if type(request) is protocol.Confirm:
                return await self._operations.confirm(request)
            if role == WRITER and type(request) is not protocol.PutBack and self._hang_up.poll(0):
                return self.close()  # its client has given up, or has sent it again elsewhere
            token, in_flight = getattr(request, "token", protocol.NO_TOKEN), self._server.in_flight
            # A request that was sent again first ends its earlier try, if that is still waiting.
            while (earlier := in_flight.get(token)) and earlier.task:
                earlier.close()
                await asyncio.wait([earlier.task])
            if token != protocol.NO_TOKEN:
                in_flight[token] = self
            try:
                reply = protocol.OK + protocol.encode(await handler(self._operations, request))
            finally:
                in_flight.pop(token, None)
            if type(request) is protocol.Create:
                filling = request.data_size
        except Exception as error:
            self._session.close_fds()
            explained = self._explain(error)
            reply, failure = protocol.encode_failure(explained), type(explained).__name__
        except asyncio.CancelledError:
            self._session.close()
            raise
        self.task = None
        if self._answered:
            self._answered = False
        else:
            self._send(reply)
        now = perf_counter()
        self._server.engine.tally.add("control", name, now - began, failure)
        self._server.linger.served(began, now, filling)

    def _too_many(self) -> Busy:
        limit = self._server.limit
        remedy = "" if limit == limits.CONNECTIONS else ", or raise its ulimit -n"
        return Busy(f"the service has {limit} connections; close some clients{remedy}")

    def _explain(self, error: Exception) -> TensorlibError:
        if explained := failures.explain(error):
            return explained
        try:
            self._server.engine.check_intact()
        except ServiceUnavailable as gone:
            return gone
        log.exception("a control request failed")
        return ServiceUnavailable(f"the service failed with {error!r}; its log has the details")

    def _answer(self, reply: object) -> None:
        """Let the client go on while the request is finished, which must take no more awaits."""
        try:
            self._socket.send(protocol.OK + protocol.encode(reply), _NOSIGNAL)
        except OSError:  # the session is in use, so closing it is left to `_send`
            return
        self._answered = True

    def _send(self, reply: bytes) -> None:
        fds = self._session.fds
        try:
            if fds:
                rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))
                self._socket.sendmsg([reply], [rights], _NOSIGNAL)
            else:
                self._socket.send(reply, _NOSIGNAL)
        except OSError:
            self.close(unread=True)
        finally:
            self._session.close_fds()

    def close(self, unread: bool = False) -> None:
        """``unread`` says that the last reply is known not to have reached the client."""
        if not self._closed:
            self._closed = True
            self._server.loop.remove_reader(self._socket.fileno())
            self._socket.close()
            self._server.connections.discard(self)
            if self.task is not None:  # after its first step, so that its own clean-up runs
                self._server.loop.call_soon(self.task.cancel)
        if self.task is None:
            if unread:
                self._session.reply_was_lost()
            self._session.close()
