"""One HTTP connection: uvicorn's protocol, with a bound on every state and a close in stages.

uvicorn alone limits neither a request's head, nor a pipeline, nor a client's silence. It also drops
the body of a request that offers an upgrade, and closes while the client is still sending.
"""

import asyncio
import fcntl
import math
import socket
import struct
import termios
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from tensorlib._core import limits

_HEAD_SECONDS = 30.0
_IDLE_SECONDS = 5.0
# A slow client's kernel acknowledges in bursts, however steadily the client reads, and some
# clients pause after a burst. So each so many bytes earn a stall timeout, up to a limit.
_CREDIT_BYTES = 32 * limits.KIB
_CREDIT_STALLS = 20
_DISCARD_STALLS = 10  # the rest of a refused upload is read for this many stall timeouts at most
_DISCARD_MALFORMED_BYTES = 4 * limits.MIB
_TLS_RECORD_BYTES = 16 * limits.KIB
# The parser cannot be paused, so it is given pieces, and between two it can wait.
_HEAD_PIECE_BYTES = 4 * limits.KIB
_BODY_PIECE_BYTES = 64 * limits.KIB
_CHUNKS_AT_ONCE = 1000
# The kernel's buffer keeps a download fast. Ours only lets a small reply go out in one write.
_WRITE_BUFFER_BYTES = 4 * limits.KIB
_NOTHING = memoryview(b"")
_BYTES_ACKED = struct.Struct("120xQ")  # in the kernel's struct tcp_info


class _Transport:
    """What uvicorn takes for the transport, so that closing and resuming are ours to decide."""

    def __init__(self, real: asyncio.Transport, close: Callable[[], None]) -> None:
        self.real = real
        self.close = close
        self.write = real.write
        self.get_extra_info = real.get_extra_info
        self.pause_reading = real.pause_reading
        self.closing = False
        self.unparsed = _NOTHING
        self._socket = real.get_extra_info("socket")

    def is_closing(self) -> bool:
        return self.closing or self.real.is_closing()

    def resume_reading(self) -> None:
        if not self.unparsed:
            self.real.resume_reading()

    def undelivered(self) -> int:
        """Bytes that the client has not acknowledged. Megabytes of them can be in the kernel."""
        in_kernel = 0
        with suppress(OSError, ValueError):  # closed meanwhile, or a sandbox
            (in_kernel,) = struct.unpack("i", fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4)))
        return in_kernel + self.real.get_write_buffer_size()

    def delivered(self) -> int:
        """Bytes that the client has acknowledged since it connected; 0 if that is unknown."""
        count = 0
        with suppress(OSError, ValueError, struct.error):
            info = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED.size)
            (count,) = _BYTES_ACKED.unpack(info)
        return count

    def reset_on_close(self, enabled: bool) -> None:
        """Have any close be a reset, even the kernel's own when this process dies."""
        with suppress(OSError, ValueError):
            linger = struct.pack("ii", enabled, 0)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)

    def reset(self) -> None:
        """Unlike a close, this frees the kernel's buffer, and cannot pass for a reply's end."""
        self.reset_on_close(True)
        self.real.abort()


class BoundedProtocol(HttpToolsProtocol):
    """uvicorn's protocol. A timer runs ``_check``, and ``_current_wait`` lists every deadline."""

    stall_timeout = 30.0
    url = b""
    _in_body = False
    _malformed: str | None = None  # the 400 that follows the replies to earlier requests
    _head_bytes = 0  # read since the last byte of a body, or since the last request ended
    _chunks = 0  # of a body, parsed since the event loop last had control
    # These three count up, so that ``_check`` can see progress.
    _received = 0
    _drains = 0
    _replies = 0
    _replied_at = 0.0
    _state: object = None
    _state_since = 0.0
    _delivered = 0
    _credit = 0.0  # seconds

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        transport.set_write_buffer_limits(_WRITE_BUFFER_BYTES, 0)
        self._wire = _Transport(transport, self._close)
        self._pending: deque[RequestResponseCycle] = deque()
        super().connection_made(cast(asyncio.Transport, self._wire))
        self._check_later()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._abandon_requests()
        self._wire.close = self._wire.real.close  # or the two would be garbage in a cycle
        super().connection_lost(exc)

    # Reading

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        wire = self._wire
        if self._malformed:
            self._head_bytes += len(data)
            if self._head_bytes > _DISCARD_MALFORMED_BYTES:
                wire.reset()
        elif not wire.closing:
            wire.unparsed = memoryview(bytes(wire.unparsed) + data if wire.unparsed else data)
            self._parse()

    def _parse(self) -> None:
        wire = self._wire
        self._chunks = 0
        while wire.unparsed and not self.pipeline:
            if self._chunks > _CHUNKS_AT_ONCE:
                self.loop.call_soon(self._resume_parsing)
                break
            data, size = wire.unparsed, _BODY_PIECE_BYTES if self._in_body else _HEAD_PIECE_BYTES
            piece, wire.unparsed = data[:size], data[size:] if len(data) > size else _NOTHING
            self._head_bytes += len(piece)
            try:
                self.parser.feed_data(piece)
            except httptools.HttpParserUpgrade as offer:
                self._decline_upgrade(data[offer.args[0] :])
            except httptools.HttpParserError:
                self._refuse(self._long_url() or "Invalid HTTP request received.")
            if self._head_bytes > limits.REQUEST_HEAD_BYTES and not self._malformed:
                self._refuse(self._long_url() or "The request's headers are too long.")
        if wire.unparsed:
            wire.pause_reading()

    def _long_url(self) -> str | None:
        if len(self.url) <= limits.URL_BYTES:
            return None
        return (
            f"The URL is longer than {limits.URL_BYTES} bytes. If it has a list of rows, take at "
            f"most {limits.TAKE_ROWS} at a time, or use POST /v1/query."
        )

    def _resume_parsing(self) -> None:
        if self._wire.unparsed:
            self._parse()
            if not self.flow.read_paused:
                self._wire.resume_reading()

    def _decline_upgrade(self, rest: memoryview) -> None:
        """The parser skips the body of such a request, so a new one reads it without the offer."""
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        if method == b"CONNECT":
            self._refuse("This is not a proxy.")
            return
        lines = [b"%s %s HTTP/%s" % (method, self.url, version)]
        lines += [b"%s:%s" % field for field in self.headers if field[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self._head_bytes = 0
        self._wire.unparsed = memoryview(b"\r\n".join([*lines, b"", rest]))

    def on_headers_complete(self) -> None:
        if reason := self._long_url():  # httptools 0.6 would silently cut its query short
            raise ValueError(reason)
        if self.parser.should_upgrade():
            return
        if self.parser.get_http_version() == "1.0":  # it is the connection's last request
            self.app, self.expect_100_continue = self._serve_unchunked, False
        super().on_headers_complete()
        self._pending.append(self.cycle)
        self._in_body = True
        self.headers = []  # trailers go here, and must not pass for the request's headers

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        self._chunks += 1
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._in_body:
            self._in_body = False
            self._head_bytes = 0
            super().on_message_complete()

    # Replying

    async def _serve_unchunked(self, scope: Any, receive: Any, send: Any) -> None:
        """HTTP/1.0 has no chunks: a body of unknown length ends with the connection."""
        cycle, wire = send.__self__, self._wire
        # Only a reset tells the client that such a body is cut short. With no write buffer, the
        # kernel has all of the body by the time that its end is sent.
        wire.real.set_write_buffer_limits(1, 0)  # under TLS, 0 would pause for ever

        async def send_plainly(message: Any) -> None:
            cycle.chunked_encoding = False
            cycle.expected_content_length = len(message.get("body", b""))
            if not cycle.response_started:
                wire.reset_on_close(True)
            await send(message)
            if cycle.response_complete:
                wire.reset_on_close(False)

        await self.config.loaded_app(scope, receive, send_plainly)

    def on_response_complete(self) -> None:
        if self._pending:
            self._pending.popleft()
        self._replies += 1
        self._replied_at = self.loop.time()
        super().on_response_complete()
        if self._malformed:
            self._refuse_in_order(self._malformed)
        self._resume_parsing()

    def resume_writing(self) -> None:
        self._drains += 1
        super().resume_writing()

    def _refuse(self, reason: str) -> None:
        self.logger.warning(reason)
        self._malformed, self._wire.unparsed = reason, _NOTHING
        self._refuse_in_order(reason)

    def _refuse_in_order(self, reason: str) -> None:
        """A 400 that was sent at once would land inside the body of an earlier reply."""
        if self._wire.closing or (self._pending and not self._pending[0].more_body):
            return
        if self._in_body and self.cycle.response_started:
            self._close()
        else:
            self.send_400_response(reason)

    # Closing

    def _abandon_requests(self) -> None:
        """uvicorn tells only the last of a pipeline, which is not the one that is running."""
        self._wire.closing, self._wire.unparsed = True, _NOTHING
        self.pipeline.clear()
        while self._pending:
            cycle = self._pending.popleft()
            cycle.disconnected = True
            cycle.message_event.set()
        self.flow.resume_writing()

    def _close(self) -> None:
        """Stop writing but read on, as a close with input unread resets the reply away."""
        wire = self._wire
        if wire.is_closing():
            return
        is_cut = any(c.response_started and not c.response_complete for c in self._pending)
        self._abandon_requests()
        if is_cut:
            wire.reset()
            return
        self._replied_at = self.loop.time()
        wire.resume_reading()
        if wire.real.can_write_eof():
            wire.real.write_eof()
        elif not self._in_body and wire.undelivered() <= _TLS_RECORD_BYTES:
            wire.real.close()  # with more to send, uvloop's 30 s for a TLS close could cut it off

    def shutdown(self) -> None:
        if self._pending:
            super().shutdown()
        else:
            self._wire.real.close()

    # Deadlines

    def timeout_keep_alive_handler(self) -> None:
        """Left to ``_check``: uvicorn counts from a reply's last write, not from its delivery."""

    def _check_later(self) -> None:
        interval = min(self.stall_timeout / 4, 1)
        self._timer = self.loop.call_later(interval, self._check, interval)

    def _check(self, elapsed: float) -> None:
        """End the connection once it has been in one state for longer than that state allows."""
        self._check_later()
        wire, now = self._wire, self.loop.time()
        undelivered = wire.undelivered()
        self._update_credit(elapsed if undelivered else 0)
        state, timeout = self._current_wait(undelivered, now)
        if state != self._state:
            self._state, self._state_since = state, now
        if now - self._state_since < timeout:
            return
        if undelivered:
            wire.reset()
        elif wire.real.is_closing():
            wire.real.abort()
        else:
            wire.real.close()

    def _update_credit(self, waited: float) -> None:
        """Add what the client has earned by reading, and take off the time spent waiting for it."""
        before, self._delivered = self._delivered, max(self._delivered, self._wire.delivered())
        earned = (self._delivered - before) / _CREDIT_BYTES * self.stall_timeout
        most = _CREDIT_STALLS * self.stall_timeout
        self._credit = max(0, min(self._credit + earned - waited, most))

    def _current_wait(self, undelivered: int, now: float) -> tuple[object, float]:
        """What the connection waits for, as a value that any progress changes, and for how long."""
        if undelivered:
            timeout = math.inf if self._credit else self.stall_timeout
            return ("reader", undelivered, self._drains, self._replies), timeout
        if self._pending:  # a route, which bounds its own waits
            return "route", math.inf
        if self._in_body:
            overdue = now - self._replied_at > _DISCARD_STALLS * self.stall_timeout
            return ("refused body", self._received), 0 if overdue else self.stall_timeout
        if self._wire.closing:
            return "close", 0
        if self._head_bytes or not self._replies:
            return ("head", self._replies), _HEAD_SECONDS
        return ("request", self._replies), _IDLE_SECONDS
