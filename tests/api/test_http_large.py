"""Requests that are too much work for the event loop, and clients that fall behind."""

import io
import json
import math
import os
import resource
import signal
import socket
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from support import MIB, children, comparable, eventually, memory_of, pattern
from test_http import problem

from tensorlib._formats import files, rendering


def open_files(service):
    """Those of the service and its children, other than sockets."""
    found = []
    for pid in (service.pid, *children(service)):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                if int(link.name) > 2 and not (target := os.readlink(link)).startswith("socket"):
                    found.append(target)
    return sorted(found)


def stalled(stack, service, target):
    """A connection that asks, and reads nothing once the reply has begun."""
    connection = stack.enter_context(socket.socket())
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(60)
    connection.connect(("127.0.0.1", httpx.URL(service.url).port))
    head = f"GET {target} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {service.token}\r\n\r\n"
    connection.sendall(head.encode())
    assert connection.recv(12) == b"HTTP/1.1 200"


def encoded(value, format, metadata=None):
    return b"".join(files.encode(value, metadata or {}, format).chunks)


def model():
    """Too many members for the event loop, of every size and order that is sent differently."""
    sizes = [0, 1, 600, 3000, 20_000] * 100 + [1_500_000]
    value = {
        f"l{i}": pattern(4 * size, i).view("i2").reshape(2, -1) for i, size in enumerate(sizes)
    }
    turned = {f"t{key}": np.asfortranarray(value[key]) for key in ("l2", "l3", "l4", "l500")}
    return value | {"turned": turned, "plain": [1, "two", None, 2**70]}


@given(array_shapes(min_dims=0, max_dims=6, min_side=0, max_side=3), st.integers(1, 40))
def test_json_in_pieces_is_the_nested_list(shape, batch):
    array = np.arange(math.prod(shape), dtype="f4").reshape(shape)
    array[array == 1] = np.inf
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rendering, "_BATCH", batch)
        found = json.loads(
            encoded({7: [array, {}, []]}, "json").replace(b'"Infinity"', b"Infinity")
        )
    tensor = {"dtype": "float32", "shape": list(shape), "data": array.tolist()}
    assert found == {"7": [tensor, {}, []]}


@pytest.mark.parametrize("format", ["safetensors", "npz"])
def test_a_large_header_goes_out_and_comes_in_whole(http, store, format):
    store.put("a", value := model(), metadata={"k": [1]})
    body = http.get("/v1/data/a", params={"format": format}).raise_for_status().content
    assert body == encoded(store.get("a").numpy(), format, {"k": [1]})
    created = http.put("/v1/tensors/b", content=body)
    assert (created.status_code, created.headers["etag"]) == (201, f'"{store.get("b").version}"')
    assert comparable(store.get("b")) == comparable(value)
    assert "truncated" in problem(http.put("/v1/tensors/b", content=iter([body[:-30]])), 400)
    assert store.stats().drafts == 0


def test_every_route_reads_a_large_header(http, store):
    store.put("a", value := model())
    whole = http.get("/v1/tensors/a").json()
    assert whole["values"] == {f"plain.{i}": item for i, item in enumerate(value["plain"])}
    last = whole["members"][-1]
    file = np.memmap(Path(whole["store"], whole["file"]), mode="r")
    found = np.ndarray(
        last["shape"], last["dtype"], file, last["byte_offset"], last["byte_strides"]
    )
    assert last["name"] == "turned.tl500" and np.array_equal(found, value["l500"])
    part = {"member": "l4", "slice": "::-1, ::3"}
    raw = http.get("/v1/data/a", params=part | {"format": "raw"})
    assert raw.content == value["l4"][::-1, ::3].tobytes()
    assert http.get("/v1/preview/a", params=part).json()["keys"] == ["l4"]
    assert "no tensor or dict" in problem(http.get("/v1/data/a?member=none"), 404)
    for expected in (store.get("a").nbytes, 8 * 400):
        for _ in range(2):
            assert http.get("/v1/tensors").json()["tensors"][0]["nbytes"] == expected
        store.put("a", {str(i): np.full(1, i) for i in range(400)})


def test_a_search_pages_through_more_names_than_it_takes_at_once(http, store):
    for i in range(1100):
        store.put(f"N{i:04}", 0)
    first = http.get("/v1/tensors?search=99&limit=19").json()
    rest = http.get("/v1/tensors", params={"search": "99", "after": first["next"]}).json()
    found = [tensor["name"] for tensor in first["tensors"] + rest["tensors"]]
    assert found == [name for name in store.list() if "99" in name] and len(found) == 20
    page = http.get("/v1/tensors?limit=1000").json()
    assert (len(page["tensors"]), page["next"]) == (1000, "N0999")


def test_an_npz_of_a_tensor_that_is_being_written_is_valid(http, store):
    store.put("a", np.zeros(4 << 20, np.int64), mutable=True)
    array, body = store.get("a", writable=True).numpy(), io.BytesIO()
    with http.stream("GET", "/v1/data/a?format=npz") as reply:
        for chunk in reply.iter_raw(MIB):
            body.write(chunk)
            array[::512] += 1
    assert zipfile.ZipFile(body).testzip() is None


def test_small_members_share_a_write(shared_service, http, store):
    def writes():
        return int(Path(f"/proc/{shared_service.pid}/io").read_text().split()[7])

    for count in (250, 5000):
        store.put("a", {str(i): np.full(4, i) for i in range(count)})
        http.get("/v1/data/a")
        before = writes()
        http.get("/v1/data/a").raise_for_status()
        assert writes() - before < 60


def test_stalled_clients_take_little_memory_and_keep_nobody_waiting(serve, tmp_path):
    service = serve("--spill-dir", tmp_path / "spill", "--stall-timeout", 600, http=True)
    store, value = service.connect(), pattern(32 * MIB).view("i8")
    store.put("a", value)
    with service.http() as http:
        http.get("/v1/data/a?slice=:100000&format=json")
        memory, before = memory_of(service.pid, "RssAnon"), open_files(service)
        with ExitStack() as stack:
            late = stack.enter_context(http.stream("GET", "/v1/data/a?format=parquet"))
            for target in ["slice=::2"] * 40 + ["format=npz&slice=::2", "format=arrow"] * 2:
                stalled(stack, service, f"/v1/data/a?{target}")
            assert np.array_equal(
                np.load(io.BytesIO(http.get("/v1/data/a?format=npz").content))["tensor"], value
            )
            assert memory_of(service.pid, "RssAnon") - memory < 40 * MIB
            assert np.array_equal(pq.read_table(io.BytesIO(late.read()))["tensor"], value)
        eventually(lambda: open_files(service) == before and not store.info("a").held)
    assert "Traceback" not in service.log


def test_parsing_and_encoding_happen_outside_the_service(serve):
    service = serve(http=True)
    service.connect().put("a", np.zeros((100_000,) + (1,) * 20, "u1"))
    body = json.dumps(np.linspace(0, 1, 300_000).tolist())
    with service.http() as http, ThreadPoolExecutor() as threads:
        http.get("/v1/tensors/a")
        assert children(service) == []
        before = memory_of(service.pid, "VmHWM")
        assert http.get("/v1/data/a?format=json").content.count(b"[") == 2_000_002
        for reply in threads.map(lambda _: http.put("/v1/tensors/b", content=body), range(4)):
            reply.raise_for_status()
        assert memory_of(service.pid, "VmHWM") - before < 20 * MIB
        assert len(children(service)) <= 2


def test_small_inputs_that_can_expand_leave_the_brief_helper_free(serve):
    service = serve(http=True)
    store, tied = service.connect(), np.zeros(8, "u1")
    store.put("tied", dict.fromkeys(map(str, range(400)), tied))
    with service.http(timeout=30) as http:
        http.put("/v1/tensors/a", json=list(range(5000))).raise_for_status()
        (brief,) = children(service)
        os.kill(brief, signal.SIGSTOP)  # a job that went to it would never end
        for format in ("npz", "arrow", "arrows", "parquet"):
            http.put("/v1/tensors/a", content=encoded({"x": tied}, format)).raise_for_status()
        assert len(http.get("/v1/data/tied?format=json").json()) == 400


def test_a_helper_that_dies_cuts_its_reply_and_no_other(serve):
    service = serve(http=True)
    service.connect().put("a", np.ones(32 * MIB, "u1"), mutable=True)
    with service.http() as http:
        with http.stream("GET", "/v1/data/a?format=npz") as reply:
            os.kill(*children(service), signal.SIGKILL)
            with pytest.raises(httpx.TransportError):
                reply.read()
        assert len(http.get("/v1/data/a?format=npz").content) > 32 * MIB


def test_only_files_need_a_disk(serve, tmp_path):
    service = serve("--spill-dir", tmp_path / "spill", http=True)
    store, value = service.connect(), model()
    for folder in sorted(tmp_path.rglob("*"), reverse=True):
        folder.rmdir() if folder.is_dir() else folder.unlink()
    with service.http() as http:
        http.put("/v1/tensors/a", json=list(range(50_000))).raise_for_status()
        assert np.array_equal(store.get("a"), np.arange(50_000))
        body = encoded(value, "safetensors")
        http.put("/v1/tensors/a?mutable=true", content=body).raise_for_status()
        assert comparable(store.get("a")) == comparable(value)
        assert "TMPDIR" in problem(http.put("/v1/tensors/b", content=encoded(value, "npz")), 507)
        with http.stream("GET", "/v1/data/a?format=npz") as slow, ThreadPoolExecutor() as threads:
            queued = threads.submit(http.get, "/v1/data/a?format=npz")
            time.sleep(0.3)  # for it to queue; the result is the same if it has not
            assert slow.read() == queued.result().content == encoded(store.get("a").numpy(), "npz")


def test_running_out_of_descriptors_at_any_step_leaks_nothing(serve):
    service = serve("--no-huge-pages", http=True)
    store, value = service.connect(), {str(i): np.full(600, i) for i in range(700)}
    store.put("a", value)
    requests = [
        ("GET", "/v1/data/a", None, encoded(value, "safetensors")),
        ("GET", "/v1/data/a?format=npz", None, encoded(value, "npz")),
        ("PUT", "/v1/tensors/b", encoded(value, "safetensors"), None),
        ("PUT", "/v1/tensors/b", encoded(value, "npz"), None),
    ]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2
    with service.http() as http:
        for method, target, body, expected in requests:
            http.request(method, target, content=body).raise_for_status()
            statuses = []
            while 200 not in statuses:
                eventually(
                    lambda: (
                        not [f for f in open_files(service) if "/objects/" in f or "(deleted)" in f]
                    )
                )
                before = open_files(service)
                used = {int(fd) for fd in os.listdir(f"/proc/{service.pid}/fd")}
                free = [fd for fd in range(200) if fd not in used]
                resource.prlimit(
                    service.pid, resource.RLIMIT_NOFILE, (free[len(statuses)], limits[1])
                )
                reply = http.request(method, target, content=body)
                resource.prlimit(service.pid, resource.RLIMIT_NOFILE, limits)
                statuses.append(reply.status_code)
                if reply.is_success:
                    assert expected in (None, reply.content)
                else:
                    assert "open files" in problem(reply, reply.status_code)
                eventually(lambda: open_files(service) == before)  # noqa: B023
                eventually(lambda: not store.stats().drafts)
            assert len(statuses) > 1 and set(statuses) <= {200, 503, 507}
    assert comparable(store.get("b")) == comparable(value)
