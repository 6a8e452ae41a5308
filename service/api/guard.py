"""What every request passes first: the token, or without one the Host and Origin checks."""

import hmac
from time import perf_counter

from fastapi import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..settings import is_loopback
from ..tally import Tally
from ..tokens import Tokens
from .problems import problem

_OPEN = ("/", "/healthz", "/openapi.json", "/docs")
_OPEN_PREFIX = "/console/"  # the page's own files; what it shows needs the token
_NO_SNIFFING = (b"x-content-type-options", b"nosniff")
_CLOSE = (b"connection", b"close")


class Guard:
    """ASGI middleware. It also serves HEAD as GET, and times each request for the metrics."""

    def __init__(self, app: ASGIApp, tokens: Tokens | None, tally: Tally) -> None:
        self._app = app
        self._tokens = None if tokens is None else [token.encode() for token in tokens]
        self._tally = tally

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = perf_counter()
        if scope["method"] == "HEAD":  # uvicorn keeps its own scope, and so drops the body
            scope = {**scope, "method": "GET", "head_only": True}
        headers: dict[bytes, bytes] = dict(scope["headers"])

        async def observe(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], _NO_SNIFFING]
                status, route = message["status"], getattr(scope.get("route"), "name", "other")
                error = str(status) if status >= 400 else None
                # uvicorn closes after a failure. And a client that expects a 100 may keep its body
                # back, so that its next request would pass for it.
                closing = error and (status == 500 or b"expect" in headers)
                if closing and _CLOSE[0] not in dict(message["headers"]):
                    message["headers"].append(_CLOSE)
                self._tally.add("http", route, perf_counter() - began, error)
            await send(message)

        await (self._refusal(scope, headers) or self._app)(scope, receive, observe)

    def _refusal(self, scope: Scope, headers: dict[bytes, bytes]) -> Response | None:
        if b"transfer-encoding" in headers and _is_compressed(scope):
            return problem(501, "the only Transfer-Encoding is chunked; send the bytes as they are")
        if self._tokens is None:
            return _refuse_other_origins(headers)
        if scope["path"] in _OPEN or scope["path"].startswith(_OPEN_PREFIX):
            return None
        scheme, _, offered = headers.get(b"authorization", b"").partition(b" ")
        full, read_only = (hmac.compare_digest(offered.strip(), token) for token in self._tokens)
        if scheme.lower() != b"bearer" or not (full or read_only):
            detail = "send the header 'Authorization: Bearer TOKEN'; `tensorlib token` prints it"
            return problem(401, detail, "AccessDenied", {"WWW-Authenticate": "Bearer"})
        if not full and scope["method"] != "GET":
            detail = "this token is read-only; `tensorlib token` prints the one that can write"
            return problem(403, detail, "AccessDenied")
        return None


def _is_compressed(scope: Scope) -> bool:
    """The parser undoes the chunks, and would pass any coding beneath them off as the body."""
    fields = b",".join(value for name, value in scope["headers"] if name == b"transfer-encoding")
    return bool(set(fields.lower().replace(b",", b" ").split()) - {b"chunked", b"identity"})


def _refuse_other_origins(headers: dict[bytes, bytes]) -> Response | None:
    """With no token, any web page could use the service: directly, or by rebinding its name."""
    host = headers.get(b"host", b"").decode("latin-1")
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    origin = headers.get(b"origin")
    if not is_loopback(name):
        detail = "with --no-auth the Host header must be localhost or a loopback address"
    elif origin is not None and origin.decode("latin-1").partition("://")[2] != host:
        detail = "with --no-auth requests from other origins are refused; use a token instead"
    else:
        return None
    return problem(403, detail, "AccessDenied")
