"""Writing part of a mutable tensor over HTTP."""

import ml_dtypes
import numpy as np
import pytest
from support import MIB, eventually, pattern
from support.requests import begin, npy, problem, status_of

import tensorlib as tl

VALUE = np.arange(60, dtype="f4").reshape(3, 4, 5)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("index", ["", "1", "-1,2,3", "::-1,1:,::2", "...,None,0", "2:2", "0,4:"])
def test_every_form_of_body_writes_what_numpy_would(http, store, order, index):
    expected, key = VALUE.copy(order), tl.parse_index(index) if index else ...
    version = store.put("a/b", expected, mutable=True).version
    held = store.get("a/b")
    for step in range(1, 6):
        new = np.array(expected[key] + 100, "f4")
        request = [
            {"content": npy(new)},
            {"content": npy(new.astype(">f4", order="F"))},
            {"content": new.tobytes(), "params": {"dtype": "float32"}},
            {"json": {"data": new.ravel().tolist(), "shape": new.shape}},
            {"json": {"data": step}},
        ][step - 1]
        expected[key] = step if step == 5 else new
        request["params"] = request.get("params", {}) | {"slice": index}
        reply = http.put("/v1/data/a/b", **request)
        assert (reply.status_code, reply.headers.get("etag")) == (204, f'"{version}"'), reply.text
        np.testing.assert_array_equal(held.numpy(), expected, strict=True)


@pytest.mark.parametrize("others", [0, 500])  # with many, a helper process finds the member
def test_a_member_of_a_bundle(http, store, others):
    value = {f"other{i}": np.zeros(2) for i in range(others)}
    value["inner"] = {"w": np.zeros((2, 2), ml_dtypes.bfloat16), "b": np.zeros(2)}
    store.put("m", value, mutable=True)
    assert http.put("/v1/data/m?member=inner.w&slice=:,1", content="[1.5, 2]").status_code == 204
    inner = store.get("m")["inner"]
    assert (inner["w"].tolist(), inner["b"].tolist()) == ([[0, 1.5], [0, 2]], [0, 0])
    assert "member=" in problem(http.put("/v1/data/m?member=inner", content="[1]"), 400)
    problem(http.put("/v1/data/m?member=none", content="[1]"), 404)


@pytest.mark.parametrize(
    ("query", "body", "status", "words"),
    [
        ("slice=0,0", npy(np.ones(5)), 400, "float32 tensor of shape (5,)"),
        ("slice=0,0", npy(np.ones(5, "i4")), 422, "not converted"),
        ("slice=0", npy(np.ones((5, 4), "f4")), 400, "shape (5, 4)"),
        ("slice=0", npy(np.ones(5, "f4")), 400, "shape (5,)"),
        ("slice=0,0", npy(np.ones(5, "f4"))[:-1], 400, "truncated"),
        ("slice=0,0", npy(np.ones(5, "f4")) + b"x", 400, "inconsistent"),
        ("slice=0,0&dtype=float32", bytes(19), 400, "needs 20 bytes"),
        ("slice=0,0", bytes(range(20)), 422, "dtype"),
        ("slice=0,0", b"", 400, "empty"),
        ("slice=0,0", b"[1, 2, 3, 4, 1e300]", 400, "does not fit float32"),
        ("slice=0,0", b'{"data": 1, "metadata": {"a": 1}}', 400, "metadata"),
        ("slice=3", b"[1]", 400, "out of bounds"),
        ("slice=0:(", b"[1]", 400, "index"),
        ("take=0", b"[1]", 422, "no such parameter"),
    ],
)
def test_a_bad_request_changes_nothing(http, store, query, body, status, words):
    store.put("x", VALUE, mutable=True)
    assert words in problem(http.put(f"/v1/data/x?{query}", content=body), status)
    np.testing.assert_array_equal(store.get("x").numpy(), VALUE)


def test_only_a_mutable_tensor_at_the_expected_version_is_written(http, store):
    store.put("fixed", VALUE)
    store.put("table", {"text": tl.column(["a"]), "n": np.zeros(1)}, mutable=True)
    version, one = store.put("x", VALUE, mutable=True).version, {"data": 1}
    assert "mutable" in problem(http.put("/v1/data/fixed", json=one), 400)
    assert "only tensors" in problem(http.put("/v1/data/table?member=text", json=one), 400)
    problem(http.put("/v1/data/none", json=one), 404)
    problem(http.put("/v1/data/x", json=one, headers={"If-Match": f'"{version + 1}"'}), 412)
    assert store.get("x").tolist() == store.get("fixed").tolist() == VALUE.tolist()
    assert http.put("/v1/data/x", json=one, headers={"If-Match": f'"{version}"'}).is_success


def test_a_large_body_counts_only_once_it_is_whole(http, store, shared_service):
    store.put("x", np.zeros((2, 4 * MIB), "u1"), mutable=True)
    held, data, path = store.get("x"), pattern(4 * MIB).tobytes(), "/v1/data/x?slice=1&dtype=uint8"
    with begin(shared_service, "PUT", path, data, 3 * MIB):
        eventually(lambda: store.stats().drafts)
    eventually(lambda: not store.stats().drafts)
    with begin(shared_service, "PUT", path, data, 3 * MIB) as connection:
        eventually(lambda: store.stats().drafts)
        store.put("x", np.zeros((2, 4 * MIB), "u1"), mutable=True)
        connection.sendall(data[3 * MIB :])
        assert status_of(connection) == 412
    assert not held.numpy().any() and not store.get("x").numpy().any()
    assert http.put(path, content=iter([data[:5], data[5:]])).status_code == 204
    assert store.get("x").numpy().tobytes() == bytes(4 * MIB) + data


def test_a_small_write_needs_no_room(serve):
    service = serve("--capacity", "1MiB", http=True)
    with service.connect() as store, service.http() as http:
        store.put("x", np.zeros(MIB - 4096, "u1"), mutable=True)
        assert store.stats().free == 0
        assert http.put("/v1/data/x?slice=:2", json=[1, 2]).status_code == 204
        problem(http.put("/v1/data/x", content=npy(np.ones(MIB - 4096, "u1"))), 507)
        assert store.get("x").numpy().sum() == 3
