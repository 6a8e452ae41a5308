"""The C path and the Python path write the same messages, and read each other's alike."""

import gc
import mmap
import os
import random
import sys
import tracemalloc
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from support import KIB, comparable, pattern, python, run_python, unavailable
from support.messages import some_array, some_dict

import tensorlib as tl
from tensorlib._client.channels.messages import encode, open_message
from tensorlib._core import ring
from tensorlib._core.native import FORCED, FREE_THREADED, absence, native

if absence not in ("", FORCED):
    unavailable(absence)


@pytest.fixture
def channel(store):
    channel = store.channel("native", depth=1)
    yield channel
    channel.delete()


@pytest.fixture
def slot(store, channel):
    """The bytes of the channel's only slot."""
    with Path(store.path, "channels", f"{channel._id}.ring.0").open("r+b") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)[8 * ring.SLOTS :]


def some_values(count):
    """Each comes several times, as the short cuts are for a message that is like the last."""
    rng = random.Random(0)
    for _ in range(count):
        value = rng.choice((some_array, some_dict))(rng)
        for metadata in (None, None, None, {"step": rng.random()}, {"step": 1}):
            if type(value) is dict:
                number = rng.choice((1, -1)) * (1 << rng.randrange(66)) + rng.randrange(-1, 2)
                value = value | {"number": rng.choice((number, number, 0.5, None, "x", [1]))}
            yield value, metadata


def test_a_slot_has_the_bytes_of_the_reference(channel, slot):
    subscription, compared = channel.subscribe(), 0
    for value, metadata in some_values(300):
        channel.send(value, metadata)
        if type(expected := encode(value, metadata)) is tuple:
            size, data, manifest = expected
            assert slot[8:32].view(np.uint64).tolist() == [0, size, len(manifest)]
            assert slot[64:][: size + len(manifest)].tobytes() == data + manifest
            compared += 1
        subscription.receive(0)
    assert compared > 1000


def described(value):
    """All that a user can see of a message."""
    arrays = value.numpy()
    members = arrays.values() if isinstance(arrays, dict) else [arrays]
    flags = [
        (each.flags.writeable, each.flags.c_contiguous, each.flags.f_contiguous)
        for each in members
        if isinstance(each, np.ndarray)
    ]
    return comparable(value), comparable(arrays), flags, value.metadata, value.nbytes


def test_each_path_reads_what_the_other_sends(store, channel):
    echo = """
        channel, back = map(tl.connect(sys.argv[1]).channel, ("native", "back"))
        for message in channel.subscribe():
            back.send(message.numpy(), message.metadata or None)
    """
    back = store.channel("back")
    subscription = back.subscribe()
    env = os.environ | {"TENSORLIB_PURE": "1" if native else "0"}
    with python(echo, store.path, env=env) as other:
        try:
            channel.wait_for_subscribers(1, timeout=60)
            for value, metadata in [*some_values(60), *[(pattern(300 * KIB), None)] * 3]:
                channel.send(value, metadata)
                found, expected = subscription.receive(60), store.share(value, metadata=metadata)
                assert described(found) == described(expected)
        finally:
            channel.finish()
    back.delete()
    assert other.returncode == 0


def outcome(read):
    try:
        return described(read())
    except tl.TensorlibError as error:
        return type(error)


def test_a_damaged_manifest_gives_what_it_does_in_the_reference(channel, slot):
    rng, subscription, refused = random.Random(2), channel.subscribe(), 0
    flat = {"a": np.arange(6).reshape(2, 3), "n": -300, "b": np.ones(3, "f4"), "x": 0.5, "s": "é"}
    for _ in range(3000):
        value = rng.choice((flat, flat, flat["a"].T))
        for _ in range(2):
            channel.send(value)
            subscription.receive(0)
        channel.send(value)
        sizes = slot[16:32].view(np.uint64)
        for _ in range(rng.randint(1, 2)):
            if rng.random() < 0.1:
                sizes[rng.randrange(2)] ^= np.uint64(1 << rng.randrange(9))
            else:
                at = 64 + int(sizes[0]) + rng.randrange(int(sizes[1]) or 1)
                slot[at] = rng.choice((0, 1, 2, 0xC3, rng.randrange(256), slot[at] ^ 1))
        memory, size = slot[64:][: sizes[0]].copy(), int(sizes[1])
        memory.flags.writeable = False
        packed = slot[64 + len(memory) :][:size].tobytes()
        expected = outcome(lambda: open_message(packed, memory))  # noqa: B023
        assert outcome(lambda: subscription.receive(0)) == expected
        refused += expected is tl.Damaged
    assert 1000 < refused < 2900


def test_a_free_threaded_python_leaves_the_extension_alone():
    code = """
        import runpy, tensorlib._core.native as chosen
        sys.abiflags = "t"
        again = runpy.run_path(chosen.__file__)
        print(again["native"], again["absence"])
    """
    assert run_python(code) == f"None {FREE_THREADED}"


def test_a_flat_bundle_gives_the_arrays_that_its_members_do(store):
    value = {"f": np.ones((2, 3), order="F"), "none": np.ones((0, 2)), "one": np.array(7), 5: -1}
    value |= {"tied": value["f"], "least": -(2**63), "text": "x"}
    for more in ({}, {"huge": 2**63}, {"inner": {"x": np.ones(1)}}):
        for writable in (False, True):
            bundle = store.share(value | more, mutable=writable)
            arrays = bundle.numpy()
            assert comparable(arrays) == comparable(value | more)
            assert arrays["f"].flags.fnc and arrays["f"].flags.writeable == writable
            assert np.shares_memory(arrays["f"], bundle["tied"].numpy())
    with pytest.raises(ValueError):
        store.share(value).numpy()["f"].flags.writeable = True


def test_messages_leak_no_memory_and_no_references(channel):
    subscription, values = channel.subscribe(), list(some_values(20))
    values += [(pattern(40 * KIB), None), ({"\ud800": 1}, None), (np.ones(1), [1])]

    def flow():
        for value, metadata in values:
            with suppress(tl.UnsupportedType, tl.InvalidInput):
                channel.send(value, metadata)
                subscription.receive(0).numpy()
            with suppress(tl.QueueEmpty):
                subscription.receive(1e-6)
        gc.collect()
        sys._clear_type_cache()  # which keeps thousands of the names that NumPy looks up
        watched = [np.dtype("u1"), np.dtype("f4"), *(value for value, _ in values)]
        return tracemalloc.get_traced_memory()[0], sum(map(sys.getrefcount, watched))

    tracemalloc.start()
    try:
        (memory, references), *_, last = [flow() for _ in range(12)][2:]
    finally:
        tracemalloc.stop()
    assert last[0] - memory < 8 * KIB and last[1] == references
