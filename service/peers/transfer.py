"""One request to another service, on a thread of its own.

It uses http.client, which reads straight into a buffer, follows no redirect and takes no proxy
from the environment.
"""

import asyncio
import http.client
import socket
import ssl
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar
from zlib import crc32

import msgspec

from tensorlib._core.errors import (
    AccessDenied,
    Busy,
    Damaged,
    InvalidInput,
    NotFound,
    ServiceUnavailable,
    TensorlibError,
)
from tensorlib._core.fill import write_all
from tensorlib._core.limits import KIB
from tensorlib._core.text import format_size, quoted

from ..work.scratch import Scratch
from . import frame
from .origins import Origin

T = TypeVar("T")

_CONNECT_SECONDS = 5.0
_PIECE = 256 * KIB  # stays in the CPU's cache from the socket, through the checksum, to the file
_REFUSALS: dict[int, type[TensorlibError]] = {400: InvalidInput, 404: NotFound, 429: Busy}


class _Problem(msgspec.Struct):
    type: str = ""
    detail: str = ""


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


class Transfer:
    """Call ``begin``, then ``fill``; and ``close`` in any case."""

    def __init__(
        self, origin: Origin, token: str | None, stall_timeout: float, folder: str | None
    ) -> None:
        self.manifest = Scratch(folder, or_memory=True)
        self._origin = origin
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._stall_timeout = stall_timeout
        # Not a shared pool: silent origins could take all its threads.
        self._thread = ThreadPoolExecutor(1, "tensorlib-fetch")
        self._connection: http.client.HTTPConnection | None = None
        self._response: http.client.HTTPResponse | None = None
        self._socket: socket.socket | None = None
        self._stopped = False
        self._received = 0

    async def begin(self, path: str, outline: bool = False) -> frame.Head:
        if outline:
            self._headers[frame.OUTLINE_HEADER] = "true"
        return await self._watched(self._begin, path)

    async def fill(self, fd: int, position: int, size: int) -> None:
        """Write the data into a file. Raises unless all of it arrived unchanged."""
        await self._watched(self._fill, fd, position, size)

    def close(self) -> None:
        for each in (self._response, self._connection, self._socket):
            if each is not None:
                each.close()
        self.manifest.close()
        self._thread.shutdown(wait=False)

    def damaged(self, reason: object) -> Damaged:
        return Damaged(f"what {self._origin} sent was not kept: {reason}")

    async def _watched(self, step: Callable[..., T], *args: Any) -> T:
        """Run a step while it makes progress. A socket's own timeout would let a trickle go on."""
        future = asyncio.get_running_loop().run_in_executor(self._thread, step, *args)
        try:
            while not future.done():
                before = self._received
                await asyncio.wait([future], timeout=self._stall_timeout)
                if not future.done() and self._received == before:
                    raise ServiceUnavailable(
                        f"{self._origin} sent less than {format_size(_PIECE)} in "
                        f"{self._stall_timeout:g} s; check it and the network, or raise "
                        "--stall-timeout"
                    )
        except BaseException:
            self._stopped = True
            if self._socket is not None:
                with suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)
            # The caller's clean-up closes the file that the thread writes to.
            while not future.done():
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([future])
            future.exception()
            raise
        try:
            return future.result()
        except TensorlibError:
            raise
        except (OSError, http.client.HTTPException, ValueError) as error:
            raise self._cut(_reason(error)) from None

    def _cut(self, reason: str) -> ServiceUnavailable:
        return ServiceUnavailable(
            f"the transfer from {self._origin} was cut after {format_size(self._received)} "
            f"({reason}), and nothing was kept; try again"
        )

    def _connect(self) -> http.client.HTTPConnection:
        scheme, host, port = self._origin
        try:
            plain = socket.create_connection(
                (host, port), min(_CONNECT_SECONDS, self._stall_timeout)
            )
            self._connection = http.client.HTTPConnection(host, port)
            self._connection.sock = plain  # so that ``close`` finds it if the rest fails
            # A second descriptor, by which the event loop can interrupt any read, even under TLS.
            self._socket = plain.dup()
            if self._stopped:
                plain.shutdown(socket.SHUT_RDWR)
            plain.settimeout(None)
            if scheme == "https":
                self._connection.sock = _tls().wrap_socket(plain, server_hostname=host)
        except ssl.SSLCertVerificationError as error:
            raise ServiceUnavailable(
                f"the certificate of {self._origin} is not trusted ({error.verify_message}); "
                "start this service with SSL_CERT_FILE set to its authority"
            ) from None
        except OSError as error:
            raise ServiceUnavailable(
                f"cannot reach {self._origin} ({_reason(error)}); check that its service runs, "
                "and that its --host and --advertise are right"
            ) from None
        return self._connection

    def _begin(self, path: str) -> frame.Head:
        connection = self._connect()
        connection.request("GET", path, headers=self._headers)
        self._response = connection.getresponse()
        if self._response.status != 200:
            raise self._refusal(self._response)
        try:
            return frame.read_head(self._read, self.manifest.write)
        except InvalidInput as error:
            raise self.damaged(error) from None

    def _refusal(self, response: http.client.HTTPResponse) -> TensorlibError:
        origin, status = self._origin, response.status
        if 300 <= status < 400:
            return ServiceUnavailable(
                f"{origin} answered with a redirect, which is never followed; "
                "use the service's own address in --advertise and --peer"
            )
        if status in (401, 403):
            return AccessDenied(
                f"{origin} refused this service's token; start every service with the same "
                "TENSORLIB_READ_TOKEN"
            )
        try:
            problem = msgspec.json.decode(response.read(16 * KIB), type=_Problem)
        except (msgspec.DecodeError, ValueError, RecursionError):
            problem = _Problem()
        if not problem.type.startswith("urn:tensorlib:"):
            return ServiceUnavailable(
                f"{origin} answered with status {status}; check that a tensorlib service is there"
            )
        kind = _REFUSALS.get(status, ServiceUnavailable)
        plain = problem.detail.isprintable() and len(problem.detail) < 1000
        return kind(f"at {origin}, {problem.detail if plain else quoted(problem.detail)}")

    def _fill(self, fd: int, position: int, size: int) -> None:
        buffer, checksum = memoryview(bytearray(min(size, _PIECE))), 0
        for done in range(0, size, _PIECE):
            piece = buffer[: size - done]
            self._read_into(piece)
            checksum = crc32(piece, checksum)
            write_all(fd, piece, position + done)
        try:
            frame.check(self._read, checksum, "data")
        except InvalidInput as error:
            raise self.damaged(f"{error}; try again") from None

    def _read(self, size: int) -> bytes:
        buffer = memoryview(bytearray(size))
        self._read_into(buffer)
        return bytes(buffer)

    def _read_into(self, buffer: memoryview) -> None:
        assert self._response is not None
        while buffer:
            count = self._response.readinto(buffer)
            if not count:
                raise self._cut("the connection was closed")
            self._received += count
            buffer = buffer[count:]


def _reason(error: Exception) -> str:
    # An HTTP error may hold what the other side sent.
    return getattr(error, "strerror", None) or quoted(str(error) or type(error).__name__, 80)
