"""Loading from URLs, on a server on loopback."""

import base64
import json
import logging
import os
import socket
import subprocess
import tempfile
import traceback
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import COMMAND, MIB, comparable, eventually, need, pattern, run_python
from support.files import FOUR, INDEX, SAMPLES, npy, written, zipped
from support.web import Web

import tensorlib as tl

fsspec = need("fsspec")
need("aiohttp")

MODEL = {"a": np.arange(3000.0), "b": np.ones((2, 2), "f4"), "c": pattern(30_000)}


@pytest.fixture(scope="module")
def server():
    with Web() as web:
        yield web


@pytest.fixture
def web(server, monkeypatch, tmp_path_factory):
    """It also checks that no temporary file is left."""
    for name in [*os.environ]:
        if name.upper().startswith(("AWS_", "FSSPEC_", "HF_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("temporary")))
    server.reset()
    yield server
    assert not os.listdir(tempfile.tempdir)


@pytest.fixture
def folders(store, tmp_path):
    """A sharded model and a sharded table, as files by path."""
    store.put("model", MODEL, metadata={"step": 3})
    (tmp_path / "model").mkdir()
    store.save("model", tmp_path / "model" / INDEX, shard_size=24_100)
    (tmp_path / "table").mkdir()
    for i in (1, 2, 10):
        table = pa.table({"n": [i, None if i == 10 else 0], "m": [i, i]})
        pq.write_table(table, tmp_path / f"table/part-{i}.parquet")
    (tmp_path / "table/README.md").write_text("not a shard")
    store.load("table", tmp_path / "table")
    return {f"/{p.relative_to(tmp_path)}": p.read_bytes() for p in tmp_path.glob("*/*")}


def same(store, name, other):
    one, two = store.get(name), store.get(other)
    return comparable(one) == comparable(two) and one.metadata == two.metadata


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"ranges": False},
        {"framing": "chunked", "etags": False},
        {"framing": "close", "ranges": False},
        {"gzip": True, "ranges": False},
    ],
    ids=str,
)
def test_a_url_gives_what_a_path_does(store, web, tmp_path, how):
    vars(web).update(how)
    for kind, (data, columns) in SAMPLES.items():
        (path := tmp_path / "file").write_bytes(data)
        web.files["/f"] = data
        store.load("expected", path, columns=columns)
        store.load("t", f"{web.url}/f", columns=columns)
        assert same(store, "t", "expected"), kind


def test_a_signed_url_and_its_redirect_are_sent_as_they_are(store, web):
    web.files["/a b.npy"], web.etags = FOUR, False
    web.redirects["/first"] = "/a%20b.npy?key=c%2Fd%3D&e=%7E"
    store.load("t", f"{web.url}/first?sig=a%2Fb%3A::", storage_options={"headers": {"X-Key": "k"}})
    assert [path for path, _ in web.requests] == ["/first?sig=a%2Fb%3A::", web.redirects["/first"]]
    assert web.requests[0][1]["X-Key"] == "k"
    store.load("t", f"{web.url}/a b.npy")
    assert store.get("t").tolist() == [0, 1, 2, 3]


def test_an_index_finds_its_shards_and_columns_leave_out_the_others(store, web, folders):
    web.files, url = folders, f"{web.url}/model/{INDEX}?token=1"
    store.load("t", url)
    assert same(store, "t", "model") and all(path.endswith("?token=1") for path, _ in web.requests)
    last = json.loads(folders[f"/model/{INDEX}"])["weight_map"]["c"]
    web.cut[f"/model/{last}"], web.framing = 20_000, "close"
    store.load("t", url, columns=["b"])
    assert comparable(store.get("t")) == comparable({"b": MODEL["b"]})
    with pytest.raises(tl.InvalidInput, match="truncated"):
        store.load("t", url)
    del web.files[f"/model/{last}"]
    with pytest.raises(tl.InvalidInput, match=f"{last}' is missing"):
        store.load("t", url)


@pytest.mark.parametrize("framing", ["length", "chunked", "close"])
@pytest.mark.parametrize("kind", ["npy", "safetensors", "parquet"])
def test_a_cut_transfer_stores_nothing_and_leaks_nothing(store, web, kind, framing):
    array = pattern(MIB)
    web.files["/f"] = data = written(array if kind == "npy" else {"x": array}, kind)
    web.framing, version = framing, store.load("t", f"{web.url}/f").version

    def held():
        stats = store.stats()
        return stats.used - stats.pooled, stats.drafts, len(os.listdir("/proc/self/fd"))

    before = held()
    for web.cut["/f"] in (3, len(data) // 2, len(data) - 1):
        # Where only the end of the connection marks the end of the file, the format must tell.
        with pytest.raises(tl.TensorlibError, match="cannot load" if framing == "close" else "cut"):
            store.load("t", f"{web.url}/f")
    assert store.get("t").version == version
    eventually(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))


@pytest.mark.parametrize("kind", ["npy", "arrow"])
def test_a_file_that_changes_half_way_is_refused(store, web, kind):
    old, new = (written(np.full(9999, value), kind) for value in (1, 2))
    web.files["/f"], web.half_way = old, lambda: web.files.update({"/f": new})
    with pytest.raises(tl.InvalidInput, match="changed while"):
        store.load("t", f"{web.url}/f")
    assert "t" not in store


def test_a_link_that_is_good_for_one_request(store, web):
    web.files["/f"], web.half_way = FOUR, lambda: web.statuses.update({"/f": 403})
    store.load("t", f"{web.url}/f")
    assert store.get("t").tolist() == [0, 1, 2, 3]


def test_progress(store, web):
    def reported(data):
        web.files["/f"], calls = data, []
        store.load("t", f"{web.url}/f", progress=lambda *call: calls.append(call))
        return calls

    array = pattern(9 * MIB)
    assert reported(npy(array)) == [(n * MIB, 9 * MIB) for n in (4, 8, 9)]
    size = len(data := written({"x": array}, "npz"))
    calls = reported(data)
    assert calls[:3] == [(4 * MIB, size), (8 * MIB, size), (size, size)]
    assert calls[-1] == (9 * MIB, 9 * MIB)
    web.framing = "chunked"
    assert reported(data)[2] == (size, 0)


def test_failures_are_explained_and_show_no_credentials(store, web, caplog):
    caplog.set_level(logging.DEBUG)
    web.files = {"/ok": FOUR, "/cut": FOUR, "/page": b"<!DOCTYPE html>", "/t.csv": b"a,b\n1,2"}
    web.cut["/cut"], web.statuses = 99, {"/private": 403, "/broken": 500}
    web.redirects = {"/loop": "/loop?s=SECRET", "/away": "/private?s=SECRET"}
    base = web.url.replace("//", "//me:SECRET@")
    store.load("t", f"{base}/ok?token=SECRET")
    assert web.requests[0][1]["Authorization"].split()[1] == base64.b64encode(b"me:SECRET").decode()
    assert store.get("t").metadata == {}
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        for url, kind, reason in [
            (f"{base}/absent", FileNotFoundError, f"{web.url}/absent"),
            (f"{base}/folder/", FileNotFoundError, "cannot list a folder"),
            (f"{base}/private", tl.AccessDenied, "403"),
            (f"{base}/away", tl.AccessDenied, "403"),
            (f"{base}/broken", tl.ServiceUnavailable, "500"),
            (f"{base}/loop", tl.ServiceUnavailable, "Redirects"),
            (f"{base}/cut", tl.ServiceUnavailable, "cut after"),
            (f"{base}/page", tl.UnsupportedType, "web page"),
            (f"{base}/t.csv", tl.UnsupportedType, r"local file.*read_csv\('t\.csv'\)"),
            (f"http://me:SECRET@{address}/f", tl.ServiceUnavailable, "connect"),
            (f"http://127.0.0.1:SECRET/SECRET@{address}/f", tl.ServiceUnavailable, "Invalid"),
            (f"http://me@127.0.0.1:SECRET/x@{address}/f", tl.ServiceUnavailable, "Invalid"),
            ("http://[::1/f", tl.ServiceUnavailable, "Invalid IPv6"),
            (f" {base}/ok", FileNotFoundError, "begins like"),
            (f"{Path(base)}/ok", FileNotFoundError, "begins like"),
            (f"zip://f::{base}/ok", tl.InvalidInput, "pass the open file"),
            ("memory://me:SECRET@folder/f", tl.InvalidInput, "storage_options"),
            ("nonesuch://me:SECRET@folder/f", tl.UnsupportedType, "no protocol 'nonesuch'"),
        ]:
            secret = f"{url}?token=SECRET"
            with pytest.raises(kind, match=reason) as caught:
                store.load("t", secret)
            assert "SECRET" not in "".join(traceback.format_exception(caught.value)), url
    with pytest.raises(tl.ServiceUnavailable) as caught:
        store.load("t", f"{web.url}/ok", storage_options={"headers": {"Key": b"Bearer SECRET"}})
    assert "SECRET" not in str(caught.value) + caplog.text


def test_a_missing_package_is_named(store, web):
    code = """
        for missing, url in [("fsspec", sys.argv[2]), ("aiohttp", sys.argv[2]), ("s3fs", "s3://a/b")]:
            sys.modules[missing] = None
            try:
                tl.connect(sys.argv[1]).load("t", url)
            except tl.UnsupportedType as error:
                print(error)
            del sys.modules[missing]
    """
    first, second, third = run_python(code, store.path, web.url).splitlines()
    assert "'urls' extra" in first and "'urls' extra" in second and "pip install s3fs" in third


def test_a_local_path_is_never_taken_for_a_url(store, web, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in (f"{web.url}/f", "memory://a/b", "a::b", "c:d?e#f"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(FOUR)
        assert tl.attach(store.load("t", name)).tolist() == [0, 1, 2, 3]
        assert tl.attach(store.load("t", Path(name))).tolist() == [0, 1, 2, 3]
    assert not web.requests


def test_folders_and_chains(store, web, folders, tmp_path):
    web.files["/all.zip"] = zipped({path[1:]: data for path, data in folders.items()})
    for name in ("model", "table"):
        for url in (f"file://{tmp_path}/{name}/", f"zip://{name}::{web.url}/all.zip"):
            store.load("t", url)
            assert same(store, "t", name), url
    (tmp_path / "table/year=1").mkdir()
    with pytest.raises(tl.UnsupportedType, match="partitioned"):
        store.load("t", f"file://{tmp_path}/table")


def test_the_command(store, web):
    def put(path):
        command = [*COMMAND, "put", "t", f"{web.url}{path}?key=SECRET", "--store", store.path]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    web.files["/f"] = FOUR
    done, failed = put("/f"), put("/absent")
    assert (done.returncode, done.stderr, store.get("t").tolist()) == (0, "", [0, 1, 2, 3])
    assert (failed.returncode, failed.stderr) == (1, f"error: '{web.url}/absent': No such file\n")


@pytest.mark.parametrize("kind", ["safetensors", "arrows", "gzip"])
def test_memory_stays_bounded(store, web, kind):
    array = np.zeros((128, MIB // 8), "i8").reshape(-1)
    web.gzip, web.etags, format = kind == "gzip", False, kind.replace("gzip", "npy")
    web.files = {"/small": written(array[:9], format), "/large": written(array, format)}
    code = """
        peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10
        store = tl.connect(sys.argv[1])
        store.load("t", f"{sys.argv[2]}/small")
        before = peak()
        store.load("t", f"{sys.argv[2]}/large")
        print(peak() - before)
    """
    grown = int(run_python(code, store.path, web.url))
    print(f"{kind}: {grown} MiB")
    assert grown < 80 and store.get("t").nbytes == 128 * MIB


REMOTE_STORE = """
    import json
    store, (base, options) = tl.connect(sys.argv[1]), json.loads(sys.argv[2])
    for name, path in json.loads(sys.argv[3]).items():
        try:
            store.load(name, f"{base}/{path}", storage_options=options)
        except (OSError, tl.TensorlibError) as error:
            print(name, type(error).__name__, error)
"""


@pytest.mark.parametrize("protocol", ["hf", "s3"])
def test_object_stores(store, web, folders, tmp_path, protocol):
    """In a process of its own, as these libraries read their settings when they are imported."""
    env = os.environ | {"HOME": str(tmp_path), "TMPDIR": tempfile.tempdir}
    if protocol == "hf":
        need("huggingface_hub")
        root, site = "/org/model/resolve/main", ("hf://org/model", {})
        env |= {"HF_ENDPOINT": web.url, "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}
    else:
        pytest.importorskip("s3fs")  # which is large, and pins its dependencies
        options = {"endpoint_url": web.url, "key": "dummy", "secret": "dummy"}
        root, site = "/bucket", ("s3://bucket", options)
        env |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1"}
    old, new = npy(pattern(9 * MIB)), npy(pattern(9 * MIB, 1))
    web.files = {root + path: data for path, data in folders.items()}
    web.files |= {f"{root}/x": old, f"{root}/cut": old}
    web.cut[f"{root}/cut"], web.half_way = MIB, lambda: web.files.update({f"{root}/x": new})
    paths = {"mixed": "x", "x": "x", "m": "model", "i": f"model/{INDEX}", "t": "table/"}
    paths |= {"absent": "absent", "cut": "cut"}
    said = run_python(REMOTE_STORE, store.path, json.dumps(site), json.dumps(paths), env=env)
    mixed, absent, cut = said.splitlines()
    assert mixed.startswith("mixed InvalidInput") and "changed while" in mixed
    assert absent.startswith("absent FileNotFoundError") and "was cut" in cut
    assert same(store, "m", "model") and same(store, "i", "model") and same(store, "t", "table")
    assert np.array_equal(store.get("x"), pattern(9 * MIB, 1))
    assert store.list() == ["i", "m", "model", "t", "table", "x"]
