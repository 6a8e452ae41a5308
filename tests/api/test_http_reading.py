"""Several members, queries, handles, and waiting for a newer version."""

import io
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pytest
from support import MIB, children, comparable, need, pattern
from test_http import problem
from test_http_tables import TABLE, got, table_from

import tensorlib as tl
from tensorlib._core import limits

EMB = np.arange(5000 * 8, dtype="f4").reshape(5000, 8)
MODEL = {"w": EMB[:6], "in": {"b": np.arange(6), 3: np.ones(2)}, "epoch": 2}


def loaded(reply):
    assert reply.status_code == 200, reply.text
    is_bundle = reply.headers["content-disposition"].endswith(".safetensors")
    return (
        need("safetensors.numpy").load(reply.content)
        if is_bundle
        else np.load(io.BytesIO(reply.content))
    )


def same(found, expected):
    if isinstance(expected, dict):
        found, expected = dict(sorted(found.items())), dict(sorted(expected.items()))
    return comparable(found) == comparable(expected)


def test_several_members_and_the_same_rows_of_each(http, store):
    store.put("a", MODEL)
    found = loaded(got(http, "data", member=["in.b", "w"], slice="1:", take="4,0"))
    assert same(found, {"in.b": np.array([5, 1]), "w": EMB[[5, 1]]})
    assert list(got(http, "data", member=["in.3", "w"], format="json").json()) == ["in.3", "w"]
    assert same(loaded(got(http, "data", member=["w", "w"])), {"w": EMB[:6]})
    assert "'in.3' has 2" in problem(http.get("/v1/data/a?member=w&member=in.3&take=0"), 400)
    assert "'none'" in problem(http.get("/v1/data/a?member=w&member=none"), 404)
    many = {"member": ["w"] * (limits.CHOSEN_MEMBERS + 1)}
    assert "at most 1024" in problem(http.get("/v1/data/a", params=many), 413)
    assert "use take=" in problem(http.get("/v1/data/a?member=w&slice=[[0,2]]"), 400)

    store.put("a", TABLE)
    found = table_from(http, member=["text", "id"], take="7,0")
    assert found.equals(TABLE.select(["text", "id"]).take([7, 0]), check_metadata=True)


def test_rows_that_are_far_apart(http, store):
    x = pattern(4 * MIB).view("u2").reshape(-1, 4, 4)
    store.put("a", {"x": x, "y": x[:, 0, 0].copy(), "f": np.asfortranarray(x)})
    rows = [60_000, 0, -1, 7]
    for text, index in {":": ..., "::-2, 1:3": np.s_[::-2, 1:3], ":, 2, 1": np.s_[:, 2, 1]}.items():
        for member in "xf":
            found = got(http, "data", member=member, slice=text, take=str(rows))
            assert same(loaded(found), x[index][rows])
    store.put("b", x + 1)
    asked = [{"name": name, "take": rows} for name in "ab"]
    expected = {"a.x": x[rows], "a.y": x[rows, 0, 0], "a.f": x[rows], "b": x[rows] + 1}
    assert same(loaded(http.post("/v1/query", json=asked)), expected)

    store.link("c", {"back": store.get("a")["x"][::-1, 1], "b": store.get("b")})
    expected = {"back": x[::-1, 1][rows], "b": x[rows] + 1}
    assert same(loaded(got(http, "data", "c", take=str(rows))), expected)
    whole = got(http, "data", "c", take=str(rows))
    assert http.get(whole.url, headers={"Range": "bytes=9-"}).content == whole.content[9:]


def test_the_default_format_never_loses_a_frame_s_index(http, store):
    pd = need("pandas")
    plain = pd.DataFrame({"x": [1.5, 2.5, 3.5], "y": [1, 2, 3], "z": [0, 0, 1]})
    wide = pd.DataFrame(np.eye(3, 400)).rename(columns=str)
    indexes = [5, 9, 7], pd.RangeIndex(2000, 2003), pd.date_range("2024", periods=3), list("abc")
    frames = [plain.set_axis(index) for index in indexes]
    for frame in (*frames, plain.rename_axis("row"), wide.set_axis([5, 9, 7])):
        store.put("a", frame)
        two = list(frame.columns[[2, 0]])
        for query, expected in [
            ({}, frame),
            ({"member": two, "take": "2,0"}, frame[two].iloc[[2, 0]]),
        ]:
            found = pd.read_feather(io.BytesIO(got(http, "data", **query).content))
            pd.testing.assert_frame_equal(found, expected, check_freq=False)
    store.put("a", plain)
    assert sorted(loaded(got(http, "data"))) == ["x", "y", "z"]

    store.put("a", {"in": frames[0], "w": EMB})
    store.put("frame", frames[0])
    assert "'in' is a table with an index" in problem(http.get("/v1/data/a"), 422)
    assert "'frame' is a table" in problem(http.post("/v1/query", json=[{"name": "frame"}]), 422)
    assert "in.x" in loaded(got(http, "data", format="safetensors"))
    assert pd.read_feather(io.BytesIO(got(http, "data", member="in").content)).equals(frames[0])


@pytest.mark.parametrize("count", [0, 3, 5000, 200_000])  # read here, and from a file in a helper
def test_a_query_takes_a_long_list(http, store, count):
    version = store.put("emb", EMB).version
    rows = np.random.default_rng(0).integers(-len(EMB), len(EMB), count)
    selection = {"name": "emb", "slice": ":, 1:3", "take": rows.tolist()}
    reply = http.post("/v1/query", json=selection)
    assert same(loaded(reply), EMB[rows, 1:3]) and reply.headers["etag"] == f'"{version}"'
    reply = http.post("/v1/query", json=[selection, {"name": "emb", "key": "all"}])
    assert same(loaded(reply), {"emb": EMB[rows, 1:3], "all": EMB})


@pytest.mark.parametrize("more", [0, 10])  # on the event loop, and in a helper
def test_a_query_for_several_names_is_one_bundle(http, store, more):
    versions = [store.put("emb", EMB).version, *[store.put("m/é", MODEL).version] * 2]
    asked = [
        {"name": "emb", "take": [7, 0]},
        {"name": "m/é", "member": ["w", "in.b"], "slice": "-1"},
        {"handle": str(store.get("m/é")["w"][::2].handle), "key": "view"},
        *({"name": "emb", "slice": f"{i}:", "key": str(i)} for i in range(more)),
    ]
    reply = http.post("/v1/query", json=asked)
    expected = {"emb": EMB[[7, 0]], "m/é.w": EMB[5:6], "m/é.in.b": np.array([5])}
    expected |= {"view": EMB[:6:2]} | {str(i): EMB[i:] for i in range(more)}
    assert same(loaded(reply), expected)
    assert reply.headers["tensorlib-versions"] == ",".join(map(str, versions + versions[:1] * more))
    store.put("words", ["a", None, "c"])
    found = http.post("/v1/query", json=[asked[0], {"name": "words", "take": [2, 1]}]).json()
    assert (found["emb"]["data"], found["words"]["data"]) == (EMB[[7, 0]].tolist(), ["c", None])


@pytest.mark.parametrize("padding", [0, 100_000])
def test_a_bad_query_gives_its_reason(http, store, padding):
    store.put("a", EMB)
    store.put("wide", np.zeros((1, MIB), "u1"))
    half = {"name": "wide", "take": [0] * 200}
    for body, status, words in [
        (b"", 400, '"take": [7, 0, 3]'),
        (b'{"name": "\xff"}', 400, "cannot read"),
        (b"[" * 50_000, 400, "cannot read"),
        ([], 400, "lacks a name"),
        ({"take": [1]}, 400, "lacks a name"),
        ({"name": "a", "rows": [1]}, 400, "unknown field `rows`"),
        ({"name": "a", "take": [1.5]}, 400, "take[0]"),
        ({"name": "a", "take": [10**30]}, 400, "no row 1000"),
        ({"name": "a", "member": []}, 400, "is empty"),
        ({"name": "a", "key": "b"}, 400, "is for a list"),
        ({"name": "../a"}, 400, "name"),
        ({"handle": ""}, 400, "not a handle"),
        ([{"name": "a"}] * 2, 400, 'give each a "key"'),
        ([{"name": "a"}, {"name": "b"}], 404, "'b'"),
        ([{"name": "a"}] * 65, 413, "at most 64"),
        ([half, half | {"key": "again"}], 413, "would be a copy"),
        ({"name": "a", "take": [0] * 1_001_000}, 413, "at most 1000000"),
    ]:
        text = body if isinstance(body, bytes) else json.dumps(body).encode()
        assert words in problem(http.post("/v1/query", content=text + b" " * padding), status)
    assert "bundle" in problem(http.post("/v1/query?format=raw", json=[{"name": "a"}]), 422)
    assert problem(http.post("/v1/query", json={"name": "a"}, headers={"If-Match": '"0"'}), 412)


def test_the_read_only_token_may_query_and_nothing_else(http, store, shared_service):
    store.put("a", EMB)
    token = {"Authorization": f"Bearer {Path(shared_service.path, 'read-token').read_text()}"}
    assert same(loaded(http.post("/v1/query", json={"name": "a"}, headers=token)), EMB)
    for method, path in (("PUT", "query"), ("POST", "query/a"), ("POST", "tensors/query")):
        assert "read-only" in problem(http.request(method, f"/v1/{path}", headers=token), 403)


def test_a_query_brings_names_back_from_disk_and_needs_no_helper(serve, tmp_path):
    service = serve("--capacity", "8MiB", "--spill-dir", tmp_path, http=True)
    store, values = service.connect(), {name: pattern(3 * MIB, ord(name)) for name in "abc"}
    handles = {name: store.put(name, value) for name, value in values.items()}
    asked = [{"name": name, "take": [5, -1]} for name in values]
    with service.http() as http:
        assert store.info("a").spilled
        found = loaded(http.post("/v1/query", json=asked[:2]))
        assert same(found, {name: values[name][[5, -1]] for name in "ab"})
        assert problem(http.post("/v1/query", json=asked), 507) and store.info("c").spilled
        assert same(loaded(http.get(f"/v1/data?handle={handles['c']}")), values["c"])
    assert children(service) == []


def test_a_handle_reads_its_own_version_and_view(http, store):
    store.put("a", MODEL | {"text": tl.column(list("abcdef"))})
    old = store.get("a")
    store.put("a", np.zeros(1))
    view = old["w"].T[::-2]
    for target in ("data", "data/", "data/a"):
        reply = http.get(f"/v1/{target}", params={"handle": str(view.handle), "take": "1,0"})
        assert same(loaded(reply), EMB[:6].T[::-2][[1, 0]])
        assert reply.headers["etag"] == f'"{old.version}"'
    described = got(http, "tensors", "", handle=str(view.handle), slice="1")
    assert described["keys"] == ["w"] and same(tl.attach(described), view[1])
    assert same(loaded(got(http, "data", handle=str(old["in"].handle), member="b")), np.arange(6))
    text = str(old["text"][::-2].handle)
    assert got(http, "data", handle=text, format="json").json()["data"] == ["f", "d", "b"]
    assert got(http, "data", handle=text, take="2", format="json").json()["data"] == ["b"]
    assert tl.attach(got(http, "tensors", handle=text, slice="1:")).tolist() == ["d", "b"]
    nameless = store.share(EMB)
    assert same(loaded(got(http, "data", "", handle=str(nameless.handle))), EMB)


def test_a_handle_is_only_looked_up_in_this_store(http, store, serve):
    other = serve().connect()
    ours = store.put("a", {"w": EMB, "object": tl.pickled({1})})

    def get(handle, target="data", **fields):
        text = str(msgspec.structs.replace(handle, **fields) if fields else handle)
        return http.get(f"/v1/{target}", params={"handle": text})

    with socket.create_server(("127.0.0.1", 0)) as listener:
        origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
        assert "another store" in problem(get(other.put("a", EMB), origin=origin), 404)
        moved = get(ours, "tensors/a", store=other.path, origin=origin, name="b").json()
        assert moved["handle"] == str(ours)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    with store.create("draft", (2,), "u1") as draft:
        assert "not sealed" in problem(get(draft.handle), 404)
    assert "not a handle" in problem(get(ours, id="../token"), 400)
    assert "does not fit" in problem(get(ours, _member=0, _view=((2,), (1,), -1)), 400)
    assert "limit" in problem(get(ours, _member=0, _view=((2**40,), (0,), 0)), 413)
    for place in ({"_member": 1}, {"_member": 9}, {"_path": ("none",)}):
        assert "does not have" in problem(get(ours, **place), 404)
    assert "leave out the name" in problem(get(ours, "data/b"), 400)
    assert "last slash" in problem(get(ours, "tensors"), 422)
    assert "one version" in problem(http.get(f"/v1/data/a?handle={ours}&newer_than=0"), 422)


@pytest.mark.parametrize("route", ["tensors", "data"])
def test_waiting_for_a_newer_version(http, store, route):
    def get(version, wait=0):
        return http.get(f"/v1/{route}/a", params={"newer_than": version, "wait": wait})

    assert problem(get(0), 404) and problem(get(0, 0.01), 404)
    first = store.put("a", EMB).version
    assert get(first - 1, 60).headers["etag"] == f'"{first}"'
    for reply in (get(first), get(first + 5, 0.01)):
        assert (reply.status_code, reply.content, reply.headers["etag"]) == (304, b"", f'"{first}"')
    with ThreadPoolExecutor() as pool:
        # One that waits for more must not hold up one behind it.
        later, sooner = pool.submit(get, first + 2, 60), pool.submit(get, first, 60)
        assert get(first, 0.05).status_code == 304
        store.put("ab", EMB)
        store.delete("a")
        second = store.put("a", pa.array([1])).version
        assert sooner.result().headers["etag"] == f'"{second}"' and not later.done()
        assert f'"{store.put("a", EMB).version}"' == later.result().headers["etag"]


def test_a_rename_or_a_link_is_a_newer_version(http, store):
    changes = [
        lambda: store.rename("b", "a", replace=True),
        lambda: store.link("a", store.get("a")[::-2]),
        lambda: store.update("a", metadata={"step": 1}),
    ]
    store.put("b", EMB)
    version = store.put("a", EMB[:1]).version
    with ThreadPoolExecutor() as pool:
        for change, expected in zip(changes, (EMB, EMB[::-2], EMB[::-2]), strict=True):
            waiting = pool.submit(http.get, f"/v1/data/a?newer_than={version}&wait=60")
            assert http.get(f"/v1/data/a?newer_than={version}&wait=0.05").status_code == 304
            change()
            version = store.info("a").version
            assert same(loaded(waiting.result()), expected)
    handle = str(store.get("a")[3:, 1].handle)
    assert same(loaded(got(http, "data", "", handle=handle, take="1,0")), EMB[::-2][[4, 3], 1])
