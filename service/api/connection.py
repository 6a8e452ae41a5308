"""One HTTP connection. uvicorn does not bound the size of headers, or a client's silence."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tensorlib import _limits

_HEAD_SECONDS = 30.0


class BoundedProtocol(HttpToolsProtocol):
    stall_timeout = 30.0
    _stalling: asyncio.TimerHandle | None = None
    _unexplained = 0  # bytes since the last that belonged to a body or ended a request
    _in_head = True
    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._deadline = self.loop.call_later(_HEAD_SECONDS, transport.close)

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_deadline()
        if self._stalling is not None:
            self._stalling.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unexplained += len(data)
        super().data_received(data)
        if self._unexplained > _limits.REQUEST_HEAD_BYTES:
            self.send_400_response("The request's headers are too long.")
        elif self._in_head and self._deadline is None:
            self._deadline = self.loop.call_later(_HEAD_SECONDS, self.transport.close)

    def on_message_begin(self) -> None:
        self._in_head = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._in_head = False
        self._cancel_deadline()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unexplained = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._unexplained = 0
        super().on_message_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_reader(-1)

    def resume_writing(self) -> None:
        if self._stalling is not None:
            self._stalling.cancel()
        super().resume_writing()

    def _watch_reader(self, unsent_before: int) -> None:
        """Drop a client that has stopped reading: its download would hold the tensor for ever."""
        unsent = self.transport.get_write_buffer_size()
        if unsent == unsent_before:
            self.transport.abort()
        else:
            self._stalling = self.loop.call_later(self.stall_timeout, self._watch_reader, unsent)

    def _cancel_deadline(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None
