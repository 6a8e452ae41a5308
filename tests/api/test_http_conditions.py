"""Conditional requests and PUT, against RFC 9110."""

import gzip

import numpy as np
import pytest
from test_http import problem

REQUESTS = [
    ("GET", "tensors"),
    ("GET", "data"),
    ("GET", "preview"),
    ("GET", "holders"),
    ("PUT", "tensors"),
    ("DELETE", "tensors"),
]


def is_allowed(http, store, method, route, header, lines):
    handle = store.put("a", np.arange(3))
    headers = [(header, line.format(handle.version)) for line in lines]
    body = b"[1]" if method == "PUT" else None
    reply = http.request(method, f"/v1/{route}/a", headers=headers, content=body)
    if not reply.is_success:
        assert header in problem(reply, 412) and store.get("a").handle == handle
    return reply.is_success


@pytest.mark.parametrize(("method", "route"), REQUESTS)
def test_if_match_compares_strongly(http, store, method, route):
    for lines in (['"{}"'], ["{}"], ["*"], ['W/"0" ,"{}"'], ['"0"', '"{}"']):
        assert is_allowed(http, store, method, route, "If-Match", lines), lines
    for lines in (['W/"{}"'], ['"0"'], ['"*"'], ['"0,{}"'], ['"0{}"'], [""]):
        assert not is_allowed(http, store, method, route, "If-Match", lines), lines


@pytest.mark.parametrize("method", ["PUT", "DELETE"])
def test_if_none_match_compares_weakly(http, store, method):
    for lines in (['"{}"'], ['W/"{}"'], ["*"], ['"0"', '"{}"']):
        assert not is_allowed(http, store, method, "tensors", "If-None-Match", lines), lines
    for lines in (['"0"'], ['"*"']):
        assert is_allowed(http, store, method, "tensors", "If-None-Match", lines), lines


@pytest.mark.parametrize(
    ("headers", "status", "said"),
    [
        ([("Content-Range", "bytes 0-21/100")], 400, "Content-Range"),
        ([("Content-Encoding", "identity"), ("Content-Encoding", "gzip")], 415, "Content-Encoding"),
    ],
)
def test_a_body_that_is_not_the_whole_tensor_replaces_nothing(http, store, headers, status, said):
    handle = store.put("a", np.zeros(100, "u1"))
    reply = http.put("/v1/tensors/a?dtype=u1", content=gzip.compress(b"ab"), headers=headers)
    assert said in problem(reply, status) and store.get("a").handle == handle


def test_a_transfer_coding_is_not_taken_for_the_values(shared_service, store):
    from http.client import HTTPConnection

    connection = HTTPConnection(shared_service.url.removeprefix("http://"))
    headers = {
        "Authorization": f"Bearer {shared_service.token}",
        "Transfer-Encoding": "gzip, chunked",
    }
    body = gzip.compress(b"ab")
    target = f"/v1/tensors/a?dtype=u1&shape={len(body)}"
    connection.request("PUT", target, body, headers, encode_chunked=True)
    assert connection.getresponse().status == 501 and "a" not in store
    connection.close()


def test_405_lists_every_method_of_the_resource(http):
    assert http.post("/v1/tensors/a").headers["allow"] == "DELETE, GET, HEAD, PATCH, PUT"
    assert http.post("/v1/data/a").headers["allow"] == "GET, HEAD, PUT"
