"""Holding real replies against the OpenAPI document."""

import re
from functools import cache

# Those of HTTP itself, which no operation lists.
_GENERAL = re.compile(
    "date|connection|transfer-encoding|content-(type|length)|cache-control|vary"
    "|x-content-type-options|access-control-.*"
)


@cache
def _paths(service):
    with service.http() as http:
        paths = http.get("/openapi.json").json()["paths"]
    patterns = (re.sub(r"\{\w+\}", "[^/]+", path.replace("{name}", ".*")) for path in paths)
    return dict(zip(patterns, paths.values(), strict=True))


def check_reply(service, reply):
    """Fail if the reply has a status or a header that its operation does not declare."""
    path, status = reply.request.url.raw_path.decode().partition("?")[0], reply.status_code
    method = reply.request.method.lower().replace("head", "get")
    for pattern, operations in _paths(service).items():
        if method in operations and re.fullmatch(pattern, path):
            where, responses = operations[method]["operationId"], operations[method]["responses"]
            assert str(status) in responses, f"{where} does not declare {status}"
            declared = set(map(str.lower, responses[str(status)].get("headers", ())))
            extra = {name for name in reply.headers if not _GENERAL.fullmatch(name)} - declared
            assert not extra, f"{where} does not declare {extra} for {status}"
