"""Accepting connections, and passing their requests and replies."""

from __future__ import annotations

import asyncio
import logging
import operator
import os
import socket
import struct
from collections.abc import Callable
from functools import reduce
from time import perf_counter

import msgspec

from tensorlib import _limits
from tensorlib._client import protocol
from tensorlib._client.link import socket_address
from tensorlib._errors import AccessDenied, Busy, InvalidInput, ServiceUnavailable, TensorlibError
from tensorlib._shm.directory import SOCKET

from ..store.engine import Engine
from . import eager
from .credentials import OWNER, role_of
from .linger import Linger
from .operations import TABLE, Operations

log = logging.getLogger("tensorlib")

_NOSIGNAL = int(socket.MSG_NOSIGNAL)
_decode = msgspec.msgpack.Decoder(reduce(operator.or_, TABLE)).decode


def parse_request(message: memoryview) -> protocol.Request:
    if message[:1] != protocol.VERSION:
        raise InvalidInput(
            f"this service speaks control protocol {protocol.VERSION[0]}, not {message[0]}; "
            "upgrade the service to the client's release"
        )
    try:
        request: protocol.Request = _decode(message[1:])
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
        self.sessions: set[Session] = set()
        self.linger = Linger(self.loop)
        self._stop = stop
        self._loading: set[str] = set()
        files = engine.files
        files.remove(SOCKET, files.root)
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with socket_address(files.path) as address:
            self._listener.bind(address)
        os.chmod(SOCKET, 0o666 if files.groups else 0o600, dir_fd=files.root)
        self._listener.listen(_limits.CONNECTIONS)
        self._listener.setblocking(False)
        self._listen()

    def _listen(self) -> None:
        if self._listener.fileno() >= 0:
            self.loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except BlockingIOError:
            return
        except OSError as error:
            log.error("cannot accept a connection (%s); raise ulimit -n", error.strerror)
            self.loop.remove_reader(self._listener.fileno())
            self.loop.call_later(0.5, self._listen)
            return
        connection.setblocking(False)
        operations = Operations(self.engine, self._loading, self._stop)
        self.sessions.add(Session(self, connection, operations))

    def close(self) -> None:
        self.loop.remove_reader(self._listener.fileno())
        self._listener.close()
        self.engine.files.remove(SOCKET, self.engine.files.root)
        for session in list(self.sessions):
            session.close()


class Session:
    """One connection. It never buffers: a client that does not read its reply is dropped."""

    def __init__(
        self, server: ControlServer, connection: socket.socket, operations: Operations
    ) -> None:
        self._server = server
        self._socket = connection
        self._operations = operations
        self._role = role_of(connection, server.engine.settings)
        self._surplus = len(server.sessions) >= _limits.CONNECTIONS
        self._task: asyncio.Task[None] | None = None
        self._closed = False
        server.loop.add_reader(connection.fileno(), self._read)
        if self._surplus:  # it stays only long enough to be told why
            server.loop.call_later(1, self.close)

    def _read(self) -> None:
        buffer = self._server.buffer
        try:
            size = self._socket.recv_into(buffer)
        except BlockingIOError:
            return
        except OSError:
            size = 0
        if not size or self._task is not None:
            self.close()
        else:
            self._task = eager.start(self._serve(buffer[:size]))

    async def _serve(self, message: memoryview) -> None:
        began, name, failure, filling = perf_counter(), "unknown", None, 0
        try:
            if self._surplus:
                raise Busy(f"the service has {_limits.CONNECTIONS} connections; close some clients")
            request = parse_request(message)
            handler, role = TABLE[type(request)]
            name = handler.__name__
            if self._role < role:
                raise AccessDenied(
                    f"this user may not {name.replace('_', ' ')} in this store; that takes "
                    + ("its owner" if role == OWNER else "a member of the service's --write-group")
                )
            reply = protocol.OK + protocol.encode(await handler(self._operations, request))
            if type(request) is protocol.Create and not request.draft:
                filling = request.data_size
        except Exception as error:
            self._operations.close_fds()
            explained = self._explain(error)
            reply, failure = protocol.encode_failure(explained), type(explained).__name__
        except asyncio.CancelledError:
            self._operations.close_fds()
            self._operations.end()
            raise
        self._task = None
        self._send(reply)
        now = perf_counter()
        self._server.engine.tally.add("control", name, now - began, failure)
        self._server.linger.served(began, now, filling)

    def _explain(self, error: Exception) -> TensorlibError:
        if isinstance(error, TensorlibError):
            return error
        try:
            self._server.engine.check_intact()
        except ServiceUnavailable as gone:
            return gone
        log.exception("a control request failed")
        return ServiceUnavailable(f"the service failed with {error!r}; its log has the details")

    def _send(self, reply: bytes) -> None:
        fds = self._operations.fds
        try:
            if fds:
                rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))
                self._socket.sendmsg([reply], [rights], _NOSIGNAL)
            else:
                self._socket.send(reply, _NOSIGNAL)
        except OSError:
            self.close()
            self._operations.end()
            if self._operations.undo:
                self._operations.undo()
        finally:
            self._operations.undo = None
            self._operations.close_fds()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._server.loop.remove_reader(self._socket.fileno())
        self._socket.close()
        self._server.sessions.discard(self)
        if self._task is None:
            self._operations.end()
        else:  # after the task's first step, so that the request's own clean-up runs
            self._server.loop.call_soon(self._task.cancel)
