"""Fetching between real services, through a relay that counts and breaks what they send."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from support import COMMAND, KIB, MIB, address, eventually, pattern
from support.inventory import checked
from support.peers import BIG, Relay, altered, elsewhere, kept, node

import tensorlib as tl


def connections(service):
    with open(f"/proc/{service.pid}/net/unix") as table:
        return {line.split()[6] for line in table if service.path in line}


def asked_at_once(service, relay, handles):
    """Attach each on a thread, with the first transfer held up until all have connected."""
    relay.break_at(1000, "wait")
    before, stores = connections(service), [service.connect() for _ in handles]
    with ThreadPoolExecutor(len(handles)) as pool:
        futures = [pool.submit(stores[0].attach, handles[0])]
        assert relay.reached.wait(30)
        futures += [pool.submit(s.attach, h) for s, h in zip(stores[1:], handles[1:], strict=True)]
        eventually(lambda: len(connections(service) - before) >= len(handles))
        relay.resume.set()
    for store in stores:
        store.close()
    return [future.result() for future in futures]


def test_a_handle_from_another_node_gives_that_version(there, here, relay):
    handle = there.put("a/b", BIG, metadata={"step": 3})
    copy = here.attach(str(handle))
    assert handle.origin == relay.url
    np.testing.assert_array_equal(copy, BIG)
    assert (copy.name, copy.version, copy.metadata) == ("a/b", handle.version, {"step": 3})
    assert (copy.handle.id, copy.handle.origin) == (handle.id, relay.url)
    owner = next(each for each in checked(here.usage(100)).copies.largest if each.name == "a/b")
    assert (owner.state, owner.source, owner.holders[0].pid) == ("copied", relay.url, os.getpid())
    assert not copy.writable
    assert "a/b" not in here
    with open("/proc/self/maps") as maps:
        (line,) = (line for line in maps if f"{here.path}/objects/{handle.id}" in line)
    low, high = (int(end, 16) for end in line.split()[0].split("-"))
    assert low <= address(copy.numpy()) < high
    with pytest.raises(tl.InvalidInput, match="copy from another machine"):
        copy.latest()


def test_it_crosses_once_however_many_ask(cluster, there, here, relay):
    tensor = there.attach(there.put("t", BIG))
    views = [tensor, *[tensor] * 4, tensor[:8], tensor[:, 5], tensor.T]
    copies = asked_at_once(cluster[2], relay, [view.handle for view in views])
    for view, copy in zip(views, copies, strict=True):
        np.testing.assert_array_equal(copy, view)
    del copies
    here.attach(tensor[100:].handle)
    assert len(relay.requests) == 1
    assert relay.sent < BIG.nbytes + KIB


def test_a_small_view_crosses_alone_and_once(cluster, there, here, relay):
    view = there.attach(there.put("t", BIG, metadata={"k": 1}))[100:200, ::-4]
    before = kept(here)
    for copy in asked_at_once(cluster[2], relay, [view.handle] * 4):
        np.testing.assert_array_equal(copy, BIG[100:200, ::-4])
        assert (copy.name, copy.version, copy.metadata) == ("t", view.version, {"k": 1})
    assert len(relay.requests) == 1
    assert relay.sent < view.nbytes + KIB
    assert kept(here) - before < view.nbytes + 8 * KIB


@pytest.mark.parametrize(
    ("array", "index"),
    [(BIG, np.s_[:600]), (BIG[:8], np.s_[0])],
    ids=["large view", "small tensor"],
)
def test_the_whole_comes_when_a_view_would_save_little(there, here, relay, array, index):
    tensor = there.attach(there.put("t", array))
    np.testing.assert_array_equal(here.attach(tensor[index].handle), array[index])
    np.testing.assert_array_equal(here.attach(tensor.handle), array)
    assert len(relay.requests) == 1


def test_any_view_arrives_as_numpy_would_cut_it(there, here):
    array = np.arange(40 * 30 * 24).reshape(40, 30, 24)
    tensors = [there.share(array), there.share(np.asfortranarray(array))]
    checked = []

    @settings(max_examples=120)
    @given(
        st.sampled_from(tensors),
        basic_indices(array.shape, allow_newaxis=True),
        st.booleans(),
    )
    def check(tensor, index, transposed):
        view, expected = tensor[index], array[index]
        if transposed:
            view, expected = view.T, expected.T
        if 2 * view.nbytes <= array.nbytes:  # a whole copy would answer all the rest
            np.testing.assert_array_equal(here.attach(view.handle).numpy(), expected, strict=True)
            checked.append(index)

    check()
    assert len(checked) > 40
    assert not any(os.path.exists(f"{here.path}/objects/{t.handle.id}") for t in tensors)


@pytest.mark.parametrize(
    "array",
    [
        np.zeros((0, 3), np.float32),
        np.array(2.5),
        np.asfortranarray(BIG),
        np.arange(200_000).astype(ml_dtypes.bfloat16),
        np.arange(200_000) % 3 == 0,
        np.arange(200_000) * 1j,
    ],
    ids=["empty", "0-d", "column-major", "bfloat16", "bool", "complex"],
)
def test_dtypes_and_layouts_survive(there, here, array):
    tensor = there.share(array)
    if array.size > 1:
        np.testing.assert_array_equal(here.attach(tensor[::7].handle), array[::7], strict=True)
    copy = here.attach(tensor.handle)
    np.testing.assert_array_equal(copy, array, strict=True)
    assert copy.layout == tensor.layout


def test_bundles_cross_whole_or_one_member_at_a_time(there, here, relay):
    bias = np.arange(5.0)
    value = {"w": BIG, "tied": BIG, "head": {"bias": bias, "steps": [1, "two"]}}
    bundle = there.attach(there.put("model", value))
    np.testing.assert_array_equal(here.attach(bundle["head"]["bias"].handle), bias)
    assert relay.sent < KIB
    assert here.attach(bundle["head"].handle)["steps"] == [1, "two"]
    arrays = here.attach(bundle.handle).numpy()
    np.testing.assert_array_equal(arrays["w"], BIG)
    assert address(arrays["w"]) == address(arrays["tied"])
    assert len(relay.requests) == 2


def test_unpickling_fetches_nothing_and_first_use_fetches_what_is_used(cluster, there, here, relay):
    tensor, bundle = there.share(BIG), there.share({"inner": {"x": np.arange(4)}})
    assert elsewhere(cluster[2], "print(values[0].shape)", tensor, bundle) == "(1024, 1024)"
    assert not relay.requests
    code = """
        tensor, inner = values
        row = tensor[7]
        print(row.numpy().sum(), row[::2].numpy().sum(), inner["x"].tolist())
    """
    printed = elsewhere(cluster[2], code, tensor, bundle["inner"])
    assert printed == f"{BIG[7].sum()} {BIG[7, ::2].sum()} [0, 1, 2, 3]"
    assert len(relay.requests) == 2
    assert relay.sent < 8 * KIB


def test_copies_are_evicted_unless_held_and_outlive_both_services(there, relay):
    handles = [there.put(f"t{i}", BIG + i) for i in range(4)]
    with node("--peer", relay.url, "--capacity", "10MiB", http=False) as service:
        store = service.connect()
        held = store.attach(handles[0])
        for handle in [*handles[1:], handles[1]]:
            np.testing.assert_array_equal(store.attach(handle), there.attach(handle))
        assert (len(relay.requests), store.stats().evictions) == (5, 3)
        second = store.attach(handles[1])
        with pytest.raises(tl.StoreFull):
            store.attach(handles[2])
        np.testing.assert_array_equal(held, BIG)
        del held, second

        relay.reset()
        relay.reply = b""
        service.kill()
        np.testing.assert_array_equal(store.attach(handles[1]), BIG + 1)
        service.start()
        np.testing.assert_array_equal(store.attach(handles[0]), BIG)
        assert (relay.requests, store.list()) == ([], [])
        store.put("own", pattern(9 * MIB))  # they are still evictable


def test_a_spilled_tensor_is_brought_back_to_be_sent(here, tmp_path):
    with Relay() as relay:
        options = ("--advertise", relay.url, "--capacity", "6MiB", "--spill-dir", tmp_path)
        with node(*options) as origin, origin.connect() as store:
            relay.lead_to(origin)
            handle = store.put("first", BIG)
            store.put("second", BIG + 1)
            assert store.stats().spills == 1
            np.testing.assert_array_equal(here.attach(handle), BIG)
            np.testing.assert_array_equal(here.attach(here.pull(relay.url, "second")), BIG + 1)


def test_pull_copies_by_name_as_a_version_of_our_own(there, here, relay):
    name = "models/a b?c=é&d#%2F+"
    there.put(name, {"w": BIG}, metadata={"k": 1})
    handle = here.pull(relay.url + "/", name)
    copy = here.get(name)
    np.testing.assert_array_equal(copy["w"], BIG)
    assert (copy.handle, copy.metadata, handle.origin) == (handle, {"k": 1}, None)
    assert not here.info(name).evictable

    there.put(name, BIG[0])
    here.pull(relay.url, name, to="other", evictable=True, ttl=500)
    np.testing.assert_array_equal(here.get("other"), BIG[0])
    assert here.info("other").evictable and here.info("other").expires
    with pytest.raises(tl.AlreadyExists):
        here.pull(relay.url, name, replace=False)
    assert len(relay.requests) == 2
    with pytest.raises(tl.NotFound, match=f"at {relay.url}, no tensor is named 'nothing'"):
        here.pull(relay.url, "nothing")


def test_the_pull_command(there, here, relay):
    there.put("t", BIG)
    command = [*COMMAND, "pull", relay.url, "t", "--store", here.path]
    subprocess.run(command, check=True, timeout=60)
    np.testing.assert_array_equal(here.get("t"), BIG)


def test_a_pull_keeps_its_condition_to_the_end(there, here, relay):
    there.put("t", BIG)
    relay.break_at(MIB, "wait")
    with ThreadPoolExecutor() as pool:
        pulled = pool.submit(here.pull, relay.url, "t", replace=False)
        assert relay.reached.wait(30)
        here.put("t", np.arange(3))
        relay.resume.set()
    assert isinstance(pulled.exception(), tl.AlreadyExists)
    assert here.get("t").tolist() == [0, 1, 2]
    eventually(lambda: not here.stats().drafts)


def test_mutable_tensors_and_drafts_are_refused(there, here, relay):
    mutable = there.put("m", BIG, mutable=True)
    for handle in (mutable, there.attach(mutable)[0].handle):
        with pytest.raises(tl.InvalidInput, match="'m' is mutable"):
            here.attach(handle)
    with pytest.raises(tl.InvalidInput, match="'m' is mutable"):
        here.pull(relay.url, "m")
    with pytest.raises(tl.InvalidInput, match="another machine"):
        here.attach(mutable, writable=True)
    with there.create("d", (4,), "int8") as draft:
        with pytest.raises(tl.InvalidInput, match="drafts"):
            here.attach(draft.handle)
        with pytest.raises(tl.NotFound):
            here.attach(altered(draft.handle, version=1))


def test_a_replaced_version_is_served_while_held_and_then_is_gone(there, here):
    held = there.attach(there.put("t", BIG))
    dropped = there.put("t", BIG + 1)
    there.put("t", BIG + 2)
    np.testing.assert_array_equal(here.attach(held.handle), BIG)
    eventually(lambda: there.stats().retired < 6 * MIB)
    with pytest.raises(tl.NotFound, match=f"version {dropped.version} of 't'.*replaced"):
        here.attach(dropped)


def test_a_version_replaced_in_flight_still_arrives_whole(there, here, relay):
    array = pattern(32 * MIB)  # more than the sockets buffer
    handle = there.put("t", array)
    relay.break_at(MIB, "wait")
    with ThreadPoolExecutor() as pool:
        copy = pool.submit(here.attach, handle)
        assert relay.reached.wait(30)
        for seed in (1, 2):
            there.put("t", pattern(32 * MIB, seed))
        relay.resume.set()
    np.testing.assert_array_equal(copy.result(), array)
    eventually(lambda: not there.stats().retired)


def test_a_header_too_large_for_the_event_loop_crosses(cluster, here, there):
    value = {f"layer.{i}": np.arange(i, i + 40) for i in range(3000)} | {"big": BIG}
    bundle = there.attach(there.put("many", value))
    np.testing.assert_array_equal(here.attach(bundle["big"][::3, 1].handle), BIG[::3, 1])
    for handle in (bundle.handle, here.pull(cluster[1].url, "many")):
        copy = here.attach(handle).numpy()
        assert list(copy) == list(value)
        assert all(np.array_equal(copy[key], value[key]) for key in value)
