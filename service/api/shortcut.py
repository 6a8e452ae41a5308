"""The commonest request, a plain descriptor, answered without FastAPI.

Its routing and validation take longer than the answer. Anything unusual, errors included, goes
on to the route, which stays the definition of the behaviour.
"""

from types import SimpleNamespace
from urllib.parse import parse_qsl

from starlette.types import ASGIApp, Receive, Scope, Send

from tensorlib._core.errors import TensorlibError

from ..store.engine import Engine
from .descriptors import descriptor, expose, quick_header, select, view_of
from .exchange import name_in

_PREFIX = b"/v1/tensors/"
_PLAIN = {"member", "slice"}
_ROUTE = SimpleNamespace(name="get_descriptor")  # for the metrics


class Shortcut:
    def __init__(self, app: ASGIApp, engine: Engine) -> None:
        self._app = app
        self._engine = engine

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        plain = scope["method"] == "GET" and scope["raw_path"].startswith(_PREFIX)
        answer = self._answer(scope) if plain else None
        if answer is None:
            await self._app(scope, receive, send)
            return
        version, body = answer
        scope["route"] = _ROUTE
        headers = [
            (b"etag", b'"%d"' % version),
            (b"content-length", b"%d" % len(body)),
            (b"content-type", b"application/json"),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    def _answer(self, scope: Scope) -> tuple[int, bytes] | None:
        pairs = parse_qsl(scope["query_string"].decode("latin-1"), keep_blank_values=True)
        query = dict(pairs)
        if (
            len(query) < len(pairs)
            or query.keys() - _PLAIN
            or b"if-match" in dict(scope["headers"])
        ):
            return None
        try:
            record = self._engine.named(name_in(scope))
            if record.spilled or (header := quick_header(self._engine, record)) is None:
                return None
            expose(record)
            self._engine.catalogue.mark_read(record)
            view = view_of(self._engine, query.get("member"), query.get("slice"))
            body = b"".join(descriptor(select(header, view)))
        except (TensorlibError, OSError):
            return None
        return record.version, body
