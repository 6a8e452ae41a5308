"""tensorlib.plasma: the scenarios that it shares with the real Plasma, and what is its own."""

import argparse
import fractions
import gc
import os
import pickle
import select
import signal
import subprocess
import threading

import numpy as np
import plasma_scenarios
import pyarrow as pa
import pytest
from plasma_world import SCENARIOS, World, in_child, is_shared, run
from support import eventually, need

from tensorlib import plasma
from tensorlib_service.store.events import KEPT

pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore:the matrix subclass")


@pytest.fixture(scope="module")
def socket():
    with plasma.start_plasma_store(plasma_scenarios.CAPACITY) as (path, process):
        yield path
        assert process.poll() is None


@pytest.fixture
def w(socket):
    world = World(plasma, socket)
    yield world
    world.close()


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(name, socket):
    run(name, plasma, socket)


def test_the_scenarios_pass_with_the_real_plasma():
    if not (python := os.environ.get("TESTS_PLASMA_PYTHON")):
        pytest.skip("set TESTS_PLASMA_PYTHON to a Python that has pyarrow 11")
    command = [python, plasma_scenarios.__file__, "pyarrow.plasma"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout.splitlines() == [f"passed {name}" for name in SCENARIOS], result.stderr


def test_values_that_plasma_refused(w):
    cycle = [np.arange(3)]
    cycle.append({"again": cycle, "tied": cycle[0]})
    found = w.b.get(w.a.put(cycle))
    assert found[1]["again"] is found and found[1]["tied"] is found[0]
    for value in (fractions.Fraction(1, 3), np.timedelta64(3, "ns"), np.float16(2), 1j):
        found = w.b.get(w.a.put(value))
        assert (type(found), found) == (type(value), value)
    for dtype in (">i4", "longdouble"):
        found = w.b.get(w.a.put(np.arange(3, dtype=dtype)))
        assert found.dtype == dtype and found.tolist() == [0, 1, 2] and not found.flags.writeable
    assert w.b.get_buffers([w.a.put_raw_buffer(np.ones((2, 3)))])[0].size == 48


def test_a_write_to_an_array_inside_an_object_stays_private(w):
    key = w.a.put(argparse.Namespace(array=np.zeros(10_000)))
    found = w.b.get(key).array
    assert is_shared(found.ctypes.data)
    found[0] = 1
    assert not w.b.get(key).array.any()


def test_a_data_frame(w):
    frame = need("pandas").DataFrame({"x": np.arange(5000.0), "name": "a"}, index=range(7, 5007))
    found = w.b.get(w.a.put(frame))
    assert found.equals(frame) and is_shared(found["x"].to_numpy().ctypes.data)


class Loud:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


def test_only_get_unpickles(w):
    key = w.a.put(Loud())
    w.b.subscribe()
    assert w.b.get_buffers([key]) and w.b.get_metadata([key]) and w.b.hash(key) and w.b.list()
    with pytest.raises(pytest.fail.Exception, match="it was unpickled"):
        w.b.get(key)
    with pytest.raises(pa.ArrowInvalid, match="read it with get_buffers"):
        w.b.get(w.a.put_raw_buffer(pickle.dumps(Loud())))


def test_any_buffer_of_an_object_keeps_it_from_eviction(w):
    for key in (w.a.put([1]), w.a.put(np.arange(3)), w.a.put_raw_buffer(b"")):
        for get in (w.b.get_buffers, w.b.get_metadata):
            held = get([key])
            assert w.a.list()[key]["ref_count"] == 1
            del held
            assert w.a.list()[key]["ref_count"] == 0


def test_refused_arguments_leave_nothing_behind(w):
    key, deep = w.new_id(), []
    for _ in range(5000):
        deep = [deep]
    for kind, message, call in [
        (ValueError, "0 or more", lambda: w.a.create(key, -1)),
        (TypeError, "integer", lambda: w.a.create(key, 1.5)),
        (TypeError, "expected an ObjectID", lambda: w.a.put(1, b"a" * 20)),
        (TypeError, "expected an ObjectID", lambda: w.a.put(1, b"")),
        (ValueError, "pickled", lambda: w.a.put(1, key, serialization_context=object())),
        (ValueError, "pickled", lambda: w.a.get(key, 0, object())),
        (pa.ArrowSerializationError, "recursion", lambda: w.a.put(deep, key)),
        (ValueError, "its length", lambda: w.a.decode_notifications(b"short")),
        (ValueError, "leave them", plasma.start_plasma_store(1, external_store="x").__enter__),
    ]:
        with pytest.raises(kind, match=message):
            call()
    assert w.a.list() == {}


def test_pickles_name_the_public_module():
    assert b"_plasma" not in pickle.dumps([plasma.ObjectID.from_random(), plasma.PlasmaStoreFull()])


def test_a_forked_child_uses_its_parent_s_client(w):
    unsealed, key = w.new_id(), w.new_id()
    buffer = w.a.create(unsealed, 1)

    def work():
        memoryview(buffer)[0] = 5
        w.a.put("from the child", key)
        w.a.disconnect()

    w.a.subscribe()
    assert os.waitpid(in_child(work), 0)[1] == 0
    w.a.seal(unsealed)
    assert w.a.get(key) == "from the child" and w.a.get_buffers([unsealed])[0][0] == 5
    assert [w.a.get_next_notification()[0] for _ in range(2)] == [key, unsealed]


def test_a_subscription_ends_with_its_client(w):
    before = set(threading.enumerate())
    dropped = plasma.connect(w.socket)
    dropped.subscribe()
    w.a.subscribe()
    started = set(threading.enumerate()) - before
    with w.a.get_notification_socket() as source:
        assert len(started) == 4 and not select.select([source], [], [], 0)[0]
        w.a.disconnect()
        assert source.recv(1) == b""
    del dropped
    gc.collect()
    eventually(lambda: not any(thread.is_alive() for thread in started))


def test_evicting_again_sees_what_has_changed(w):
    keys = [w.a.put_raw_buffer(bytes(size)) for size in (1, 2, 4, 8)]
    assert w.a.evict(1) == 1
    w.b.delete(keys[1:3])
    w.b.put_raw_buffer(bytes(16), keys[1])
    assert [w.a.evict(1) for _ in range(3)] == [8, 16, 0]


def test_a_subscriber_that_has_missed_events_warns_and_catches_up(w):
    removed, replaced, subscribed, added, later = (w.new_id() for _ in range(5))
    for key in (removed, replaced):
        w.a.create_and_seal(key, b"a")

    def take(count):
        return {w.b.get_next_notification() for _ in range(count)}

    def follow():
        with pytest.warns(RuntimeWarning, match="came and went"):
            w.b.subscribe()
            w.b.create_and_seal(subscribed, b"a")
            assert take(3) == {(removed, 1, 0), (replaced, 1, 0), (subscribed, 1, 0)}
            os.kill(os.getpid(), signal.SIGSTOP)
            assert take(2) == {(removed, -1, -1), (replaced, -1, -1)}
            assert take(2) == {(replaced, 2, 0), (added, 2, 0)}
        w.b.create_and_seal(later, b"abc")
        assert take(1) == {(later, 3, 0)}

    child = in_child(follow)
    assert os.WIFSTOPPED(os.waitpid(child, os.WUNTRACED)[1])
    try:
        w.a.delete([removed, replaced])
        for key in (replaced, added):
            w.a.create_and_seal(key, b"ab")
        for _ in range(KEPT):
            w.a._store.put("noise", 0)
        w.a._store.delete("noise")
    finally:
        os.kill(child, signal.SIGCONT)
    assert os.waitpid(child, 0)[1] == 0
