"""Loading once, swapping versions and hearing of changes."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
import uvloop
from support import eventually, python

import tensorlib as tl

on_each_loop = pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])

RACER = """
    def load():
        print("loading", flush=True)
        sys.stdin.readline()
        return {"w": np.full(50_000, os.getpid())}

    store = tl.connect(sys.argv[1])
    print("ready", flush=True)
    print(store.get_or_put("m", load)["w"][0].item())
"""


def test_one_of_many_racers_loads(store):
    racers = [python(RACER, store.path) for _ in range(4)]
    assert [racer.stdout.readline() for racer in racers] == ["ready\n"] * 4
    for racer in racers:
        racer.stdin.close()
    outputs = [racer.stdout.read().split() for racer in racers]
    assert [racer.wait() for racer in racers] == [0] * 4
    (loader,) = [r.pid for r, words in zip(racers, outputs, strict=True) if "loading" in words]
    assert {words[-1] for words in outputs} == {str(loader)}


def test_threads_of_one_client_race_too(store):
    calls, start = [], threading.Barrier(8)

    def race(_):
        start.wait()
        return store.get_or_put("m", lambda: calls.append(1) or np.ones(1 << 20)).version

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(race, range(8)))) == 1
    assert calls == [1]


def test_the_next_racer_loads_when_the_loader_dies(store):
    with python(RACER, store.path) as first, ThreadPoolExecutor(1) as pool:
        try:
            assert [first.stdout.readline() for _ in range(2)] == ["ready\n", "loading\n"]
            second = pool.submit(store.get_or_put, "m", lambda: np.arange(3), timeout=60)
            with pytest.raises(tl.Busy, match="still loading"):
                store.get_or_put("m", pytest.fail, timeout=0.2)
            assert not second.done()
        finally:
            first.kill()
        assert second.result().tolist() == [0, 1, 2]


def test_a_loader_that_raises_gives_up_its_turn(store):
    with pytest.raises(ZeroDivisionError):
        store.get_or_put("m", lambda: 1 / 0)
    assert store.get_or_put("m", lambda: [1], timeout=5, metadata={"a": 1}).metadata == {"a": 1}
    assert store.get_or_put("m", pytest.fail).tolist() == [1]


def test_get_or_put_honours_if_version(store):
    with pytest.raises(tl.VersionConflict, match="does not exist"):
        store.get_or_put("m", pytest.fail, if_version=1)
    version = store.get_or_put("m", lambda: [1], if_version=0).version
    for expected in (0, version):
        assert store.get_or_put("m", pytest.fail, if_version=expected).version == version
    with pytest.raises(tl.VersionConflict, match=f"is at version {version}"):
        store.get_or_put("m", pytest.fail, if_version=version + 1)


def test_a_plain_put_during_the_load_wins(store):
    assert store.get_or_put("m", lambda: store.put("m", [1]) and [2]).tolist() == [1]


def test_latest_follows_a_name_and_leaves_the_old_version_alone(store):
    store.put("m", {"inner": {"w": np.arange(4)}})
    old = store.get("m")
    inner, view = old["inner"], old["inner"]["w"][2:]
    assert old.latest() is old and view.latest() is view
    version = store.put("m", {"new": np.ones(1), "inner": {"w": np.arange(4) * 10}}).version
    assert old.latest().version == version
    assert inner.latest()["w"].tolist() == [0, 10, 20, 30]
    assert (view.latest().tolist(), view.tolist()) == ([20, 30], [2, 3])
    store.put("m", {"inner": {"w": np.arange(3)}})
    with pytest.raises(tl.VersionConflict):
        view.latest()
    store.delete("m")
    with pytest.raises(tl.NotFound):
        old.latest()


def test_if_version_loses_no_update(store):
    store.put("count", [0])

    def add(_):
        while True:
            seen = store.get("count")
            try:
                return store.put("count", seen.numpy() + 1, if_version=seen.version)
            except tl.VersionConflict:
                continue

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(200)))
    assert store.get("count").item() == 200


def test_watch_and_server_sent_events_report_the_same_changes(store, http):
    watch = store.watch("models/", timeout=0.1)
    with http.stream("GET", "/v1/events", params={"prefix": "models/"}) as reply:
        assert reply.headers["content-type"].startswith("text/event-stream")
        versions = [store.put(name, [1]).version for name in ("models/a", "other", "models/a")]
        store.delete("models/a")
        data = (json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: "))
        sent = [tl.Event(**next(data)) for _ in range(3)]
    assert list(watch) == sent
    assert [(event.kind, event.name, event.version) for event in sent] == [
        ("put", "models/a", versions[0]),
        ("put", "models/a", versions[2]),
        ("delete", "models/a", versions[2]),
    ]


def test_a_watcher_is_told_of_what_it_missed_in_a_restart(serve):
    service = serve()
    store = service.connect()
    watch = store.watch(timeout=30)
    store.put("a", [1])
    service.restart()
    store.put("b", [1])
    assert [(event.kind, event.name) for event in (next(watch), next(watch))] == [
        ("missed", None),
        ("put", "b"),
    ]


@pytest.mark.parametrize("served", [True, False])
@on_each_loop
def test_closing_a_watch_ends_its_waiting_thread_or_task(serve, served, run):
    service = serve()
    store = service.connect()

    async def follow(watch):
        return [event async for event in watch]

    with ThreadPoolExecutor() as pool, store.watch() as first, store.watch() as second:
        if not served:
            service.kill()
        jobs = [pool.submit(list, first), pool.submit(run, follow(second))]
        assert not wait(jobs, 0.2).done
    assert [job.result() for job in jobs] == [[], []]
    assert list(first) == []


def test_a_loader_may_store_the_name_itself(store, tmp_path):
    np.save(tmp_path / "w.npy", np.arange(3))
    assert store.get_or_put("m", lambda: store.load("m", tmp_path / "w.npy")).tolist() == [0, 1, 2]


def test_racers_can_share_one_mutable_tensor(store):
    for _ in range(2):
        store.get_or_put("n", lambda: np.zeros(1), mutable=True, writable=True)[0] += 1
    assert store.get("n").item() == 2
    with pytest.raises(tl.InvalidInput, match="mutable=True"):
        store.get_or_put("other", pytest.fail, writable=True)


@on_each_loop
def test_async_waits_leave_the_loop_and_its_threads_free(store, run):
    async def main():
        watch = store.watch("m", timeout=30)

        async def first_event():
            async for event in watch:
                return event

        # More than the loop has threads: a wait that kept one would starve the put.
        waits = [asyncio.create_task(store.get_async("m", timeout=30)) for _ in range(60)]
        waits.append(asyncio.create_task(first_event()))
        done, _ = await asyncio.wait(waits, timeout=0.3)
        assert not done
        handle = await asyncio.to_thread(store.put, "m", [7])
        assert {found.version for found in await asyncio.gather(*waits)} == {handle.version}

    run(main())


@on_each_loop
def test_async_waits_time_out_and_can_be_cancelled(store, run):
    async def main():
        with pytest.raises(tl.NotFound):
            await store.get_async("m", timeout=0.05)
        assert [event async for event in store.watch(timeout=0.05)] == []
        watch = store.watch()
        for waiting in (store.get_async("m", timeout=None), anext(watch)):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(waiting, 0.1)
        store.put("m", [7])
        assert (await store.get_async("m")).tolist() == [7]
        assert (await anext(watch)).name == "m"

    run(main())


def test_a_replaced_model_is_freed_once_the_last_worker_moves_on(serve):
    store = serve().connect()
    weights = store.get_or_put("m", lambda: {"w": np.ones(1 << 20)})
    store.put("m", {"w": np.zeros(1 << 20)})
    assert store.stats().retired >= weights.nbytes
    weights = weights.latest()
    eventually(lambda: store.stats().retired == 0)
