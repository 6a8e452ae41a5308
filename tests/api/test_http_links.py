"""New names and versions over HTTP: PATCH, and PUT with from=."""

import time

import numpy as np
import pytest
from support import MIB, pattern
from support.requests import problem

import tensorlib as tl

VALUE = np.arange(24.0).reshape(4, 6)


def test_a_patch_changes_only_what_it_names_and_copies_nothing(http, store):
    store.put("a/b", large := pattern(4 * MIB), metadata={"a": 1}, ttl=600, evictable=True)
    first = http.get("/v1/tensors/a/b").json()
    reply = http.patch("/v1/tensors/a/b", json={"metadata": {"b": "é" * 100_000}})
    second = reply.json()
    assert reply.headers["etag"] == f'"{second["version"]}"' != f'"{first["version"]}"'
    assert second["metadata"] == store.info("a/b").metadata == {"b": "é" * 100_000}
    for key in ("file", "byte_offset", "expires", "evictable"):
        assert second[key] == first[key]
    third = http.patch("/v1/tensors/a/b", json={"ttl": None}).json()
    assert (third["expires"], third["metadata"]) == (None, second["metadata"])
    moved = http.patch("/v1/tensors/a/b", json={"name": "c/d", "ttl": 5000, "metadata": {}}).json()
    assert (moved["name"], moved["metadata"], moved["file"]) == ("c/d", {}, first["file"])
    assert moved["expires"] > time.time() + 1000
    assert store.list() == ["c/d"] and (store.get("c/d").numpy() == large).all()


def test_a_patch_honours_conditions_and_taken_names(http, store):
    version = store.put("x", VALUE).version
    store.put("y", [1])
    problem(http.patch("/v1/tensors/x", json={}, headers={"If-Match": f'"{version + 9}"'}), 412)
    assert "replacing" in problem(http.patch("/v1/tensors/x", json={"name": "y"}), 412)
    problem(http.patch("/v1/tensors/none", json={}), 404)
    change, headers = {"name": "y", "replace": True}, {"If-Match": f'"{version}"'}
    assert http.patch("/v1/tensors/x", json=change, headers=headers).status_code == 200
    assert store.list() == ["y"] and store.get("y").tolist() == VALUE.tolist()


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b'{"ttl": 0}', 400),
        (b'{"ttl": NaN}', 400),
        (b'{"name": ""}', 400),
        (b'{"name": null}', 400),
        (b'{"name": "a//b"}', 400),
        (b'{"name": "\\ud800"}', 400),
        (b'{"metadata": []}', 400),
        (b'{"metadata": {"a": "\\ud800"}}', 400),
        (b'{"shape": [24]}', 400),
        pytest.param(b'{"metadata": {"a": "%s"}}' % (b"x" * MIB), 413, id="long"),
    ],
)
def test_a_bad_patch_changes_nothing(http, store, body, status):
    version = store.put("x", VALUE).version
    problem(http.patch("/v1/tensors/x", content=body), status)
    assert store.list() == ["x"] and store.info("x").version == version


def test_from_names_a_view_a_member_or_rows(http, store):
    store.put("a/b", {"w": VALUE, "text": tl.column(list("abcd"))}, metadata={"a": 1})
    query = {"from": "a/b", "member": "w", "slice": "::-2,1:", "metadata": '{"b": 2}', "ttl": 99}
    reply = http.put("/v1/tensors/view", params=query, headers={"If-None-Match": "*"})
    assert reply.status_code == 201 and reply.json()["expires"]
    assert reply.json()["file"] == http.get("/v1/tensors/a/b").json()["file"]
    problem(http.put("/v1/tensors/view", params=query, headers={"If-None-Match": "*"}), 412)
    assert http.put("/v1/tensors/a/b?from=a/b&slice=1:3").status_code == 200
    assert list(store.get("a/b")["text"]) == ["b", "c"]
    store.delete("a/b")
    view = store.get("view")
    assert (view.tolist(), view.metadata) == (VALUE[::-2, 1:].tolist(), {"b": 2})


@pytest.mark.parametrize(
    ("query", "body", "status", "words"),
    [
        ("from=none", b"", 404, "none"),
        ("from=", b"", 400, "name"),
        ("from=x", b"[1]", 400, "only one"),
        ("from=x&slice=9", b"", 400, "out of bounds"),
        ("from=x&mutable=true", b"", 400, "immutable"),
        ("from=x&dtype=uint8", b"", 422, "a link has none"),
        ("from=x&from=y", b"", 422, "repeated"),
        ("source=x", b"", 422, "from"),
        ("slice=0", b"[1]", 422, "/v1/data"),
    ],
)
def test_a_bad_link_changes_nothing(http, store, query, body, status, words):
    store.put("x", VALUE)
    version = store.put("y", [0]).version
    assert words in problem(http.put(f"/v1/tensors/y?{query}", content=body), status)
    assert store.info("y").version == version


def test_a_write_to_a_mutable_link_reaches_its_base(http, store):
    store.put("x", expected := VALUE.copy(), mutable=True)
    http.put("/v1/tensors/view?from=x&slice=::-1,2:&mutable=true").raise_for_status()
    http.patch("/v1/tensors/x", json={"name": "moved"}).raise_for_status()
    assert http.put("/v1/data/view?slice=0,::2", json=[-1, -2]).status_code == 204
    assert http.put("/v1/data/moved?slice=0", json={"data": 7}).status_code == 204
    expected[::-1, 2:][0, ::2], expected[0] = [-1, -2], 7
    assert store.get("moved").tolist() == expected.tolist()
