"""Release 1 beside columns, tables, pickled objects and links: it refuses them, and loses none."""

import os
import pickle
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import COMMAND, KIB, ROOT, Service, need, pattern, released, run_python
from support.kinds import KINDS, array_in, as_kind
from support.links import link_part
from support.peers import BIG, LOOPBACK, Relay, node

import tensorlib as tl

pytestmark = released.needs_its_numpy

ARRAY = pattern(300 * KIB)
NEW_KINDS = KINDS[1:]


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """The environment of a process that runs release 1."""
    return {"PYTHONPATH": str(released.export(tmp_path_factory.mktemp("released")))}


@pytest.fixture(scope="module")
def nodes(old):
    """A service of release 1 and one of this release, each a peer of the other."""
    with (
        Relay() as to_old,
        Relay() as to_new,
        node("--advertise", to_old.url, "--peer", LOOPBACK, **old) as old_service,
        node("--advertise", to_new.url, "--peer", LOOPBACK) as new_service,
    ):
        to_old.lead_to(old_service)
        to_new.lead_to(new_service)
        yield old_service, new_service
        assert "Traceback" not in old_service.log + new_service.log


def test_a_released_client_reads_the_rest_and_leaves_an_item_in_its_queue(store, old, tmp_path):
    import pyarrow as pa

    queue = store.queue("mixed")
    for kind in KINDS:
        store.put(kind, as_kind(ARRAY, kind))
        queue.put(as_kind(ARRAY, kind))
    store.put("numbers", pa.table({"x": [1, 2]}).replace_schema_metadata({"k": "v"}))
    code = """
        import pytest
        assert not hasattr(tl, "Column")
        store = tl.connect(sys.argv[1])
        print(*store.list(), store.get("tensor").size, store.get("numbers")["x"].tolist())
        queue = store.queue("mixed")
        assert queue.get(timeout=0).size == store.get("tensor").size
        for call in (lambda: store.get("column"), lambda: store.info("table"), queue.get):
            with pytest.raises(tl.Damaged, match="has format 2.*upgrade tensorlib"):
                call()
        store.put("pickled", 1)
        store.delete("table")
        assert store.stats().used > store.stats().stored
    """
    channel = store.channel("tensor")
    subscription = channel.subscribe()
    channel.send(ARRAY)
    printed = run_python(code, store.path, env=os.environ | old, cwd=tmp_path)
    assert np.array_equal(subscription.receive(0), ARRAY)
    channel.delete()
    assert printed == f"column numbers pickled table tensor {len(ARRAY)} [1, 2]"
    command, options = [*COMMAND, "ls", "--store", store.path], {"text": True, "cwd": tmp_path}
    assert "numbers" in subprocess.check_output(command, env=os.environ | old, **options)
    for _ in NEW_KINDS:
        assert np.array_equal(array_in(queue.get(timeout=0)), ARRAY)


@pytest.mark.parametrize("kind", NEW_KINDS)
def test_a_released_service_is_to_be_upgraded_and_keeps_nothing(nodes, kind):
    store = nodes[0].connect()
    for array in (ARRAY[:9], ARRAY):
        value = as_kind(array, kind)
        for call in (store.share, store.queue("q").put, lambda value: store.put("new", value)):
            with pytest.raises(tl.UnsupportedType, match=r"too old .* upgrade it"):
                call(value)
    assert ("new" in store, store.queue("q").qsize(), store.stats().drafts) == (False, 0, 0)


def test_a_released_client_is_told_to_upgrade_for_a_link_and_reads_its_base(store, old, tmp_path):
    store.put("base", ARRAY)
    store.link("view", store.get("base")[:9])
    code = """
        import pytest
        store = tl.connect(sys.argv[1])
        with pytest.raises(tl.Damaged, match="has format 2.*upgrade tensorlib"):
            store.get("view")
        print(*store.list(), store.get("base").size)
        store.delete("base")
    """
    printed = run_python(code, store.path, env=os.environ | old, cwd=tmp_path)
    assert printed == f"base view {len(ARRAY)}" and np.array_equal(store.get("view"), ARRAY[:9])


def test_a_released_service_is_too_old_for_links(nodes):
    store = nodes[0].connect()
    handle, base = store.put("base", ARRAY), store.get("base")
    wide = {"text": "x" * 100_000}
    for call in (
        lambda: store.link("new", base[:1]),
        lambda: store.link("new", {"a": base, "b": ARRAY}, metadata=wide),
        lambda: store.update("base", metadata=wide),
        lambda: store.rename("base", "new"),
        lambda: link_part(store, "new", "base"),
    ):
        with pytest.raises(tl.UnsupportedType, match="too old for link, update and rename; upgr"):
            call()
    assert ("new" in store, store.info("base").handle, store.stats().drafts) == (False, handle, 0)


def test_a_released_node_gets_a_link_as_an_ordinary_object(nodes):
    receiver, origin = (service.connect() for service in nodes)
    handle = origin.link("rows", origin.share(BIG)[5:9])
    receiver.pull(handle.origin, "rows")
    assert np.array_equal(receiver.get("rows"), BIG[5:9])


def test_a_released_service_is_too_old_for_channels(nodes):
    with pytest.raises(tl.UnsupportedType, match="too old for channels; upgrade"):
        nodes[0].connect().channel("c")


def test_a_released_service_is_too_old_for_the_inventory_and_can_still_be_listed(nodes):
    store = nodes[0].connect()
    for call in (store.usage, store.totals, store.queues, store.channels):
        with pytest.raises(tl.UnsupportedType, match=r"too old for the inventory.*upgrade"):
            call()
    with pytest.raises(tl.UnsupportedType, match="too old"):
        store.list(sort="size")
    store.put("listed", 1)
    ls = subprocess.run([*COMMAND, "ls", "listed", "--store", store.path], capture_output=True)
    assert (ls.returncode, ls.stderr) == (0, b"1 name\n") and b"listed" in ls.stdout


def test_a_released_service_is_too_old_for_snapshots(nodes, store, tmp_path):
    store.put("saved", ARRAY)
    store.snapshot(tmp_path, "saved")
    for call in (nodes[0].connect().snapshot, nodes[0].connect().restore):
        with pytest.raises(tl.UnsupportedType, match="too old for snapshots; upgrade"):
            call(tmp_path)
    assert store.restore(tmp_path).names == 1 and "saved" not in nodes[0].connect()


def test_a_released_node_asks_for_an_upgrade_and_still_gets_tensors(nodes):
    receiver, origin = (service.connect() for service in nodes)
    bundle = origin.share({"text": tl.column(["a", "b"]), "big": BIG, "more": BIG + 1})
    origin.put("table", bundle)
    for handle in (bundle.handle, bundle["text"].handle, bundle["text"][1:].handle):
        with pytest.raises(tl.Damaged, match="later release, so upgrade this service"):
            receiver.attach(handle)
    with pytest.raises(tl.Damaged, match="later release, so upgrade this service"):
        receiver.pull(bundle.handle.origin, "table")
    assert np.array_equal(receiver.attach(bundle["big"][5:9].handle), BIG[5:9])
    numbers = origin.share({"big": BIG, "more": BIG + 1})
    assert np.array_equal(receiver.attach(numbers.handle)["more"], BIG + 1)


def test_a_released_origin_serves_every_way_of_reading(nodes, monkeypatch):
    origin, receiver = (service.connect() for service in nodes)
    monkeypatch.setattr("tensorlib._client.attach._is_store", lambda path: path == receiver.path)
    monkeypatch.setenv("TENSORLIB_STORE", receiver.path)
    table = origin.share({"big": BIG, "more": BIG + 1})
    tensor, data = (pickle.loads(pickle.dumps(each)) for each in (table["big"], table))
    assert [tensor[i].tolist() for i in range(8)] == BIG[:8].tolist()
    assert not Path(receiver.path, "objects", table.handle.id).exists()
    assert np.array_equal(tensor.take([9, 2]), BIG[[9, 2]])
    assert np.array_equal(data.rows[3]["more"], BIG[3] + 1)


def test_a_released_service_refuses_the_store_untouched_until_the_manual_s_step(
    serve, old, tmp_path
):
    service = serve("--capacity", "1MiB", "--spill-dir", tmp_path)
    store = service.connect()
    store.put("spilled column", as_kind(ARRAY, "column"))
    store.put("spilled", ARRAY)
    store.put("room", pattern(900 * KIB))
    store.delete("room")
    store.link("link", store.share(ARRAY[:9]))
    queue, held = store.queue("q", maxsize=9), store.share(["held"])
    for kind in KINDS:
        store.put(f".a/{kind}", as_kind(ARRAY[:9], kind))
        queue.put(as_kind(ARRAY[:9], kind))
    service.stop()

    def files():
        paths = [*Path(service.path).rglob("*"), *tmp_path.rglob("*")]
        return {path: path.read_bytes() for path in paths if path.is_file()}

    before, options = files(), {"path": service.path, "env": os.environ | old}
    refused = Service(**options)
    refused.spawn()
    assert refused.process.wait(60) == 1
    assert re.search("has format 2.*upgrade tensorlib", refused.log)
    assert files() == before
    refused.close()

    manual = (ROOT / "docs/guides/deployment.md").read_text().partition("## Go back")[2]
    step = re.search(r"```sh\n(.*?)```", manual, re.S)[1]
    subprocess.run(["sh", "-ec", step], env=os.environ | {"STORE": service.path}, check=True)
    serve("--spill-dir", tmp_path, **options)
    assert store.list() == [".a/tensor", "spilled"]
    assert np.array_equal(store.get("spilled"), ARRAY)
    assert (queue.qsize(), queue.get().tolist()) == (1, ARRAY[:9].tolist())
    assert (held.tolist(), store.stats().damaged) == (["held"], 0)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_released_client_reads_the_numbers_of_a_frame_with_any_index(store, old, tmp_path):
    frame = need("pandas").DataFrame({"x": [1.5, np.nan]}, ["a", "b"])
    store.put("frame", frame.assign(code=frame["x"].fillna(0).astype("category")))
    code = """
        assert not hasattr(tl, "Column")
        print({key: t.tolist() for key, t in tl.connect(sys.argv[1]).get("frame").items()})
    """
    printed = run_python(code, store.path, env=os.environ | old, cwd=tmp_path)
    assert printed == "{'x': [1.5, nan], 'code': [1.5, 0.0]}"
