"""Links of every kind of value, against NumPy and pyarrow."""

import copy
import ctypes
import io
import os
import pickle
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from msgspec.structs import replace
from support import MIB, address, comparable, eventually, need, pattern, run_python
from support.links import bases_of, link_part, mapped_from, variety

import tensorlib as tl
from tensorlib._client import opening
from tensorlib._core import limits, protocol
from tensorlib._core.linking import Linker, Piece
from tensorlib._core.nodes import root

GRID = np.arange(4 * 5 * 6, dtype="int16").reshape(4, 5, 6)
INDEX = basic_indices(GRID.shape, allow_newaxis=True)


@settings(max_examples=100)
@given(INDEX, st.booleans(), st.booleans(), st.data())
def test_any_view_and_any_view_of_that(store, index, fortran, turned, data):
    store.put("grid", np.asfortranarray(GRID) if fortran else GRID)
    view, expected = store.get("grid")[index], GRID[index]
    view, expected = (view.T, expected.T) if turned else (view, expected)
    handle = store.link("view", view)
    linked = store.get("view")
    assert comparable(linked) == comparable(np.asarray(expected)) and linked.handle == handle

    again = data.draw(basic_indices(expected.shape))
    store.link("again", {"x": linked[again]})
    expected = comparable(np.asarray(expected[again]))
    member = store.get("again")["x"]
    for each in member, tl.attach(member.handle), tl.attach(linked[again].handle):
        assert comparable(each) == expected == comparable(pickle.loads(pickle.dumps(each)))
    assert comparable(store.get("again").numpy()["x"]) == expected
    assert comparable(store.get("again", copy=True)["x"]) == expected
    assert comparable(store.get("view", copy=True)) == comparable(linked)
    assert bases_of(store, "again") == [view.handle.id]  # and not the link between them


@settings(max_examples=60)
@given(st.slices(40), st.slices(40), st.sampled_from(["arrow", "numpy"]))
def test_any_rows_of_a_column_and_any_rows_of_those(store, first, second, kind):
    words = [f"word {i}" for i in range(40)]
    if kind not in store:
        # A dictionary keeps its chunks apart.
        chunks = [pa.array(words[i : i + 9]).dictionary_encode() for i in range(0, 40, 9)]
        store.put(kind, pa.chunked_array(chunks) if kind == "arrow" else np.array(words))
    store.link("some", store.get(kind)[first])
    store.link("fewer", store.get("some")[second])
    expected = words[first][second]
    for column in store.get("fewer"), tl.attach(store.get("some")[second].handle):
        assert list(column) == column.tolist() == column.arrow().to_pylist() == expected
        assert column.take(range(len(expected))[::-1]).tolist() == expected[::-1]
        assert copy.deepcopy(column) == expected == pickle.loads(pickle.dumps(column))
    assert store.info("fewer").shape == (len(expected),)
    assert bases_of(store, "fewer") == [store.info(kind).handle.id]


def test_every_kind_of_member_is_what_a_put_of_it_gives(store, tmp_path):
    value = variety(store)
    store.put("copy", value)
    store.link("link", value)
    expected = comparable(store.get("copy"))
    del value
    store.delete("base")
    store.update("link", metadata={"a": 1})
    store.rename("link", "moved")
    linked = store.get("moved")
    assert comparable(linked) == expected == comparable(copy.deepcopy(linked))
    assert linked["table"].table().equals(store.get("copy")["table"].table(), check_metadata=True)
    assert comparable(store.get("moved", copy=True)) == expected
    assert linked["state"]._metadata == {"": {"version": 2}}
    assert address(linked["whole"].numpy()) == address(linked["tied"].numpy())
    assert linked["broadcast"].layout.strides[0] == 0
    store.put("compact", linked)
    store.queue("links").put(linked)
    assert comparable(store.get("compact")) == expected == comparable(store.queue("links").get())
    code = "print(tl.attach(sys.argv[1])['strided'].tolist())"
    assert run_python(code, linked.handle) == str(linked["strided"].tolist())

    store.link("arrays", {key: linked[key] for key in ("strided", "broadcast", "new")})
    store.save("arrays", tmp_path / "arrays.npz")
    assert comparable(dict(np.load(tmp_path / "arrays.npz"))) == comparable(store.get("arrays"))


def test_only_what_is_new_takes_memory_and_latest_follows(serve):
    store = serve().connect()
    layers = OrderedDict((f"layer{i}", pattern(MIB, i)) for i in range(8))
    store.put("model", layers)
    before, model = store.stats().used, store.get("model")
    for i in range(10):
        store.link(f"variant{i}", {**model, "layer3": pattern(MIB, 100 + i)})
    assert 10 * MIB < store.stats().used - before < 10.2 * MIB
    assert 10 * MIB < store.stats().linked < 10.1 * MIB
    info, plain = store.info("variant4"), store.info("model")
    assert info.link and info.nbytes == 8 * MIB and 9 * MIB < info.keeps < 9.01 * MIB
    assert (plain.link, plain.keeps) == (False, 0)

    rows = model["layer3"][5::7]
    for i in (2, 7):
        store.link("model", store.get(f"variant{i}"))
        model, rows = model.latest(), rows.latest()
        assert comparable(model) == comparable(layers | {"layer3": pattern(MIB, 100 + i)})
        assert np.array_equal(rows, pattern(MIB, 100 + i)[5::7])
    del model, rows
    for name in store.list():
        store.delete(name)
    eventually(lambda: store.stats().used == store.stats().pooled)


def test_a_strided_member_follows_its_name_to_any_shape(store):
    store.put("grid", GRID)
    store.link("x", {"a": store.get("grid")[:, 1]})
    member = store.get("x")["a"]
    store.put("x", {"a": np.ones(2)})
    assert member.latest().tolist() == [1, 1]
    with pytest.raises(tl.VersionConflict):
        member[1:].latest()


def test_what_is_not_sealed_in_this_store_is_copied(store, serve):
    other = serve().connect()
    other.put("far", GRID)
    store.put("near", GRID)
    draft = store.create("draft", 3, "int8")
    value = {"far": other.get("far"), "array": store.get("near").numpy(), "draft": draft.tensor}
    store.link("x", value)
    draft.abort()
    assert not store.info("x").link and store.get("x")["far"].tolist() == GRID.tolist()


def test_update_changes_only_what_it_is_given(store):
    first = store.put("x", GRID, metadata={"a": 1}, ttl=500, evictable=True)
    expires, held = store.info("x").expires, store.get("x")[1]
    second = store.update("x", metadata={"b": 2}, if_version=first.version)
    info = store.info("x")
    assert (info.metadata, info.expires, info.evictable) == ({"b": 2}, expires, True)
    assert info.handle == second and second.version > first.version
    assert held.metadata == {"a": 1} and held.latest().metadata == {"b": 2}
    store.update("x", ttl=900)
    assert store.info("x").expires > expires + 300 and store.info("x").metadata == {"b": 2}
    store.update("x", ttl=None, metadata={})
    assert (store.info("x").expires, store.info("x").metadata) == (None, {})
    with pytest.raises(tl.VersionConflict):
        store.update("x", metadata={"c": 3}, if_version=first.version)
    with pytest.raises(tl.NotFound):
        store.update("y", ttl=1)
    with pytest.raises(tl.InvalidInput, match="ttl"):
        store.update("x", ttl=0)
    assert bases_of(store, "x") == [first.id]
    store.update("x", ttl=0.01)
    eventually(lambda: "x" not in store)


def test_rename_and_its_events(store):
    store.put("a", GRID, metadata={"a": 1}, ttl=500)
    taken, expires = store.put("b", 0), store.info("a").expires
    with store.watch(timeout=0) as changes:
        with pytest.raises(tl.AlreadyExists):
            store.rename("a", "b")
        with pytest.raises(tl.VersionConflict):
            store.rename("a", "c", if_version=taken.version)
        with pytest.raises(tl.InvalidInput):
            store.rename("a", "c/../d")
        with pytest.raises(tl.NotFound):
            store.rename("c", "d")
        moved = store.rename("a", "b", replace=True)
        store.rename("b", "b")
        seen = [(event.kind, event.name) for event in changes]
    assert seen == [("put", "b"), ("delete", "a"), ("put", "b")]
    assert store.list() == ["b"] and moved.name == "b" == store.get("b").name
    assert (store.info("b").metadata, store.info("b").expires) == ({"a": 1}, expires)


@pytest.mark.parametrize("members", [300, 5000])
def test_long_manifests_and_metadata(store, members):
    store.put("x", {f"member{i}": np.full(2, i) for i in range(members)})
    notes = {"text": "é" * (limits.METADATA_BYTES // 2 - 20)}
    store.link("y", store.get("x"))
    store.rename("y", "z")
    store.update("z", metadata=notes)
    assert store.get("z").metadata == notes
    assert comparable(store.get("z")) == comparable(store.get("x"))


def test_an_update_beside_puts_never_brings_back_an_older_value(store):
    """The manifest is long enough for the service to let other requests in while it links."""

    def put(count):
        store.put("x", {"count": count, **{f"member{i}": np.full(2, i) for i in range(300)}})
        return store.get("x")["count"]

    put(0)
    with ThreadPoolExecutor(1) as thread:
        counts = thread.submit(lambda: [(put(n), store.get("x")["count"]) for n in range(20)])
        while not counts.done():
            store.update("x", ttl=500)
    assert counts.result() == [(n, n) for n in range(20)] and store.get("x")["count"] == 19


def test_mutable_tensors_stay_one_memory(store):
    store.put("x", np.zeros((2, 3), int), mutable=True)
    before = store.get("x", writable=True)
    store.rename("x", "y")
    store.link("z", {"column": store.get("y")[:, 1], "own": np.zeros(1)}, mutable=True)
    before[0] = 1
    after = store.get("z", writable=True)
    after["column"][1] = 7
    pickle.loads(pickle.dumps(after))["own"][0] = 5
    assert store.get("y").tolist() == [[1, 1, 1], [0, 7, 0]] == before.tolist()
    assert store.get("z")["own"].tolist() == [5] and not store.get("z")["own"].writable

    store.put("fixed", GRID)
    with pytest.raises(tl.InvalidInput, match=r"'x' is mutable.*mutable=True"):
        store.link("no", store.get("y"))
    with pytest.raises(tl.InvalidInput, match="'fixed' is immutable"):
        store.link("no", {"a": store.get("y"), "b": store.get("fixed")}, mutable=True)
    assert "no" not in store


def test_http_writes_part_of_a_mutable_link_in_its_base(store, http):
    store.put("x", np.zeros((3, 4), "uint8"), mutable=True)
    store.link("y", {"own": np.zeros(2, "uint8"), "view": store.get("x")[1:, ::-2]}, mutable=True)
    store.rename("y", "z")
    raw = {"dtype": "uint8", "shape": "2"}
    for query in {"member": "view", "slice": "1"}, {"member": "own"}:
        reply = http.put("/v1/data/z", params=query | raw, content=b"\1\2")
        assert reply.status_code == 204, reply.text
    assert store.get("x").tolist() == [[0] * 4, [0] * 4, [0, 2, 0, 1]]
    assert store.get("z")["own"].tolist() == [1, 2]


def test_a_channel_carries_a_link_and_a_message_is_copied_into_one(store):
    store.link("x", variety(store))
    with (channel := store.channel("links")).subscribe() as subscription:
        channel.send(linked := store.get("x"))
        message = subscription.receive(0)
    channel.delete()
    store.link("y", {"sent": message["strided"], "stored": linked["strided"]})
    assert comparable(message) == comparable(linked)
    assert store.get("y")["sent"].tolist() == linked["strided"].tolist()
    assert len(bases_of(store, "y")) == 2


def test_a_stray_write_is_private_and_is_not_linked(store):
    store.put("x", np.zeros(4))
    store.link("y", store.get("x")[1:])
    held = store.get("y")
    (ctypes.c_double * 3).from_address(address(held.numpy()))[:] = [1, 1, 1]
    store.link("z", held)
    assert held.tolist() == [1] * 3 and not any(store.get(name).numpy().any() for name in "xyz")


def test_the_limit_on_bases(store):
    parts = {i: store.share(np.full(1, i)) for i in range(limits.BASES + 1)}
    with pytest.raises(tl.LimitExceeded, match=r"65 objects.*put"):
        store.link("x", parts)
    parts.popitem()
    store.link("x", parts)
    del parts
    assert [each.item() for each in store.get("x").values()] == list(range(limits.BASES))


def test_rows_of_a_frame_keep_their_schema_and_labels(store):
    pd = need("pandas")
    frame = pd.DataFrame({"n": [1.5, None, 3, 4, 5], "s": list("abcde")})
    for index in range(10, 20, 2), pd.Index(list("vwxyz"), name="key"):
        store.put("frame", frame := frame.set_axis(index))
        link_part(store, "some", "frame", index="1:")
        link_part(store, "fewer", "some", index="::-2")
        store.delete("frame")
        pd.testing.assert_frame_equal(store.get("some").pandas(), frame.iloc[1:])
        pd.testing.assert_frame_equal(store.get("fewer").pandas(), frame.iloc[1:].iloc[::-2])


def test_a_reader_that_finds_a_base_gone_looks_again(store, monkeypatch):
    """The link is freed between the look-up of its name and the open, which a hard link mimics."""
    base = store.put("x", np.zeros(3))
    store.update("x", metadata={})
    name = f"{store.path}/names/x"
    stale = f"{store.path}/damaged/stale"
    os.link(name, stale)
    store.put("x", np.ones(3))
    eventually(lambda: not os.path.exists(f"{store.path}/objects/{base.id}"))
    fd, header, found = store._link.directory.open(os.fsencode(stale))
    os.unlink(stale)
    opens, real = [(fd, header, found)], type(store._link.directory).open
    monkeypatch.setattr(
        type(store._link.directory), "open", lambda *args: opens.pop() if opens else real(*args)
    )
    assert opening.open_name(store._link, "x").root().tolist() == [1, 1, 1] and not opens


def test_the_service_checks_a_link(store):
    store.put("x", GRID)
    store.link("y", store.get("x"))
    header = store._link.directory.current("x")
    piece = Piece(header, root(header.decode()))

    def refused(match, error=tl.InvalidInput, moved=None, name="z", **changes):
        manifest = Linker().manifest(piece._replace(header=replace(header, **changes)), b"", moved)
        put = protocol.Put(
            os.urandom(16), protocol.Target(name, link=True), len(manifest), 0, manifest
        )
        with pytest.raises(error, match=match):
            store._link.call(put)

    refused("no longer in the store", tl.NotFound, id="0" * 32)
    refused("does not fit its base", id=store.info("y").handle.id)
    refused("does not fit its base", data_size=MIB)
    refused("needs bytes", data_size=1)
    refused("only a rename", moved=header.id)
    refused("needs a name", name=None)
    assert store.list() == ["x", "y"]


def test_http_gives_values_and_descriptors(store, http):
    value = variety(store)
    store.link("x", value)
    store.put("copy", value)
    store.link("column", store.get("base")["grid"][::-1, 3])

    formats = {"strided": "npy", "broadcast": "json", "table": "arrow", "rows": "arrow"}
    for member, format in (formats | {"stepped": "json", "state": "safetensors"}).items():
        query = {"member": member, "format": format}
        linked, copied = (http.get(f"/v1/data/{name}", params=query) for name in ("x", "copy"))
        if format == "arrow":
            assert (
                pa.ipc.open_file(linked.content).read_all()
                == pa.ipc.open_file(copied.content).read_all()
            )
        else:
            assert linked.status_code == 200 and linked.content == copied.content
        assert http.get("/v1/preview/x", params={"member": member}).status_code == 200
    got = np.load(io.BytesIO(http.get("/v1/data/column?slice=1:&take=2,0").content))
    assert got.tolist() == store.get("column")[1:].take([2, 0]).tolist()

    described = http.get("/v1/tensors/x").json()
    assert described["link"] and described["keeps"] == store.info("x").keeps
    assert described["file"] == ""  # its members are in two
    for member in described["members"]:
        found = store.get("x")
        for key in member["name"].split("."):
            found = found[int(key) if key.isdigit() else key]
        assert comparable(mapped_from(store, member)) == comparable(found)
    one = http.get("/v1/tensors/column?slice=2:").json()
    assert mapped_from(store, one).tolist() == store.get("column")[2:].tolist()
    storage = http.get("/v1/tensors/x?member=stepped&slice=1::2").json()["storage"]
    assert (storage["first_row"], storage["row_step"], storage["file"]) == (46, -6, one["file"])
    listed = {each["name"]: each["link"] for each in http.get("/v1/tensors").json()["tensors"]}
    assert listed == {"base": False, "column": True, "copy": False, "x": True}
