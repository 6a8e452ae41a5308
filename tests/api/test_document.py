"""The OpenAPI document has all that a generator of clients needs.

The `http` fixture checks the other half: that each reply's status and headers are declared.
"""

import re

import httpx
import pytest
from support.document import check_reply


@pytest.fixture
def document(http):
    return http.get("/openapi.json").json()


def operations(document):
    return [operation for methods in document["paths"].values() for operation in methods.values()]


def is_typed(schema):
    if "anyOf" in schema:
        return all(map(is_typed, schema["anyOf"]))
    return "$ref" in schema or "type" in schema


def test_every_operation_has_a_short_id_of_its_own_and_a_description(document):
    ids = [operation["operationId"] for operation in operations(document)]
    assert len(set(ids)) == len(ids)
    for operation in operations(document):
        assert re.fullmatch(r"[a-z]+(_[a-z]+){0,2}", operation["operationId"])
        assert operation["description"] and operation["tags"]


def test_every_body_event_header_and_parameter_has_a_type(document):
    for operation in operations(document):
        where, replies = operation["operationId"], operation["responses"]
        headers = [each for reply in replies.values() for each in reply.get("headers", {}).values()]
        parameters = operation.get("parameters", [])
        for field in (*headers, *parameters):
            assert is_typed(field["schema"]), (where, field)
            assert field.get("in") == "query" or field.get("description"), (where, field)
        for status, reply in replies.items():
            assert bool(reply.get("content")) != (status in ("204", "304")), (where, status)
            assert status < "400" or list(reply["content"]) == ["application/problem+json"], where
        for body in (*replies.values(), operation.get("requestBody", {})):
            for kind, media in body.get("content", {}).items():
                assert is_typed(media.get("schema", {})), (where, kind)
    for name, schema in document["components"]["schemas"].items():
        for key, field in schema["properties"].items():
            assert is_typed(field) or (name, key) == ("JsonUpload", "data"), (name, key)


def test_an_undeclared_status_or_header_is_noticed(shared_service):
    request = httpx.Request("GET", "http://localhost/v1/data/a/b?slice=0")
    check_reply(shared_service, httpx.Response(200, headers={"ETag": '"1"'}, request=request))
    for status, headers in ((202, {}), (200, {"Tensorlib-New": "1"})):
        with pytest.raises(AssertionError, match="get_data does not declare"):
            check_reply(shared_service, httpx.Response(status, headers=headers, request=request))
