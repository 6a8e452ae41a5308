"""The HTTP interface, on a real server."""

import gzip
import io
import json
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

import httpx
import numpy as np
import pytest
from support import GIB, MIB, eventually, memory_of, pattern
from support.requests import npy, problem

import tensorlib as tl

VALUE = np.arange(24, dtype="f4").reshape(2, 3, 4)


def begin_upload(service, name, nbytes):
    """A connection that has sent the start of a raw upload."""
    url = httpx.URL(service.url)
    connection = socket.create_connection((url.host, url.port))
    head = (
        f"PUT /v1/tensors/{name}?dtype=uint8 HTTP/1.1\r\nHost: x\r\n"
        f"Authorization: Bearer {service.token}\r\nContent-Length: {nbytes}\r\n\r\n"
    )
    connection.sendall(head.encode() + bytes(1000))
    return connection


@pytest.mark.parametrize(
    "request_",
    [
        {"content": npy(VALUE)},
        {"content": npy(np.asfortranarray(VALUE.astype(">f4")))},
        {"content": VALUE.tobytes(), "params": {"dtype": "float32", "shape": "2,3,4"}},
        {
            "content": VALUE.astype(">f4").tobytes(),
            "params": {"dtype": ">f4", "shape": "(2, 3, 4)"},
        },
        {"json": {"data": VALUE.tolist(), "dtype": "float32"}},
    ],
)
def test_upload(http, store, request_):
    created = http.put("/v1/tensors/a/b", **request_)
    assert created.status_code == 201
    np.testing.assert_array_equal(store.get("a/b").numpy(), VALUE, strict=True)
    assert tl.attach(created.json()).handle == store.get("a/b").handle
    assert http.put("/v1/tensors/a/b", **request_).status_code == 200


def test_an_upload_in_chunks_that_split_its_elements(http, store):
    body = npy(np.arange(5000, dtype=">f8"))
    chunks = (body[i : i + 333] for i in range(0, len(body), 333))
    assert http.put("/v1/tensors/a", content=chunks).status_code == 201
    assert np.array_equal(store.get("a"), np.arange(5000))


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(
    ("body", "params", "status", "reason"),
    [
        (npy(VALUE)[:-1], {}, 400, "truncated"),
        (npy(VALUE) + b"x", {}, 400, "inconsistent"),
        (npy(np.array([None])), {}, 422, "pickle"),
        (bytes(7), {"dtype": "float32", "shape": "2"}, 400, "truncated"),
        (bytes(8), {"dtype": "object", "shape": "1"}, 422, "object"),
        (bytes(8), {"dtype": "float32", "shape": "-2"}, 400, "not a shape"),
        (bytes(8), {"shape": "2"}, 400, "dtype="),
        (npy(VALUE), {"dtype": "float32"}, 400, "like a file"),
        (b"hello", {}, 422, "with a dtype"),
        (b"", {}, 400, "empty"),
        (npy(VALUE), {"metadata": "[1]"}, 400, "metadata"),
        (npy(VALUE), {"ttl": "-1"}, 422, "ttl"),
    ],
    ids=range(12),
)
def test_a_bad_upload_changes_nothing(http, store, body, params, status, reason, chunked):
    before = store.put("a", 1)
    response = http.put("/v1/tensors/a", content=iter([body]) if chunked else body, params=params)
    assert reason in problem(response, status)
    assert (store.get("a").handle, store.stats().drafts) == (before, 0)


@pytest.mark.parametrize("index", ["", "1", "::-1, 1:, ::2", "..., None, -1", "0,0,0", "5:", ":::"])
def test_slices_of_data_and_descriptors(http, store, index):
    store.put("a", VALUE)
    expected = np.asarray(VALUE[tl.parse_index(index)])

    def data(**params):
        return http.get("/v1/data/a", params={"slice": index, **params}).raise_for_status()

    np.testing.assert_array_equal(np.load(io.BytesIO(data().content)), expected, strict=True)
    assert data(format="raw").content == expected.tobytes()
    assert data(format="json").json()["data"] == expected.tolist()
    descriptor = http.get("/v1/tensors/a", params={"slice": index}).json()
    assert (descriptor["shape"], descriptor["nbytes"]) == (list(expected.shape), expected.nbytes)
    direct, routed = (
        http.get("/v1/tensors/a", params={"slice": index} | more) for more in ({}, {"wait": 0})
    )
    assert (direct.content, dict(direct.headers) | {"date": ""}) == (
        routed.content,
        dict(routed.headers) | {"date": ""},
    )
    assert descriptor["order"] == store.get("a").slice(index).layout.order
    np.testing.assert_array_equal(tl.attach(descriptor).numpy(), expected, strict=True)


def test_a_sliced_descriptor_maps_with_numpy_alone(http, store):
    value = np.arange(1 << 18).reshape(512, 512)
    store.put("a", value)
    descriptor = http.get("/v1/tensors/a", params={"slice": "400:100:-7, 3::5"}).text
    code = """if True:
        import json, sys, numpy as np
        d = json.loads(sys.argv[1])
        file = np.memmap(f"{d['store']}/{d['file']}", mode="r")
        view = np.ndarray(d["shape"], d["dtype"], file, d["byte_offset"], d["byte_strides"])
        print(flush=True); input()
        print(view.tolist(), "tensorlib" in sys.modules)
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code, descriptor], **pipes) as reader:
        reader.stdout.readline()
        for i in range(5):
            store.put("a", value + i + 1)
        assert reader.communicate("\n")[0] == f"{value[400:100:-7, 3::5].tolist()} False\n"


@pytest.mark.parametrize("route", ["tensors", "data"])
def test_read_errors(http, store, route):
    store.put("a", VALUE)
    for index, reason in (
        ("9", "out of bounds"),
        ("::0", "zero"),
        ("x", "cannot read"),
        ("0,0,0,0", "too many"),
    ):
        assert reason in problem(http.get(f"/v1/{route}/a", params={"slice": index}), 400)
    assert "no tensor is named 'b'" in problem(http.get(f"/v1/{route}/b?wait=0.01"), 404)
    assert "not a bundle" in problem(http.get(f"/v1/{route}/a?member=x"), 404)
    for name in ("a%0D", "%2E%2E/token", "..%2Ftoken", "%FF", "a%1Fb", ""):
        assert "name" in problem(http.get(f"/v1/{route}/{name}"), 400)
    assert http.get(f"/v1/{route}/a%0A").status_code in (400, 404)
    problem(http.post(f"/v1/{route}/a"), 405)


def test_names_stay_text_in_headers(http, store):
    name = 'é"; x=<b> ?#%'
    store.put(name, 1)
    response = http.get(f"/v1/data/{quote(name)}")
    assert (
        response.headers["content-disposition"] == f"attachment; filename*=UTF-8''{quote(name)}.npy"
    )
    assert response.headers["x-content-type-options"] == "nosniff"


def test_conditions_options_and_delete(http, store):
    def put(**headers):
        params = {"metadata": '{"k": 1}', "ttl": 600, "evictable": True}
        return http.put("/v1/tensors/a", json={"data": 1}, headers=headers, params=params)

    problem(put(**{"If-Match": "*"}), 412)
    first = put(**{"If-None-Match": "*"}).raise_for_status().headers["etag"]
    problem(put(**{"If-None-Match": "*"}), 412)
    second = put(**{"If-Match": f'"0", {first}'}).raise_for_status().headers["etag"]
    problem(put(**{"If-Match": first}), 412)
    info = store.info("a")
    assert (f'"{info.version}"', info.metadata, info.evictable) == (second, {"k": 1}, True)
    held = store.get("a")
    problem(http.delete("/v1/tensors/a", headers={"If-Match": first}), 412)
    assert http.delete("/v1/tensors/a").status_code == 204
    problem(http.delete("/v1/tensors/a"), 404)
    assert held.item() == 1


@pytest.mark.parametrize(
    ("method", "target", "said"),
    [
        ("DELETE", "tensors/a?member=w", "'member'.*takes none"),
        ("DELETE", "tensors/a?if_version=0", "If-Match"),
        ("PUT", "tensors/a?replace=false", "If-None-Match"),
        ("PUT", "tensors/a?column=w", "takes.*columns"),
        ("PUT", "tensors/a?dtype=u1&dtype=i1", "repeated"),
        ("GET", "data/a?slices=0", "takes.*slice"),
        ("GET", "tensors/a?members=w", "takes slice"),
        ("GET", "tensors/a?member=w&member=w", "repeated"),
        ("GET", "tensors?prefx=a", "takes prefix"),
        ("GET", "preview/a?size=1", "side"),
    ],
)
def test_a_parameter_is_never_passed_over(http, store, method, target, said):
    handle = store.put("a", {"w": VALUE})
    body = npy(VALUE) if method == "PUT" else None
    assert re.search(said, problem(http.request(method, f"/v1/{target}", content=body), 422))
    assert store.get("a").handle == handle


def test_every_route_refuses_unknown_and_repeated_parameters(http):
    paths = http.get("/openapi.json").json()["paths"]
    del paths["/metrics"]  # scrapers add parameters of their own
    for path, operations in paths.items():
        url = path.format(name="a", id="0" * 32)
        for method, operation in operations.items():
            known = [p for p in operation.get("parameters", []) if p["in"] == "query"]
            takes = ", ".join(p["name"] for p in known) or "none"
            detail = problem(http.request(method, f"{url}?unknown="), 422)
            assert detail == f"'unknown': this route has no such parameter; it takes {takes}"
            for parameter in known:
                reply = http.request(method, url, params=[(parameter["name"], "1")] * 2)
                is_list = "array" in str(parameter["schema"])
                assert ("is repeated" in reply.text) != is_list, (method, path, parameter)


def test_an_encoded_body_is_not_taken_for_the_values(http, store):
    headers = {"Content-Encoding": "gzip"}
    reply = http.put("/v1/tensors/a?dtype=u1", content=gzip.compress(b"ab"), headers=headers)
    assert "Content-Encoding" in problem(reply, 415) and "a" not in store


@pytest.mark.parametrize("route", ["tensors", "data"])
def test_if_match_keeps_several_reads_to_one_version(http, store, route):
    headers = {"If-Match": f'"{store.put("a", VALUE).version}"'}
    http.get(f"/v1/{route}/a?slice=0", headers=headers).raise_for_status()
    store.put("a", VALUE + 1)
    problem(http.get(f"/v1/{route}/a?slice=1", headers=headers), 412)


def test_head_gives_the_headers_of_get_and_holds_nothing(http, store):
    store.put("a", pattern(MIB))
    for path in ("/healthz", "/v1/tensors/a", "/v1/data/a", "/v1/data/a?slice=0", "/v1/data/b"):
        head, get = http.head(path), http.get(path)
        assert (head.status_code, head.content) == (get.status_code, b"")
        assert {**head.headers, "date": ""} == {**get.headers, "date": ""}
    assert http.head("/v1/events").status_code == http.head("/v1/data/a").status_code == 200
    eventually(lambda: not store.info("a").held)


def test_a_condition_is_checked_again_when_the_upload_ends(http, store):
    def body():
        yield bytes(100)
        eventually(lambda: store.stats().drafts)
        store.put("a", 7)
        yield bytes(100)

    url = "/v1/tensors/a?dtype=uint8&shape=200"
    problem(http.put(url, content=body(), headers={"If-None-Match": "*"}), 412)
    assert store.get("a").item() == 7


def test_listing_pages(http, store):
    for name in ("a", "b/1", "b/2", "b/3", "c"):
        store.put(name, VALUE)
    first = http.get("/v1/tensors?prefix=b/&limit=2").json()
    second = http.get("/v1/tensors", params={"prefix": "b/", "after": first["next"]}).json()
    assert [t["name"] for t in first["tensors"] + second["tensors"]] == ["b/1", "b/2", "b/3"]
    assert (second["next"], second["tensors"][0]["shape"]) == (None, [2, 3, 4])
    assert http.get("/v1/stats").json()["objects"] == 5


def test_waiting_for_a_name(http, store):
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(http.get, "/v1/data/a?wait=60&format=json")
        assert http.get("/healthz").json()["status"] == "ok"
        store.put("a", 3)
        assert waiting.result().json()["data"] == 3


def test_a_full_store_is_507(serve):
    with serve("--capacity", "1MiB", http=True).http() as http:
        assert "--capacity" in problem(
            http.put("/v1/tensors/a", content=npy(pattern(2 * MIB))), 507
        )


def test_a_stalled_or_cut_upload_frees_its_reservation(serve):
    service = serve("--stall-timeout", 2, http=True)
    store = service.connect()
    with begin_upload(service, "cut", 8 * MIB):
        eventually(lambda: store.stats().drafts)
    eventually(lambda: not store.stats().drafts)
    with begin_upload(service, "stalled", 8 * MIB) as connection:
        assert connection.recv(1000).startswith(b"HTTP/1.1 408")
    assert (store.stats().drafts, store.list()) == (0, [])
    assert "Traceback" not in service.log


def test_a_client_that_stops_reading_holds_up_nobody_and_leaving_lets_go(http, store):
    file = Path(store.path, "objects", store.put("a", np.ones(128 * MIB, "u1")).id)
    with http.stream("GET", "/v1/data/a?format=raw") as stalled:
        store.put("a", 2)
        assert http.get("/v1/data/a?format=json").json()["data"] == 2
        assert file.exists()
        assert set(next(stalled.iter_raw())) == {1}
    eventually(lambda: not file.exists())


def test_a_stalled_download_is_dropped_and_lets_go(serve):
    service = serve("--stall-timeout", 0.5, http=True)
    store = service.connect()
    store.put("a", np.ones(128 * MIB, "u1"))
    with service.http() as http, http.stream("GET", "/v1/data/a") as stalled:
        store.delete("a")
        eventually(lambda: not store.stats().retired)
        with pytest.raises(httpx.TransportError):
            stalled.read()
    assert "Traceback" not in service.log


def test_2_gib_stream_in_and_out_in_little_memory_beside_other_requests(serve):
    service = serve("--capacity", "3GiB", http=True)
    if service.connect().stats().capacity < 3 * GIB:
        pytest.skip("needs 3 GiB of shared memory")
    block = pattern(4 * MIB).tobytes()
    with service.http() as http, service.http() as other:
        http.get("/v1/tensors")
        before = memory_of(service.pid, "VmHWM")

        def body():
            for i in range(512):
                if i % 64 == 63:
                    assert other.get("/v1/stats").json()["drafts"] >= 2 * GIB
                yield block

        http.put("/v1/tensors/a?dtype=uint8&shape=512,4194304", content=body()).raise_for_status()
        for index, expected in (("", block), (":96, ::-1", block[::-1])):
            with http.stream(
                "GET", "/v1/data/a", params={"format": "raw", "slice": index}
            ) as reply:
                matches = [chunk == expected for chunk in reply.iter_raw(len(block))]
            assert matches == [True] * (96 if index else 512)
    assert memory_of(service.pid, "VmHWM") - before < 64 * MIB


def test_text_that_looks_like_json_does_not_move_the_parts_of_a_streamed_body(http, store):
    text = '[]null,"values":null}'
    for name in (text, "z"):
        store.put(name, {text: VALUE, "null": None, "v": text}, metadata={text: None})
    found = http.get(f"/v1/tensors/{quote(text)}").json()
    assert (found["metadata"], found["values"]) == ({text: None}, {"null": None, "v": text})
    assert [member["name"] for member in found["members"]] == [text]
    page = http.get("/v1/tensors?limit=1").json()
    assert [tensor["name"] for tensor in page["tensors"]] == [page["next"]] == [text]


def test_openapi_is_typed(http):
    document = http.get("/openapi.json").json()
    reply = document["paths"]["/v1/tensors/{name}"]["get"]["responses"]["200"]
    assert "Descriptor" in json.dumps(reply)
    assert "byte_strides" in document["components"]["schemas"]["Descriptor"]["required"]
