"""Drafts over HTTP: filled in parts or through their files, and then sealed."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import MIB, eventually, pattern
from support.requests import begin, npy, problem, status_of

import tensorlib as tl


def create(http, **fields):
    tensor = {} if "members" in fields else {"shape": [2, 3], "dtype": "int32"}
    reply = http.post("/v1/drafts", json={"name": "a/b"} | tensor | fields)
    assert reply.status_code == 201, reply.text
    return reply.headers["location"], reply.json()


def path_of(draft):
    return Path(draft["store"], draft["file"])


def mapped(draft, part=None):
    part, file = part or draft, np.memmap(path_of(draft), mode="r+")
    return np.ndarray(part["shape"], part["dtype"], file, part["byte_offset"], part["byte_strides"])


def assert_none_left(store):
    eventually(lambda: store.stats().drafts == store.stats().retired == 0)
    assert not os.listdir(Path(store.path, "drafts"))


@pytest.mark.parametrize("order", ["row-major", "column-major"])
def test_parts_the_file_and_the_handle_fill_one_tensor_with_no_copy(http, store, order):
    url, draft = create(http, shape=[4, 3], order=order, metadata={"a": 1, "b": 1})
    assert http.get(url).json() == draft and draft["order"] == order
    assert http.put(url + "?slice=0", json=[1, 2, 3]).status_code == 204
    mapped(draft)[1] = 4, 5, 6
    tl.attach(draft["handle"])[2] = 7
    inode = path_of(draft).stat().st_ino
    assert "a/b" not in store
    reply = http.post(url + "/seal", json={"metadata": {"b": "x" * 2000}, "ttl": 600})
    sealed, found = reply.json(), store.get("a/b")
    assert found.tolist() == [[1, 2, 3], [4, 5, 6], [7, 7, 7], [0, 0, 0]]
    assert found.metadata == {"a": 1, "b": "x" * 2000} and sealed["expires"]
    assert path_of(sealed).stat().st_ino == inode and "tensorlib-copied" not in reply.headers
    assert http.post(url + "/seal").json() == sealed
    for method in ("GET", "PUT", "DELETE"):
        problem(http.request(method, url, json={"data": 9}), 404)
    assert_none_left(store)


@pytest.mark.parametrize("others", [0, 400])  # with many, helper processes do the work
def test_a_bundle(http, store, others):
    row = {"shape": [2], "dtype": "float32"}
    members = {f"other{i}": row for i in range(others)} | {"in": {"members": {"w": row, "b": row}}}
    url, draft = create(http, members=members)
    assert [each["name"] for each in draft["members"][-2:]] == ["in.w", "in.b"]
    mapped(draft, draft["members"][-1])[:] = 3
    assert http.put(url + "?member=in.w", json=[1, 2]).status_code == 204
    assert http.post(url + "/seal", json={"metadata": {"a": "x" * 99}}).status_code == 200
    found = store.get("a/b")
    assert (found["in"]["w"].tolist(), found["in"]["b"].tolist()) == ([1, 2], [3, 3])
    assert (len(found), found.metadata) == (others + 1, {"a": "x" * 99})


@pytest.mark.parametrize("kept", ["mapping", "descriptor"])
def test_a_writer_that_keeps_the_file_cannot_change_the_sealed_version(http, store, kept):
    url, draft = create(http)
    mapped(draft)[:] = 1
    held = mapped(draft) if kept == "mapping" else path_of(draft).open("r+b", 0)
    assert http.post(url + "/seal").headers["tensorlib-copied"] == "true"
    if kept == "mapping":
        held[:] = 2
    else:
        with held:
            os.pwrite(held.fileno(), b"\2" * 24, draft["byte_offset"])
    assert store.get("a/b").tolist() == [[1, 1, 1]] * 2 and not path_of(draft).exists()
    del held
    assert_none_left(store)


def test_each_part_is_in_the_sealed_version_whole_or_is_refused(http, store, shared_service):
    url, _ = create(http, shape=[9, MIB], dtype="uint8")
    rows = [pattern(MIB, seed) for seed in range(9)]
    with (
        begin(shared_service, "PUT", url + "?slice=8", npy(rows[8]), 999) as late,
        ThreadPoolExecutor(4) as pool,
    ):
        puts = [pool.submit(http.put, f"{url}?slice={i}", content=npy(rows[i])) for i in range(8)]
        assert puts[1].result().status_code == 204
        assert "tensorlib-copied" not in http.post(url + "/seal").raise_for_status().headers
        late.sendall(npy(rows[8])[999:])
        assert status_of(late) == 404
    statuses = [put.result().status_code for put in puts] + [404]
    for found, row, status in zip(store.get("a/b").numpy(), rows, statuses, strict=True):
        assert (found == {204: row, 404: 0}[status]).all()
    assert_none_left(store)


def test_refusals_leave_the_draft_as_it_was(http, store, shared_service):
    url, draft = create(http, shape=[2, MIB], dtype="uint8")
    before, version = path_of(draft).read_bytes(), store.put("a/b", [1]).version
    problem(http.put(url + "?slice=0", content=npy(pattern(MIB))[:-1]), 400)
    problem(http.put(url, json={"data": 1}, headers={"If-Match": "*"}), 400)
    begin(shared_service, "PUT", url + "?slice=0", npy(pattern(MIB)), MIB // 2).close()
    problem(http.post(url + "/seal", headers={"If-None-Match": "*"}), 412)
    problem(http.post(url + "/seal", json={"name": "other"}), 400)
    problem(http.post(url + "/seal", json={"metadata": {"a": "x" * 3000}}), 413)
    assert path_of(draft).read_bytes() == before
    assert http.post(url + "/seal", headers={"If-Match": f'"{version}"'}).status_code == 200
    assert_none_left(store)


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"name": ""}, 400),
        ({"name": "\0"}, 400),
        ({"dtype": None}, 400),
        ({"dtype": "object"}, 422),
        ({"shape": [-1]}, 400),
        ({"shape": [1] * 65}, 413),
        ({"shape": [1 << 40]}, 507),
        ({"shape": [1 << 70], "order": "column-major"}, 413),
        ({"members": {}}, 400),
        ({"idle": 0}, 400),
        ({"mutable": True}, 400),
    ],
)
def test_a_bad_draft_is_not_made(http, store, fields, status):
    body = {"name": "x", "shape": [2], "dtype": "int8"} | fields
    problem(http.post("/v1/drafts", json=body), status)
    assert_none_left(store)


@pytest.mark.parametrize(("mode", "data"), [("wb", b""), ("ab", b"x"), ("r+b", b"x" * 24)])
def test_a_writer_that_spoils_the_file_is_told(http, store, mode, data):
    url, draft = create(http)
    with path_of(draft).open(mode) as file:
        file.write(data)
    for reply in (http.get(url), http.put(url, json={"data": 1}), http.post(url + "/seal")):
        assert "byte_offset" in problem(reply, 400)
    assert http.delete(url).status_code == 204 and "a/b" not in store
    assert_none_left(store)


def test_only_a_draft_that_nobody_uses_expires(http, store, shared_service):
    (used, first), (uploading, _) = create(http, idle=1), create(http, idle=1)
    array = mapped(first)
    with begin(shared_service, "PUT", uploading, b'{"data": 5}', 3) as slow:
        time.sleep(0.3)  # so that the other two are due first
        unused, last = create(http, idle=1)
        eventually(lambda: not path_of(last).exists())
        slow.sendall(b'ata": 5}')
        assert status_of(slow) == 204
    assert "idle" in problem(http.post(unused + "/seal"), 404)
    assert http.get(used).status_code == 200
    del array
    assert_none_left(store)


def test_a_draft_outlives_kill_9_and_a_refused_copy(serve):
    service = serve("--capacity", "3MiB", http=True)
    with service.http() as http:
        url, draft = create(http, shape=[2, MIB], dtype="uint8")
        http.put(url + "?slice=0", json={"data": 1}).raise_for_status()
        deleted, other = create(http)
        kept = mapped(other)
        http.delete(deleted).raise_for_status()
    with service.restart().http() as http, service.connect() as store:
        problem(http.get(deleted), 404)
        (array := mapped(draft))[1] = 2
        assert "unmap" in problem(http.post(url + "/seal", json={"metadata": {"a": 1}}), 429)
        assert http.get(url).json() == draft
        del array, kept
        assert http.post(url + "/seal").json()["metadata"] == {}
        assert (store.get("a/b").numpy() == [[1], [2]]).all()
        assert_none_left(store)
