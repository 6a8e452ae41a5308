"""What every request passes first: the token, or without one the Host and Origin checks."""

import hmac
import re
from time import perf_counter

from fastapi import Response
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tensorlib._core.errors import InvalidInput
from tensorlib._core.text import quoted

from ..settings import Settings, is_loopback
from ..tally import Tally
from ..tokens import Tokens
from .problems import problem

_OPEN = ("/", "/healthz", "/openapi.json", "/docs")
_OPEN_PREFIX = "/console/"  # the page's own files; what it shows needs the token
_QUERY = ("POST", "/v1/query")  # it only reads
_NO_SNIFFING = (b"x-content-type-options", b"nosniff")
# Versions start again in a new store. A browser would join a range that it has kept to one of the
# new store's, or take a 304 for `newer_than` as leave to use the reply that it has kept.
_NO_CACHING = (b"cache-control", b"no-store")
_CLOSE = (b"connection", b"close")
_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)(://(?:[a-z0-9_.-]+|\[[0-9a-f:]+\]))(:[0-9]{1,5})?/?")


def cors_origins(settings: Settings) -> set[str]:
    """Those of --cors-origin, as a browser spells them."""
    found = set()
    for text in map(str.strip, settings.cors_origins):
        if match := _ORIGIN.fullmatch(text.lower()):
            scheme, host, port = match.groups("")
            is_usual = (scheme, port) in (("http", ":80"), ("https", ":443"))
            found.add(scheme + host + ("" if is_usual else port))
        elif text != "*":
            raise InvalidInput(
                f"--cors-origin {quoted(text)} is not an origin; write it like "
                "http://localhost:5173, with no path or wildcard"
            )
        elif not settings.auth:
            raise InvalidInput(
                "--cors-origin '*' with --no-auth would open the store to every web page; name "
                "the origin, or use a token"
            )
        else:
            found.add(text)
    return found


class Guard:
    """ASGI middleware. It also serves HEAD as GET, and times each request for the metrics."""

    def __init__(
        self, app: ASGIApp, tokens: Tokens | None, tally: Tally, origins: set[str]
    ) -> None:
        self._app = app
        self._tokens = None if tokens is None else [token.encode() for token in tokens]
        self._tally = tally
        self._origins = origins
        # A preflight has no token, so it is answered first. Refusals get the headers too, so that
        # a page can read them. Cookies are never allowed, which is what lets "*" expose them all.
        self._shared = CORSMiddleware(
            self._admit,
            list(origins),
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["*"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = perf_counter()
        if scope["method"] == "HEAD":  # uvicorn keeps its own scope, and so drops the body
            scope = {**scope, "method": "GET", "head_only": True}
        headers: dict[bytes, bytes] = dict(scope["headers"])

        async def observe(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], _NO_SNIFFING]
                if scope["path"].startswith("/v1/"):
                    message["headers"].append(_NO_CACHING)
                status, route = message["status"], getattr(scope.get("route"), "name", "other")
                error = str(status) if status >= 400 else None
                # uvicorn closes after a failure. And a client that expects a 100 may keep its body
                # back, so that its next request would pass for it.
                closing = error and (status == 500 or b"expect" in headers)
                if closing and _CLOSE[0] not in dict(message["headers"]):
                    message["headers"].append(_CLOSE)
                self._tally.add("http", route, perf_counter() - began, error)
            await send(message)

        await (self._shared if self._allows(headers) else self._admit)(scope, receive, observe)

    def _allows(self, headers: dict[bytes, bytes]) -> bool:
        origin = headers.get(b"origin")
        return origin is not None and not self._origins.isdisjoint(("*", origin.decode("latin-1")))

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._refusal(scope, dict(scope["headers"])) or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope, headers: dict[bytes, bytes]) -> Response | None:
        if b"transfer-encoding" in headers and _is_compressed(scope):
            return problem(501, "the only Transfer-Encoding is chunked; send the bytes as they are")
        if self._tokens is None:
            return _refuse_other_origins(headers, self._allows(headers))
        if scope["path"] in _OPEN or scope["path"].startswith(_OPEN_PREFIX):
            return None
        scheme, _, offered = headers.get(b"authorization", b"").partition(b" ")
        full, read_only = (hmac.compare_digest(offered.strip(), token) for token in self._tokens)
        if scheme.lower() != b"bearer" or not (full or read_only):
            detail = "send the header 'Authorization: Bearer TOKEN'; `tensorlib token` prints it"
            return problem(401, detail, "AccessDenied", {"WWW-Authenticate": "Bearer"})
        method, path = scope["method"], scope["path"]
        # Even a GET changes a draft, by starting its idle time again.
        reads = (method == "GET" and not path.startswith("/v1/drafts/")) or (method, path) == _QUERY
        if not full and not reads:
            detail = "this token is read-only; `tensorlib token` prints the one that can write"
            return problem(403, detail, "AccessDenied")
        return None


def _is_compressed(scope: Scope) -> bool:
    """The parser undoes the chunks, and would pass any coding beneath them off as the body."""
    fields = b",".join(value for name, value in scope["headers"] if name == b"transfer-encoding")
    return bool(set(fields.lower().replace(b",", b" ").split()) - {b"chunked", b"identity"})


def _refuse_other_origins(headers: dict[bytes, bytes], is_allowed: bool) -> Response | None:
    """With no token, any web page could use the service: directly, or by rebinding its name."""
    host = headers.get(b"host", b"").decode("latin-1")
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    origin = headers.get(b"origin")
    if not is_loopback(name):
        detail = "with --no-auth the Host header must be localhost or a loopback address"
    elif (
        origin is not None
        and not is_allowed
        and origin.decode("latin-1").partition("://")[2] != host
    ):
        detail = "with --no-auth other origins are refused; allow this one with --cors-origin"
    else:
        return None
    return problem(403, detail, "AccessDenied")
