"""Frames between stages."""

import json
import os
import queue
import time
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from support import MIB, eventually, memory_of, pattern, python

import tensorlib as tl


@pytest.fixture
def frames(store):
    yield store.queue("frames")
    store.queue("frames").delete()


def test_items_of_any_size_come_out_in_order_and_stay_valid(store, frames):
    sizes = [0, 1, MIB, 10, 3 * MIB, MIB, MIB]
    for i, size in enumerate(sizes):
        frames.put(pattern(size, i), metadata={"i": i})
    frames.put({"image": np.ones(2), "time": 1.5})
    assert frames.qsize() == 8 and store.list() == []
    held = [frames.get() for _ in sizes]
    assert frames.get()["time"] == 1.5
    for _ in range(5):
        frames.put(np.zeros(MIB, np.uint8))
        frames.get()
    for i, item in enumerate(held):
        assert (
            item.metadata == {"i": i} and item.numpy().tobytes() == pattern(sizes[i], i).tobytes()
        )


def test_timeouts_raise_the_standard_errors_and_lose_nothing(store, frames):
    store.queue("frames", maxsize=1)
    for timeout in (0, 0.1):
        start = time.monotonic()
        with pytest.raises(queue.Empty, match="frames"):
            frames.get(timeout=timeout)
        frames.put([1], timeout=timeout)
        for size in (1, MIB):
            with pytest.raises(queue.Full, match="frames"):
                frames.put(pattern(size), timeout=timeout)
        assert time.monotonic() - start >= 2.9 * timeout
        assert frames.get(timeout=timeout).tolist() == [1]
    assert frames.qsize() == 0


def test_producers_wait_at_maxsize(store, frames):
    store.queue("frames", maxsize=2)
    with ThreadPoolExecutor(8) as pool:
        puts = [pool.submit(frames.put, pattern(4 * MIB), timeout=60) for _ in range(8)]
        eventually(lambda: sum(put.done() for put in puts) == 2)
        assert len(wait(puts, 0.3).done) == frames.qsize() == 2
        for _ in puts:
            assert frames.qsize() <= 2
            frames.get(timeout=60)
    assert [put.result() for put in puts] == [None] * 8


PRODUCER = """
    frames = tl.connect(sys.argv[1], timeout=60).queue("frames")
    who, count = map(int, sys.argv[2:])
    for i in range(count):
        frames.put({"who": who, "i": i, "data": np.full(30_000 if i % 3 else 3, who * 10**6 + i)})
"""
CONSUMER = """
    frames, seen = tl.connect(sys.argv[1]).queue("frames"), []
    while item := frames.get(timeout=100):
        assert (item["data"].numpy() == item["who"] * 10**6 + item["i"]).all()
        seen.append([item["who"], item["i"]])
    print(seen)
"""


@pytest.mark.parametrize("restarts", [0, 2])
def test_each_item_goes_to_one_of_many_consumers_in_order(serve, restarts):
    service = serve()
    store = service.connect()
    frames = store.queue("frames", maxsize=5)
    consumers = [python(CONSUMER, service.path) for _ in range(3)]
    producers = [python(PRODUCER, service.path, who, 600) for who in range(3)]
    try:
        for _ in range(restarts):
            eventually(lambda: store.stats().reuses > 100 or producers[0].poll() is not None, 60)
            service.restart()
        assert [producer.wait(100) for producer in producers] == [0] * 3
        for _ in consumers:
            frames.put({})
        seen = [json.loads(consumer.communicate(timeout=100)[0]) for consumer in consumers]
    finally:
        for process in consumers + producers:
            process.kill()
            process.communicate()
    everything = [tuple(item) for items in seen for item in items]
    assert len(everything) == len(set(everything))
    # At most once: a crash may lose the item that was on its way to each consumer.
    assert len(everything) >= 3 * 600 - restarts * len(consumers)
    for items in seen:
        assert sorted(items, key=lambda item: item[0]) == sorted(items)


def test_items_and_maxsize_outlive_the_service(serve):
    service = serve()
    frames = service.connect().queue("video/raw", maxsize=12)
    for i in range(13):
        frames.put(np.full(MIB if i % 2 else 1, i, np.uint8))
        if not i:
            taken = frames.get()
    service.restart()
    with pytest.raises(tl.QueueFull):
        frames.put([0], timeout=0)
    assert [frames.get(timeout=0)[0].item() for _ in range(12)] == list(range(1, 13))
    assert frames.qsize() == 0 and taken.tolist() == [0]


@pytest.mark.timeout(600)
def test_memory_is_flat_over_100_000_items(serve):
    service = serve("--capacity", "64MiB")
    frames = service.connect().queue("frames", maxsize=16)
    producer = """
        frames = tl.connect(sys.argv[1]).queue("frames")
        for i in range(100_000):
            frames.put(np.full(8 if i % 100 else 50_000, i))
        sys.stdin.read()
    """
    samples = []
    with python(producer, service.path) as process:
        try:
            pids = (service.pid, process.pid, os.getpid())
            for i in range(100_000):
                assert frames.get(timeout=60).numpy()[-1] == i
                if i % 10_000 == 9_999:
                    private = [memory_of(pid, "RssAnon") for pid in pids]
                    files = [len(os.listdir(f"/proc/{pid}/fd")) for pid in pids]
                    samples.append([*private, service.object_bytes(), *files])
        finally:
            process.kill()
    print(np.array(samples))
    growth = np.max(samples[2:], axis=0) - samples[1]
    assert (growth[:3] < 2 * MIB).all() and growth[3] < 8 * MIB and (growth[4:] < 8).all()


def test_a_killed_consumer_takes_nothing_more_and_its_item_is_freed(serve):
    store = serve().connect()
    frames = store.queue("frames", maxsize=1)
    frames.put(pattern(4 * MIB))
    consumer = """
        frames = tl.connect(sys.argv[1]).queue("frames")
        held = frames.get()
        print("waiting", flush=True)
        frames.get()
    """
    with python(consumer, store.path) as process:
        process.stdout.readline()
        with pytest.raises(tl.QueueEmpty):
            frames.get(timeout=0.2)
        process.kill()
    frames.put([1], timeout=10)
    assert frames.get(timeout=10).tolist() == [1]
    eventually(lambda: (stats := store.stats()).used - stats.pooled < MIB)


def test_a_producer_killed_in_mid_copy_gives_up_its_place(serve):
    store = serve().connect()
    frames = store.queue("frames", maxsize=1)
    producer = """
        from tensorlib._client import put
        put.fill = lambda *_: (print("copying", flush=True), time.sleep(100))
        tl.connect(sys.argv[1]).queue("frames").put(np.ones(1 << 20))
    """
    with python(producer, store.path) as process:
        assert process.stdout.readline() == "copying\n"
        process.kill()
    frames.put([1], timeout=10)
    assert frames.get(timeout=10).tolist() == [1] and frames.qsize() == 0
    eventually(lambda: store.stats().drafts == 0)


def test_a_producer_killed_while_it_waits_blocks_nobody(store, frames):
    store.queue("frames", maxsize=1).put([1])
    producer = """
        frames = tl.connect(sys.argv[1]).queue("frames")
        print("waiting", flush=True)
        frames.put([2])
    """
    with python(producer, store.path) as process:
        process.stdout.readline()
        with pytest.raises(tl.QueueFull):
            frames.put([0], timeout=0.2)
        process.kill()
    store.stats()  # by its reply, the service has seen the connection end
    assert frames.get(timeout=10).tolist() == [1]
    frames.put([3], timeout=10)
    assert frames.get(timeout=10).tolist() == [3]
