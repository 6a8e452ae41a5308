"""The HTTP requests that do the most work within the limits, to run beside small puts.

Each case takes a ``Tensorlib(http=True)``, sets it up, and gives a function that makes the request.
"""

import http.client
import io
import json
import zipfile
from pathlib import Path
from urllib.parse import quote, urlsplit

import numpy as np
import pyarrow as pa

import tensorlib as tl
from tensorlib._formats import files

MIB = 1 << 20
MEMBERS = 100_000
VALUES = 1_000_000


def _url(system):
    return json.loads(Path(system.path, "store.json").read_text())["url"]


def _token(system):
    return Path(system.path, "token").read_text()


def _request(system, target, body=None, method="PUT"):
    address = urlsplit(_url(system))
    headers = {"Authorization": f"Bearer {_token(system)}"}

    def request():
        connection = http.client.HTTPConnection(address.hostname, address.port, timeout=600)
        connection.request("GET" if body is None else method, target, body, headers)
        reply, buffer = connection.getresponse(), bytearray(MIB)
        assert reply.status in (200, 201, 204), reply.read(1000)
        while reply.readinto(buffer):
            continue
        assert not reply.length
        connection.close()

    return request


def many_members():
    """The most tensors, with keys that nearly fill the header."""
    rows = np.zeros((MEMBERS, 4), np.float32)
    return {f"{i:0100}": row for i, row in enumerate(rows)}


def many_values():
    return {"values": [f"{i:014}" for i in range(VALUES - 1)]}


def many_columns(count=MEMBERS):
    return {f"c{i}": row for i, row in enumerate(np.zeros((count, 4), np.float32))}


def fewer_columns():
    """A helper process takes about a minute to read 100,000 columns."""
    return many_columns(10_000)


def large():
    return np.ones((8192, 8192), np.float32)


def text_table():
    """A million rows, in a thousand chunks."""
    text = pa.array([f"{i:0100}" for i in range(1000)])
    return pa.table({"text": pa.chunked_array([text] * 1000), "n": np.arange(VALUES)})


def text_columns():
    return dict.fromkeys(map(str, range(10_000)), tl.column(["a", "b"]))


def large_rows():
    return dict.fromkeys(map(str, range(50)), np.zeros((100, 1 << 14), np.float32))


def scattered(count, length):
    return ",".join(map(str, np.random.default_rng(0).integers(0, length, count)))


def get(target, value=lambda: 0, metadata=dict):
    def set_up(system):
        system.store.put("a", value(), metadata=metadata())
        return _request(system, target)

    return set_up


def put(body, query=""):
    return lambda system: _request(system, f"/v1/tensors/a{query}", body())


def post(target, body):
    return lambda system: _request(system, target, body(), "POST")


def _wide_draft():
    members = {i: {"shape": [4], "dtype": "f4"} for i in range(50_000)}
    return json.dumps({"name": "a", "members": members}, separators=",:").encode()


def encoded(value, format):
    return lambda: b"".join(files.encode(value(), {}, format).chunks)


def _deflated():
    file = io.BytesIO()
    with (
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("a.npy", "w") as member,
    ):
        np.save(member, large())
    return file.getvalue()


def _large_headers(system):
    """A thousand of the largest would not fit in the store."""
    for i in range(1000):
        system.store.put(f"a/{i}", many_values() if i < 3 else {"values": [None] * 16_000})
    return _request(system, "/v1/tensors?limit=1000&prefix=a/")


def _search(system):
    for i in range(200_000):
        system.store.put(f"a/{i}", 0)
    return _request(system, "/v1/tensors?search=none")


def _sorted(system):
    """Each name is larger and newer than the one before, so that each enters the page in turn."""
    for i in range(200_000):
        system.store.put(f"a/{i:06}", np.zeros(i // 100, "u1"))
    orders = "size", "age&reverse=true", "name&reverse=true"
    pages = [_request(system, f"/v1/tensors?limit=1000&totals=true&sort={o}") for o in orders]
    return lambda: ([page() for page in pages], system.store.list(sort="size"))


def _inventory(system):
    """The most owners with the most to say of each, among 200,000 names."""
    store, held = system.store, []
    for i in range(200_000):
        store.put(f"a/{i}", 0)
    for i in range(100):
        name, value = f"{i}/" + "n" * 190, np.zeros(4096 * (i + 1), "u1")
        store.queue(name).put(value)
        store.put(name, value)
        for j in range(16):
            store.link(f"{name}/{j}", store.get(name)[:1])
        store.delete(name)
        store.put(name, value)
        held += store.get(name), store.share(value), store.create(name, len(value), "u1")
        store.put(name, value)
        channel = store.channel(name)
        for j in range(32):
            channel.subscribe(f"{j}/" + "s" * 190).close()
    system.callback(held.clear)
    over_http = _request(system, "/v1/usage?limit=100")
    return lambda: [(over_http(), store.usage(100), store.channels()) for _ in range(3)]


def _holders(system):
    system.store.put("a", 0)
    system.store.put("b", 0)
    held = [system.store.get(name) for name in "b" * 50_000 + "a"]
    system.callback(held.clear)
    return _request(system, "/v1/holders/a")


def _pull(value):
    """The measured service fetches from itself, so it is both the origin and the receiver."""

    def set_up(system):
        system.process.kill()
        system.process.wait()
        system.options += ("--peer", "127.0.0.1/32")
        system.start()
        system.store.put("a", value())
        url = _url(system)
        return lambda: tl.connect(system.path, timeout=600).pull(url, "a", to="b")

    return set_up


_LONG_METADATA = quote(json.dumps({"k": [0] * 30_000}, separators=(",", ":")), safe=",")

CASES = {
    "JSON out, 1M floats": get("/v1/data/a?format=json", lambda: np.linspace(0, 1, VALUES)),
    "JSON out, rank 64": get("/v1/data/a?format=json", lambda: np.zeros((VALUES,) + (1,) * 63)),
    "JSON out, 100k members": get("/v1/data/a?format=json", many_members),
    "JSON in, 32 MiB": put(lambda: b"[%s]" % b",".join([b"0." + b"1" * 30] * VALUES)),
    "JSON in, 2M lists": put(lambda: b"[%s]" % b",".join([b"[[0.5]]"] * VALUES)),
    "descriptor, 100k members": get("/v1/tensors/a", many_members),
    "descriptor, 1M values": get("/v1/tensors/a", many_values),
    "descriptor, 1 MiB of metadata": get("/v1/tensors/a", metadata=lambda: {"k": [[]] * 340_000}),
    "one member of 100k": get(f"/v1/data/a?member={MEMBERS - 1:0100}", many_members),
    "safetensors out, 100k members": get("/v1/data/a", many_members),
    "safetensors out, 1M values": get("/v1/data/a", many_values),
    "safetensors in, 100k members": put(encoded(many_members, "safetensors")),
    "npz out, 100k members": get("/v1/data/a?format=npz", many_members),
    "npz in, 100k members": put(encoded(many_members, "npz")),
    "npz in, 256 MiB deflated": put(_deflated),
    "Arrow out, 100k columns": get("/v1/data/a?format=arrow", many_columns),
    "Arrow in, 10k columns": put(encoded(fewer_columns, "arrow")),
    "Parquet out, 100k columns": get("/v1/data/a?format=parquet", many_columns),
    "Parquet in, 10k columns": put(encoded(fewer_columns, "parquet")),
    "npy out, 256 MiB": get("/v1/data/a", large),
    "npy in, 256 MiB": put(encoded(large, "npy")),
    "raw out, 256 MiB transposed": get("/v1/data/a?format=raw", lambda: large().T),
    "npz out, 256 MiB": get("/v1/data/a?format=npz", large),
    "Parquet out, 256 MiB": get("/v1/data/a?format=parquet", large),
    "take, 1,000 scattered rows": get(
        f"/v1/data/a?take={scattered(1000, 1 << 18)}", lambda: large().reshape(-1, 256)
    ),
    "take, 256 MiB": get(
        f"/v1/data/a?take={scattered(4096, 4096)}", lambda: large().reshape(4096, -1)
    ),
    "take, 4,096 rows of text": get(
        f"/v1/data/a?take={quote(scattered(4096, VALUES))}", text_table
    ),
    "Arrow out, 1M rows of text": get("/v1/data/a", text_table),
    "JSON out, 500k rows of text": get("/v1/data/a?format=json&slice=::2", text_table),
    "descriptor, 10k columns of text": get("/v1/tensors/a", text_columns),
    "one row of 100k columns": get("/v1/data/a?slice=0&format=arrow", many_columns),
    "grid, 5,000 large cells": get("/v1/preview/a", large_rows),
    "60 KB of metadata in the URL": put(lambda: b"[1]", f"?metadata={_LONG_METADATA}"),
    "6,000 columns in the URL": put(
        encoded(lambda: {"a": np.zeros(1)}, "safetensors"), "?" + "&".join(["columns=a"] * 6000)
    ),
    "preview, 512 by 512 by 4": get("/v1/preview/a?side=512", lambda: large().reshape(4096, -1, 4)),
    "inspection, 10k columns of text": get("/v1/inspections/a", text_columns),
    "listing, 1,000 large headers": _large_headers,
    "search, 200k names": _search,
    "sort and total 200k names": _sorted,
    "inventory, 100 owners of each kind among 200k": _inventory,
    "holders, 50k mappings": _holders,
    "draft, 50k members": post("/v1/drafts", _wide_draft),
    "send, 256 MiB": post("/v1/channels/a", encoded(large, "npy")),
    "first scrape": get("/metrics"),
    "pull, 100k members": _pull(many_members),
    "pull, 256 MiB": _pull(large),
}
