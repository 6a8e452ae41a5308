"""Programs for Plasma's interface, which pass with tensorlib's and with the real one.

`python plasma_scenarios.py pyarrow.plasma` runs them all against pyarrow 11, and needs no pytest.
Where the two differ, `World.either` gives both results, and docs/guides/plasma.md lists it.
"""

import collections
import datetime
import importlib
import os
import pickle
import random
import signal
import struct
import sys
import threading
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
from plasma_world import SCENARIOS, described, in_child, is_shared, raises, run, scenario, until

MB = 1_000_000
CAPACITY = 20 * MB


@scenario
def object_ids(w):
    make = w.plasma.ObjectID
    one = make(b"a" * 20)
    assert one == make(b"a" * 20) and one != make(b"b" * 20) and one != b"a" * 20
    assert {one: 1}[make(b"a" * 20)] == 1
    assert one.binary() == b"a" * 20
    assert repr(one) == str(one) == f"ObjectID({'61' * 20})"
    assert pickle.loads(pickle.dumps(one)) == one
    assert len({w.new_id() for _ in range(100)}) == 100
    for bad in (b"a" * 19, b"a" * 21, "a" * 20, bytearray(20), None):
        with raises(ValueError):
            make(bad)


@scenario
def random_ids_after_a_seed(w):
    state, made = random.getstate(), set()
    for _ in range(2):
        random.setstate(state)
        made.add(w.new_id())
    assert len(made) == w.either(ours=2, real=1)


@scenario
def values_keep_their_types(w):
    grid = np.arange(24.0).reshape(4, 6)
    for value in [
        *(None, True, 0, -5, 2**80, 1.5, "", "naïve", b"", b"\0\xff", [], (), {}, {3}),
        *([1, 2, 3], (1.0, 2.0), ["a", "b"], [[1], [2, 3]], {1: "a", (2, 3): [None]}),
        *(grid, grid.T, grid[::2, 1::2], np.zeros((0, 3)), np.array(7), np.array([True, False])),
        *(np.arange(3, dtype=kind) for kind in ("int8", "uint64", "float16", "complex64")),
        *(np.array(["a", "bc"]), grid.view(np.matrix)),
        np.array([1, "a", None], object),
        np.array([(1, 2.5)], "i4,f8"),
        np.array(["2020-01-02"], "M8[D]"),
        {"weights": [grid, grid[0]], "step": 3, "shape": (4, 6)},
        datetime.datetime(2020, 1, 2, 3, 4, 5, 6),
        collections.OrderedDict(b=1, a=grid),
        collections.defaultdict(list, a=[grid]),
        collections.Counter("hello"),
        collections.deque([1, grid]),
        pa.array([1, None]),
        pa.table({"x": [1, 2], "y": ["a", None]}),
        pa.record_batch([pa.array([1.5])], ["x"]),
        pa.Tensor.from_numpy(grid),
        pa.py_buffer(b"abc"),
        int,
    ]:
        assert described(w.b.get(w.a.put(value))) == described(value), value


@scenario
def numpy_scalars_become_python_s(w):
    given = [np.int8(3), {np.uint32(1): (np.float32(0.5), np.float64(2))}, np.bool_(True)]
    assert described(w.b.get(w.a.put(given))) == described([3, {1: (0.5, 2.0)}, True])
    for value in (np.int64(4), np.str_("a"), np.bytes_(b"a")):
        assert described(w.b.get(w.a.put(value))) == described(value.item())


@scenario
def arrays_are_shared_and_read_only(w):
    array = np.arange(50_000)
    alone, nested, table = w.b.get(
        [w.a.put(array), w.a.put({"a": [(array,)]}), w.a.put(pa.table({"x": array}))]
    )
    for found in (alone, nested["a"][0][0], table["x"].chunk(0).to_numpy()):
        assert np.array_equal(found, array) and is_shared(found.ctypes.data)
        with raises(ValueError):
            found[0] = 1
    assert not is_shared(array.ctypes.data)


@scenario
def what_cannot_be_serialized(w):
    with raises(pa.ArrowSerializationError):
        w.a.put([threading.Lock()])
    assert w.a.list() == {}


@scenario
def lists_and_missing_objects(w):
    one, two, missing = w.a.put("one"), w.a.put(None), w.new_id()
    absent = w.plasma.ObjectNotAvailable
    assert w.b.get([two, missing, one, one], timeout_ms=0) == [None, absent, "one", "one"]
    assert w.b.get((one,)) == ["one"] and w.b.get([]) == []
    assert w.b.get(missing, 0) is absent
    assert w.b.get_buffers([missing], 0) == w.b.get_metadata([missing], 0) == [None]
    assert w.b.get_buffers([missing], 0, with_meta=True) == [(None, None)]
    for bad in (one.binary(), "text", {one}):
        with raises(TypeError):
            w.b.get(bad, 0)
    with raises(TypeError):
        w.b.delete(one)


@scenario
def one_timeout_covers_a_whole_list(w):
    began = time.monotonic()
    assert w.a.get_buffers([w.new_id() for _ in range(600)], 100) == [None] * 600
    assert 0.09 < time.monotonic() - began < 30


@scenario
def get_waits_for_another_process(w):
    ids = [w.new_id() for _ in range(3)]

    def write():
        time.sleep(0.05)
        client = w.connect()
        for number in (2, 0, 1):
            assert client.put(number, ids[number]) == ids[number]

    child = in_child(write)
    assert w.a.get(ids) == [0, 1, 2]
    assert os.waitpid(child, 0)[1] == 0


@scenario
def create_fill_and_seal(w):
    key = w.new_id()
    buffer = w.a.create(key, 100, b"about")
    assert isinstance(buffer, w.plasma.PlasmaBuffer) and isinstance(buffer, pa.Buffer)
    assert buffer.is_mutable and buffer.size == len(buffer) == 100
    view = memoryview(buffer)
    for position in range(50):
        view[position] = position
    np.frombuffer(buffer, "uint8")[50:] = range(50, 100)
    assert w.a.contains(key) and not w.b.contains(key) and w.b.get_buffers([key], 1) == [None]
    w.a.seal(key)
    assert w.b.contains(key) is True
    ((metadata, found),) = w.b.get_buffers([key], with_meta=True)
    assert metadata == b"about" and found.to_pybytes() == bytes(range(100))
    assert w.b.get_metadata([key])[0].to_pybytes() == b"about"
    assert is_shared(found.address) and not found.is_mutable and memoryview(found).readonly
    view[0] = 9
    assert found[0] == w.either(ours=0, real=9)


@scenario
def arrow_tensors_and_streams(w):
    tensor, key = pa.Tensor.from_numpy(np.arange(300_000.0).reshape(-1, 3)), w.new_id()
    writer = pa.FixedSizeBufferWriter(w.a.create(key, pa.ipc.get_tensor_size(tensor)))
    writer.set_memcopy_threads(2)
    pa.ipc.write_tensor(tensor, writer)
    w.a.seal(key)
    found = pa.ipc.read_tensor(pa.BufferReader(w.b.get_buffers([key])[0]))
    assert found.equals(tensor) and is_shared(found.to_numpy().ctypes.data)

    batch, key = pa.record_batch([pa.array([1, None]), pa.array(["a", "b"])], "xy"), w.new_id()

    def write(sink):
        with pa.RecordBatchStreamWriter(sink, batch.schema) as stream:
            stream.write_batch(batch)
        return sink

    write(pa.FixedSizeBufferWriter(w.a.create(key, write(pa.MockOutputStream()).size())))
    w.a.seal(key)
    found = pa.RecordBatchStreamReader(w.b.get_buffers([key])[0]).read_next_batch()
    assert found.equals(batch) and is_shared(found[0].buffers()[1].address)


@scenario
def raw_bytes_of_every_size(w):
    random_bytes = np.random.default_rng(0).bytes
    for sizes in [(0, 0), (0, 3), (5, 0), (5, 3), (200_000, 1), (2 * MB, 0), (2 * MB, 2 * MB)]:
        data, metadata, key = *map(random_bytes, sizes), w.new_id()
        w.a.create_and_seal(key, data, metadata)
        for each in (key, w.a.put_raw_buffer(memoryview(data), metadata=bytearray(metadata))):
            ((about, found),) = w.b.get_buffers([each], with_meta=True)
            assert (about, found.to_pybytes()) == (metadata, data)
    with raises(pa.ArrowInvalid):
        w.b.get(w.a.put_raw_buffer(b"these bytes are not a value from put"))
    with raises(TypeError):
        w.a.create(w.new_id(), 1, "text")


@scenario
def a_value_can_be_copied_as_bytes(w):
    for value in (np.arange(5), {"a": np.arange(5), "b": "text"}):
        ((metadata, data),) = w.a.get_buffers([w.a.put(value)], with_meta=True)
        assert metadata == b""
        assert described(w.b.get(w.b.put_raw_buffer(data))) == described(value)


@scenario
def an_identifier_is_taken_once(w):
    sealed, unsealed = w.a.put(1), w.new_id()
    buffer = w.a.create(unsealed, 4)
    for client in (w.a, w.b):
        for key in (sealed, unsealed):
            for write, arguments in [
                (client.put, (2, key)),
                (client.create, (key, 4)),
                (client.create_and_seal, (key, b"data")),
                (client.put_raw_buffer, (b"data", key)),
            ]:
                with raises(w.plasma.PlasmaObjectExists):
                    write(*arguments)
    for key in (unsealed, w.new_id()):
        with raises(w.plasma.PlasmaObjectNotFound):
            w.b.seal(key)
    w.a.seal(unsealed)
    with raises(w.either(ours=w.plasma.PlasmaObjectNotFound, real=TypeError)):
        w.a.seal(unsealed)
    del buffer
    assert w.b.get(sealed) == 1
    errors = w.plasma.PlasmaObjectExists, w.plasma.PlasmaObjectNotFound, w.plasma.PlasmaStoreFull
    assert all(issubclass(kind, pa.ArrowException) for kind in errors)


@scenario
def of_racing_creators_one_wins(w):
    keys, barrier = [w.new_id() for _ in range(20)], threading.Barrier(4, timeout=30)

    def race(client):
        won = 0
        for key in keys:
            barrier.wait()
            try:
                np.frombuffer(client.create(key, 8), "uint8")[:] = 7
            except w.plasma.PlasmaObjectExists:
                assert client.get_buffers([key])[0].to_pybytes() == b"\7" * 8
            else:
                client.seal(key)
                won += 1
        return won

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(race, [w.connect() for _ in range(4)])) == len(keys)


@scenario
def an_unsealed_object_goes_with_its_client(w):
    keys = w.new_id(), w.new_id()

    def create_and_hang():
        w.connect().create(keys[0], 15 * MB)
        time.sleep(60)

    child = in_child(create_and_hang)
    until(lambda: keys[0] in w.b.list())
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    w.a.create(keys[1], 4)
    w.a.disconnect()
    until(lambda: not w.b.list())
    for key in keys:
        w.b.create(key, 15 * MB)
        w.b.seal(key)


@scenario
def listing(w):
    began, key = time.time(), w.new_id()
    buffer = w.a.create(key, 11, b"1234567")
    entry = w.b.list()[key]
    assert began - 2 <= entry["create_time"] <= time.time() and type(entry["create_time"]) is int
    sizes = {"data_size": 11, "metadata_size": 7, "create_time": entry["create_time"]}
    assert entry == {**sizes, "state": "created", "ref_count": 1, "construct_duration": -1}
    w.a.seal(key)
    ((found, entry),) = w.b.list().items()
    assert found == key and 0 <= entry.pop("construct_duration") <= time.time() - began + 2
    assert entry == {**sizes, "state": "sealed", "ref_count": 1}
    held = w.b.get_buffers([key])
    assert w.b.list()[key]["ref_count"] == w.either(ours=1, real=2)
    del buffer, held
    until(lambda: w.b.list()[key]["ref_count"] == 0)


@scenario
def deleting(w):
    one, two = w.a.put(1), w.a.put(np.arange(100_000))
    held = w.a.get(two)
    w.a.delete([one, two, w.new_id()])
    assert not w.b.contains(one) and w.a.put("again", one) == one and w.b.get(one) == "again"
    assert w.b.contains(two) == w.either(ours=False, real=True)
    for _ in range(8):
        w.a.put_raw_buffer(bytes(3 * MB))
    assert np.array_equal(held, np.arange(100_000))
    del held
    until(lambda: not w.b.contains(two))
    w.a.create(two, 1)
    w.a.delete([two])
    w.a.seal(two)
    assert w.a.contains(two) == w.either(ours=True, real=False)


@scenario
def hashes(w):
    pairs = [(b"ab", b""), (b"ac", b""), (b"ab", b"c"), (b"ab", b"d"), (b"", b"")]
    first, second = (
        [client.hash(w.a.put_raw_buffer(data, None, metadata)) for data, metadata in pairs]
        for client in (w.a, w.b)
    )
    assert first == second and len(set(first)) == len(pairs) and {*map(len, first)} == {8}
    for same, other in [([1, "a"], [2, "a"]), (np.arange(8), np.arange(1, 9))]:
        digests = [w.b.hash(w.a.put(value)) for value in (same, same, other)]
        assert digests[0] == digests[1] != digests[2]
    with raises(w.plasma.PlasmaObjectNotFound):
        w.a.hash(w.new_id())


@scenario
def a_full_store_evicts_what_is_least_used(w):
    keys = [w.a.put_raw_buffer(bytes(3 * MB)) for _ in range(6)]
    held = w.a.get_buffers(keys[:1])
    w.a.list()
    w.a.get_buffers(keys[1:2])
    keys.append(w.a.put_raw_buffer(bytes(3 * MB)))
    # Plasma evicts a fifth of the store at a time, so the fourth may have gone too.
    assert [w.a.contains(keys[n]) for n in (0, 1, 2, 4, 5, 6)] == [1, 1, 0, 1, 1, 1]
    assert held[0].to_pybytes() == bytes(3 * MB)


@scenario
def a_store_that_is_held_refuses(w):
    assert w.a.store_capacity() == CAPACITY
    key, first = w.new_id(), w.new_id()
    held = w.a.create(first, CAPACITY)
    w.a.seal(first)
    try:
        w.a.create(key, MB)
    except w.plasma.PlasmaStoreFull:
        del held
        w.a.create(key, MB)
    w.a.seal(key)
    assert not w.a.contains(first)
    with raises(w.plasma.PlasmaStoreFull):
        w.a.create(w.new_id(), CAPACITY + 10_000)


@scenario
def evicting_on_request(w):
    keys = [w.a.put_raw_buffer(bytes(size), metadata=b"m") for size in (100, 200, 300, 400)]
    held = w.a.get_buffers(keys[:1])
    assert [w.a.evict(0), w.a.evict(1), w.a.evict(302), w.a.evict(MB)] == [0, 201, 702, 0]
    del held
    assert w.a.evict(MB) == 101 and w.a.list() == {}


@scenario
def a_client_s_limit(w):
    other = w.b.put("not in the limit")
    w.a.set_client_options("loader", 3 * MB)
    keys = [w.a.put_raw_buffer(bytes(900_000)) for _ in range(5)]
    assert [w.a.contains(key) for key in (other, *keys)] == [1, 0, 0, 1, 1, 1]
    assert "loader" in w.a.debug_string()
    with raises(w.plasma.PlasmaStoreFull):
        w.a.create(w.new_id(), 4 * MB)
    for client, limit in [(w.a, MB), (w.b, 2 * CAPACITY)]:
        with raises(w.plasma.PlasmaStoreFull):
            client.set_client_options("again", limit)


@scenario
def notifications(w):
    before = w.a.put_raw_buffer(b"abc")
    w.b.subscribe()
    assert w.b.get_next_notification() == (before, 3, 0)
    expected = []
    for size in range(50):  # each is gone before the subscriber could look at it
        key = w.new_id()
        if size % 2:
            w.a.create_and_seal(key, bytes(size), b"meta")
        else:
            w.a.create(key, size, b"meta")
            w.a.seal(key)
        w.a.delete([key])
        expected += [(key, size, 4), (key, -1, -1)]
    assert [w.b.get_next_notification() for _ in expected] == expected
    w.a.evict(1)
    assert w.b.get_next_notification() == (before, -1, -1)
    key = w.a.put({"a": np.zeros(MB)})
    assert w.b.get_next_notification() == (key, w.a.list()[key]["data_size"], 0)
    w.a.create(w.new_id(), CAPACITY)
    assert w.b.get_next_notification() == (key, -1, -1)


@scenario
def notifications_from_the_socket(w):
    w.b.subscribe()
    source = w.b.get_notification_socket()
    w.b.list()  # so that Plasma has seen the subscription
    keys = [w.a.put_raw_buffer(bytes(size)) for size in range(400)]  # more than a socket holds
    for size, key in enumerate(keys):
        (length,) = struct.unpack("L", source.recv(8))
        assert w.b.decode_notifications(source.recv(length)) == ([key], [size], [0])
    source.close()


@scenario
def connecting_and_disconnecting(w):
    assert w.a.store_socket_name == w.socket
    with raises(OSError):
        w.plasma.connect(w.socket + ".missing", num_retries=1)
    with raises(OSError):
        w.a.get_next_notification()
    key = w.a.put("kept")
    w.a.disconnect()
    w.a.disconnect()
    with raises(OSError):
        w.a.contains(key)
    assert w.b.get(key) == "kept"


if __name__ == "__main__":
    warnings.simplefilter("ignore", DeprecationWarning)
    module = importlib.import_module(sys.argv[1])
    with module.start_plasma_store(CAPACITY) as (path, _):
        for title in sys.argv[2:] or SCENARIOS:
            try:
                run(title, module, path)
                print("passed", title, flush=True)
            except Exception:
                traceback.print_exc()
