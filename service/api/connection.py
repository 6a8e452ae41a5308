"""One HTTP connection. uvicorn's parser has no bound on the size of headers, or on their pace."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tensorlib import _limits

_HEAD_SECONDS = 30.0


class BoundedProtocol(HttpToolsProtocol):
    _unexplained = 0  # bytes since the last that belonged to a body or ended a request
    _in_head = True
    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._deadline = self.loop.call_later(_HEAD_SECONDS, transport.close)

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_deadline()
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

    def _cancel_deadline(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None
