"""What FastAPI cannot work out for the OpenAPI document: bodies, errors and the token."""

from typing import Any

import msgspec
from fastapi import FastAPI

from . import problems
from .schemas import Problem

BINARY = {"schema": {"type": "string", "format": "binary"}}

_MEANINGS = {
    400: "Malformed input",
    401: "No token, or a wrong one",
    403: "A read-only token, or a foreign Host or Origin",
    404: "No such name, member or version",
    408: "The upload stalled",
    412: "If-Match or If-None-Match does not hold",
    413: "Past a limit",
    415: "The body has a Content-Encoding",
    422: "A bad parameter, or a value that the format cannot hold",
    429: "Too many requests are waiting",
    507: "The store is full",
}
_PROBLEM = {problems.MEDIA_TYPE: {"schema": msgspec.json.schema(Problem)["$defs"]["Problem"]}}

_components: dict[str, Any] = {}  # the schemas that ``json_body`` has referred to


def json_body(body: type[msgspec.Struct]) -> dict[str, Any]:
    """The entry for a reply whose body is one of the classes in schemas.py."""
    (schema,), components = msgspec.json.schema_components(
        [body], ref_template="#/components/schemas/{name}"
    )
    _components.update(components)
    return {"content": {"application/json": {"schema": schema}}}


def responses(success: dict[str, Any] | None, *errors: int) -> dict[int | str, dict[str, Any]]:
    """A route's entries: for status 200, for its own errors, and for those of every route."""
    found: dict[int | str, dict[str, Any]] = {200: success} if success else {}
    for status in sorted({400, 401, 403, 413, 422, *errors}):
        found[status] = {"description": _MEANINGS[status], "content": _PROBLEM}
    return found


class Application(FastAPI):
    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        components = document.setdefault("components", {})
        components.setdefault("schemas", {}).update(sorted(_components.items()))
        # The token is checked by middleware, which FastAPI cannot see.
        components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"token": []}]
        return document
