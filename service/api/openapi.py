"""What FastAPI cannot work out for the OpenAPI document: bodies, headers, errors and the token."""

from typing import Any, TypeAlias

import msgspec
from fastapi import FastAPI

from tensorlib._formats.registry import FORMATS

from . import problems, schemas

Entry: TypeAlias = dict[str, Any]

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
    503: "The service is short of descriptors, processes or memory",
    507: "The store is full",
}

_components: dict[str, Any] = {}  # the schemas that ``schema_of`` has referred to


def schema_of(kind: Any) -> Entry:
    """Of a msgspec type. Its structs become the document's components."""
    (schema,), components = msgspec.json.schema_components(
        [kind], ref_template="#/components/schemas/{name}"
    )
    _adjust(components)
    _components.update(components)
    return schema


def _adjust(node: Any) -> None:
    """Generators need the type of a Literal, and some require each field that has a default."""
    if isinstance(node, dict):
        if (default := node.pop("default", None)) not in (None, {}):
            text = f"By default {msgspec.json.encode(default).decode()}"
            node["description"] = ". ".join(filter(None, (node.get("description"), text)))
        if isinstance(node.get("enum"), list) and all(type(c) is str for c in node["enum"]):
            node["type"] = "string"
        if node.get("type") == "object" and "properties" not in node:
            node.setdefault("additionalProperties", True)  # or generators make it an empty one
        if {"type": "number"} in (kinds := node.get("anyOf", ())):  # which includes the integers
            node["anyOf"] = [kind for kind in kinds if kind != {"type": "integer"}]
        node = list(node.values())
    for item in node if isinstance(node, list) else ():
        _adjust(item)


def header(description: str, type: str = "string") -> Entry:
    return {"description": description, "schema": {"type": type}}


def _entry(content: Entry, headers: Entry | None) -> Entry:
    return {"content": content} | ({"headers": headers} if headers else {})


def json_body(body: type[msgspec.Struct], headers: Entry | None = None) -> Entry:
    """The entry for a reply whose body is a struct."""
    return _entry({"application/json": {"schema": schema_of(body)}}, headers)


def json_request(body: Any, *examples: Entry) -> Entry:
    """The ``openapi_extra`` of a route whose request's body has a msgspec type."""
    schema = schema_of(body) | ({"examples": list(examples)} if examples else {})
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def error(description: str, headers: Entry | None = None) -> Entry:
    content = {problems.MEDIA_TYPE: {"schema": schema_of(schemas.Problem)}}
    return {"description": description} | _entry(content, headers)


_ERROR_HEADERS = {
    401: {"WWW-Authenticate": header("`Bearer`")},
    415: {"Accept-Encoding": header("`identity`")},
}
_ERRORS = {status: error(text, _ERROR_HEADERS.get(status)) for status, text in _MEANINGS.items()}


def responses(success: Entry | None, *errors: int) -> dict[int | str, Entry]:
    """A route's entries: for status 200, for its own errors, and for those of every route."""
    found: dict[int | str, Entry] = {200: success} if success else {}
    return found | {status: _ERRORS[status] for status in {400, 401, 403, 413, 422, 503, *errors}}


ETAG = {"ETag": header('The version in quotes, such as `"7"`')}
DESCRIPTOR = json_body(schemas.Descriptor, ETAG)

_PLAIN = [
    {"type": "object", "additionalProperties": True},
    *({"type": kind} for kind in ("array", "string", "number", "boolean", "null")),
]
_BUNDLE = {
    "type": "object",
    "description": "A bundle, by key",
    "additionalProperties": {"anyOf": [schema_of(schemas.Values), *_PLAIN]},
}
VALUES = _entry(
    {row.media_type: BINARY for row in FORMATS.values()}
    | {"application/json": {"schema": {"anyOf": [schema_of(schemas.Values), _BUNDLE]}}},
    ETAG
    | {
        "Content-Disposition": header("A file name whose suffix is the format"),
        "Tensorlib-Dtype": header("Of a tensor"),
        "Tensorlib-Shape": header("Of a tensor, such as `2,3`"),
        "Accept-Ranges": header("`bytes`, for npy, raw and safetensors"),
    },
)


class Application(FastAPI):
    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        components = document.setdefault("components", {})
        components.setdefault("schemas", {}).update(sorted(_components.items()))
        # The token is checked by middleware, which FastAPI cannot see.
        components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"token": []}]
        return document
