"""Refusing the parts of a request that a route would otherwise pass over.

A DELETE with ``member=``, or a PUT with ``replace=false``, would destroy what it meant to keep.
"""

from typing import get_args, get_origin

from fastapi import Request
from fastapi.exceptions import RequestValidationError

_HEADERS = {"if_version": 'If-Match: "VERSION"', "replace": "If-None-Match: *"}


def _fault(key: str, text: str) -> RequestValidationError:
    return RequestValidationError([{"loc": ("query", key), "msg": text}])


async def refuse_unknown(request: Request) -> None:
    if not request.scope["query_string"]:
        return
    fields = {field.alias: field for field in request.scope["route"].dependant.query_params}
    for key in request.query_params:
        if key not in fields:
            remedy = f"it takes {', '.join(fields) or 'none'}"
            if key in _HEADERS:
                remedy = f"send the header {_HEADERS[key]}"
            raise _fault(key, f"this route has no such parameter; {remedy}")
        kinds = get_args(fields[key].field_info.annotation)
        takes_many = any(get_origin(kind) is list for kind in kinds)
        if len(request.query_params.getlist(key)) > 1 and not takes_many:
            raise _fault(key, "the parameter is repeated; give it once")
