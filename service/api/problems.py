"""Errors as RFC 9457 problem documents."""

import logging
from collections.abc import Mapping
from http import HTTPStatus

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Match

import tensorlib as tl
from tensorlib._core.text import quoted

from .. import failures
from ..store.engine import LARGEST
from .schemas import Problem

log = logging.getLogger("tensorlib")

MEDIA_TYPE = "application/problem+json"

_STATUSES: tuple[tuple[type[Exception], int], ...] = (
    (tl.NotFound, 404),
    (tl.AlreadyExists, 412),
    (tl.VersionConflict, 412),
    (tl.StoreFull, 507),
    (tl.Busy, 429),
    (tl.QueueFull, 429),
    (tl.EndOfStream, 410),
    (tl.AccessDenied, 403),
    (tl.LimitExceeded, 413),
    (tl.InvalidInput, 400),
    (tl.UnsupportedType, 422),
    (tl.ServiceUnavailable, 503),
)


def problem(
    status: int, detail: str, kind: str | None = None, headers: Mapping[str, str] | None = None
) -> Response:
    body = Problem(
        type=f"urn:tensorlib:{kind}" if kind else "about:blank",
        title=HTTPStatus(status).phrase,
        status=status,
        detail=detail.encode(errors="backslashreplace").decode(),
    )
    return Response(msgspec.json.encode(body), status, headers, MEDIA_TYPE)


def _allow(request: Request) -> dict[str, str]:
    """The router's own names the methods of only the first route with that path."""
    methods = [
        method
        for method in ("DELETE", "GET", "HEAD", "PATCH", "POST", "PUT")
        for scope in [{**request.scope, "method": "GET" if method == "HEAD" else method}]
        if any(route.matches(scope)[0] == Match.FULL for route in request.app.routes)
    ]
    return {"Allow": ", ".join(methods)}


async def _handle(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        if error.status_code == 304:  # which has no body
            return Response(None, 304, error.headers)
        headers = _allow(request) if error.status_code == 405 else error.headers
        return problem(error.status_code, error.detail, headers=headers)
    if isinstance(error, RequestValidationError):
        faults = (f"{quoted(fault['loc'][-1])}: {fault['msg']}" for fault in error.errors())
        return problem(422, "; ".join(faults), "InvalidInput")
    if isinstance(error, ClientDisconnect):
        return problem(400, "the request was cut off")
    if not isinstance(error, tl.TensorlibError):
        if shortage := failures.explain(error):
            return problem(503, str(shortage), "ServiceUnavailable")
        if isinstance(error, OSError):
            log.error("%s %s failed", request.method, quoted(request.scope["path"]), exc_info=error)
        return problem(500, "the service failed; its log has the details")
    status = next((status for kind, status in _STATUSES if isinstance(error, kind)), 500)
    kind = next(base.__name__ for base in type(error).__mro__ if base.__name__ in tl.__all__)
    detail = str(error)
    if kind == "StoreFull" and request.scope["path"].startswith("/v1/objects"):
        # Another node passes this on to its own users, who may not see the names here.
        detail = detail.partition(LARGEST)[0]
    return problem(status, detail, kind)


async def _handle_refusal(request: Request, error: Exception) -> Response:
    response = await _handle(request, error)
    # The frames of a traceback would keep their tensors held until the next garbage collection.
    error.__traceback__ = error.__context__ = None
    return response


def install(app: FastAPI) -> None:
    refusals = (tl.TensorlibError, HTTPException, RequestValidationError, ClientDisconnect)
    for kind in (*refusals, OSError, MemoryError):
        app.add_exception_handler(kind, _handle_refusal)
    app.add_exception_handler(Exception, _handle)
