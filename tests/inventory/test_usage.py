"""Every byte has an owner: the inventory, in Python, over HTTP and on the command line."""

import json
import os
import pickle
import subprocess
import time

import msgspec
import numpy as np
import pytest
from support import COMMAND, KIB, MIB, Service, eventually, pattern, python
from support.document import check_reply
from support.inventory import checked

import tensorlib as tl
from tensorlib._core import ring

PAGE = 4 * KIB
HOSTILE = "[bold]<b>\u202e%s"  # a name cannot have control characters, but a command can
HOLD = "held = tl.connect(sys.argv[1]).get(sys.argv[2]); print(flush=True); sys.stdin.read()"


@pytest.fixture(scope="module")
def service():
    with Service("--capacity", "64MiB", "--grace", 60, http=True) as service:
        yield service
        assert "Traceback" not in service.log


@pytest.fixture
def store(service):
    """An empty one, which each test must leave with nothing that cannot be deleted."""
    with service.connect() as store:
        yield store
        for name in store.list():
            store.delete(name)
        for each in store.queues():
            store.queue(each.name).delete()
        for each in store.channels():
            store.channel(each.name).delete()


@pytest.fixture
def http(service):
    with service.http(event_hooks={"response": [lambda r: check_reply(service, r)]}) as client:
        yield client


def run(store, *args, status=0):
    command = [*COMMAND, *args, "--store", store.path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return result.stdout + result.stderr


def owner(store, kind, name):
    found = [each for each in checked(store.usage(100)).parts[kind].largest if each.name == name]
    return found[0] if found else None


def test_a_deleted_tensor_that_a_worker_holds_and_a_queue_are_found_and_dealt_with(store, http):
    version = store.put(HOSTILE, pattern(36 * MIB)).version
    with python(HOLD, store.path, HOSTILE, "\x1b[2J") as worker:
        worker.stdout.readline()
        store.delete(HOSTILE)
        for _ in range(2):
            store.queue("jobs").put(pattern(9 * MIB))
        store.put("small", 1)

        usage = checked(store.usage())
        over_http = msgspec.json.decode(http.get("/v1/usage").content, type=tl.Usage)
        for found in (usage, checked(over_http)):
            old, queue = found.retired.largest[0], found.queues.largest[0]
            assert (old.name, old.state, old.version) == (HOSTILE, "deleted", version)
            assert [each.pid for each in old.holders] == [worker.pid] and old.held
            assert "tl.connect" in old.holders[0].command and old.size > 36 * MIB
            assert (queue.name, queue.queue.length) == ("jobs", 2) and queue.size > 18 * MIB

        with pytest.raises(tl.StoreFull) as refused:
            store.put("more", pattern(20 * MIB))
        three = f"deleted version of {HOSTILE!r} (36.0 MiB), the queue 'jobs' (18.0 MiB), 'small' ("
        assert three in str(refused.value)

        store.delete("small")
        listed, text = run(store, "ls"), run(store, "du")
        assert "empty" not in listed and "36.0 MiB in deleted" in listed and "in queues" in listed
        assert f"held by pid {worker.pid}" in text and r"[bold]<b>\u202e%s" in text
        assert text.replace("\n", "").isprintable() and text.index("retired") < text.index("jobs")
        assert json.loads(run(store, "du", "--json"))["retired"] == usage.to_dict()["retired"]
        assert "no queue 'job'" in run(store, "rm", "--queue", "jobs", "job", status=1)
        assert "jobs" in run(store, "ls", "--queues")
        assert "removed 1 queue" in run(store, "rm", "--queue", "jobs")
        worker.kill()
    eventually(lambda: (found := checked(store.usage())).used == found.pool.size)


def test_a_base_shows_the_links_that_keep_all_of_it(store):
    base = store.put("base", pattern(MIB)).version
    store.link("tip", store.get("base")[:3])
    store.link("end", store.get("base")[-3:])
    named, tip = owner(store, "names", "base"), owner(store, "names", "tip")
    assert (sorted(named.links), named.link_count) == (["end", "tip"], 2)
    assert (tip.size, tip.keeps, tip.bases) == (PAGE, named.size, [base])
    assert store.totals() == tl.Totals(3, named.size + 2 * PAGE)

    held = store.get("end")
    store.delete("base")
    store.delete("end")
    kept = owner(store, "bases", "base")
    assert (kept.size, kept.links, kept.link_count) == (named.size, ["tip"], 2)
    assert owner(store, "retired", "end").keeps == kept.size
    assert store.totals() == tl.Totals(1, kept.size + PAGE)
    assert "kept whole by 'tip', 1 other link" in run(store, "du")
    with pytest.raises(tl.StoreFull, match=r"a base of the link 'tip' \(1\.0 MiB\)"):
        store.create("huge", 65 * MIB, "uint8")
    del held
    eventually(lambda: owner(store, "bases", "base").link_count == 1)


def test_nameless_and_replaced_objects_say_where_they_came_from(store):
    store.queue("jobs").put(pattern(8 * PAGE))
    store.put("w", pattern(2 * PAGE))
    held = [store.queue("jobs").get(), store.share(pattern(4 * PAGE)), store.get("w")]
    store.put("w", 0)
    taken, shared = checked(store.usage()).nameless.largest
    assert (taken.state, taken.source, shared.state) == ("taken", "jobs", "shared")
    assert [each.pid for each in taken.holders + shared.holders] == [os.getpid()] * 2
    assert owner(store, "retired", "w").state == "replaced"

    in_flight = pickle.dumps(held[1])
    held.clear()
    (pinned,) = eventually(lambda: (part := store.usage().nameless).count == 1 and part.largest)
    assert (pinned.held, pinned.holders) == (False, []) and pinned.expires > time.time()
    pickle.loads(in_flight)


def test_drafts_of_both_kinds_can_be_seen_and_one_from_http_removed(service, store, http):
    draft = store.create("mine", 2 * MIB, "uint8")
    made = http.post("/v1/drafts", json={"name": "web", "shape": [MIB], "dtype": "uint8"}).json()
    mine, web = checked(store.usage()).drafts.largest
    assert (mine.name, mine.id, [each.pid for each in mine.holders]) == (
        "mine",
        None,
        [os.getpid()],
    )
    assert (web.name, web.id, web.held) == ("web", made["id"], False)
    run(store, "rm", "--draft", web.id)
    assert http.get(f"/v1/drafts/{web.id}").status_code == 404
    assert not os.listdir(f"{store.path}/drafts")
    draft.abort()
    del draft
    assert eventually(lambda: store.usage().pool.largest)[0].state == "pooled"


def places(store, name):
    found = store.channels(name)[0].subscriptions
    return {each.name or each.kind: (each.lag, each.missed) for each in found}


@pytest.mark.parametrize("size", [8, 100 * KIB])
def test_a_channel_shows_the_lag_and_misses_of_each_subscription(store, http, size):
    channel = store.channel(name := f"cam/{size}", depth=4)
    lossy, lossless = channel.subscribe(lossy=True), channel.subscribe()
    workers = channel.subscribe("w", max_attempts=1)
    for step in range(7):
        channel.send(np.full(size, step, "uint8"))
        if step < 5:
            lossless.receive()
        if step < 4:
            workers.receive()
    assert places(store, name) == {"lossy": (4, 3), "lossless": (2, 0), "w": (3, 0)}
    for lag in (3, 2, 1):  # the later ones take the short cuts
        lossy.receive()
        assert places(store, name)["lossy"] == (lag, lossy.missed) == (lag, 3)
    channel.send(np.zeros(size, "uint8"))
    lossy.receive(newest=True)
    assert places(store, name)["lossy"] == (0, lossy.missed) == (0, 4)

    with pytest.raises(ZeroDivisionError), workers.claim():
        assert store.channels(name)[0].subscriptions[0] == tl.SubscriptionInfo(
            "named", "w", None, 3, 0, workers=1, claimed=1
        )
        raise ZeroDivisionError
    workers.receive()
    assert places(store, name)["w"] == (2, workers.dropped) == (2, 1)

    found = owner(store, "channels", name)
    assert [each.pid for each in found.holders] == [os.getpid()]  # and not the service
    assert (found.channel.sent, found.channel.unread, found.channel.senders) == (8, 3, 1)
    assert http.get(f"/v1/channels/{name}").json()["subscriptions"] == msgspec.to_builtins(
        found.channel.subscriptions
    )
    assert http.delete(f"/v1/channels/{name}?subscription=w").status_code == 204
    lossless.close()
    assert set(places(store, name)) == {"lossy"}

    # What another member left in the entry does not pass for this one's.
    lossy._receiver.words[lossy._receiver.entry + ring.REPORTER] ^= 1 << 20
    assert places(store, name) == {"lossy": (None, None)}


def test_a_deleted_channel_is_owned_by_whoever_holds_its_messages(store):
    channel = store.channel("gone")
    workers = channel.subscribe("w")
    channel.send(pattern(MIB))
    message = workers.receive()
    assert "subscription 'w' with 1 worker: lag 0" in run(store, "ls", "--channels")
    run(store, "rm", "--channel", "gone", "--subscription", "w")
    assert store.channels("gone")[0].subscriptions == []
    run(store, "rm", "--channel", "gone")
    del channel, workers
    found = owner(store, "channels", "gone")
    assert (found.state, found.channel, store.channels()) == ("deleted", None, [])
    assert found.size > message.nbytes and [each.pid for each in found.holders] == [os.getpid()]
    del message
    eventually(lambda: not owner(store, "channels", "gone"))


def test_the_reply_is_bounded_and_the_rest_is_summed(store, http):
    for i in range(120):
        store.put(f"{i:03}" + "n" * 197, pattern(i % 7 * PAGE))
        store.queue(f"{i:03}" + "q" * 197).put(pattern(i % 5 * PAGE))
    held = store.get(store.list(sort="size")[0])
    for i in range(20):
        store.link(f"link/{i}", held)
    for limit in (0, 3, 100):
        usage = checked(store.usage(limit))
        assert (len(usage.names.largest), usage.names.count) == (limit, 140)
        assert (len(usage.queues.largest), usage.queues.count) == (limit, 120)
    assert (len((base := owner(store, "names", held.name)).links), base.link_count) == (16, 20)
    assert http.get("/v1/usage?limit=101").status_code == 422
    with pytest.raises(tl.LimitExceeded, match="at most 100"):
        store.usage(101)
    with pytest.raises(tl.InvalidInput, match="whole number"):
        store.usage(-1)


def pages(http, what, **query):
    names, after, total = [], "", None
    while after is not None:
        page = http.get(f"/v1/{what}", params=query | {"after": after, "totals": not after}).json()
        total = total or page["total"]
        names, after = names + [each["name"] for each in page[what]], page["next"]
    return names, total


def test_listings_sort_by_size_and_age_and_give_totals(store, http):
    rng = np.random.default_rng(0)
    sizes = {f"p/{i}": int(rng.integers(40)) for i in rng.permutation(620)}  # oldest first
    for name, size in ({"o": 99} | sizes | {"q": 99}).items():
        store.put(name, pattern(size))
    expected = {
        "name": sorted(sizes),
        "age": list(sizes),
        "size": sorted(sizes, key=lambda name: (-sizes[name], name)),
    }
    for sort, names in expected.items():
        for reverse in (False, True):
            names = names[::-1] if reverse else names
            assert store.list("p/", sort=sort, reverse=reverse) == names
            found = pages(http, "tensors", prefix="p/", sort=sort, reverse=reverse, limit=333)
            assert found == (names, {"count": 620, "size": 620 * PAGE, "spilled": 0})
    searched, total = pages(http, "tensors", search="P/1", sort="size", limit=50)
    assert searched == [name for name in expected["size"] if "p/1" in name]
    assert tl.Totals(**total) == store.totals("p/1") == tl.Totals(111, 111 * PAGE)

    lines = run(store, "ls", "p/", "--sort", "size", "-n", "3").splitlines()
    assert [line.split()[0] for line in lines[1:4]] == expected["size"][:3]
    assert lines[4:] == ["620 names, 2.4 MiB in memory; 3 shown"]
    assert json.loads(run(store, "ls", "--totals", "--json"))["count"] == 622
    assert "same sort" in http.get("/v1/tensors?sort=age&after=p/1").json()["detail"]
    with pytest.raises(tl.InvalidInput, match="name, size or age, not 'bytes'"):
        store.list(sort="bytes")


@pytest.mark.parametrize("what", ["queues", "channels"])
def test_queues_and_channels_are_listed_in_each_order(store, http, what):
    for name, size in (("b", 2), ("c", 9), ("a", 5)):
        if what == "queues":
            store.queue(name).put(pattern(size * PAGE))
        else:
            store.channel(name, depth=size)
    listed = getattr(store, what)
    total = {"count": 3, "size": sum(each.size for each in listed()), "spilled": 0}
    for sort, names in {"name": "abc", "size": "cab", "age": "bca"}.items():
        assert [each.name for each in listed(sort=sort)] == list(names)
        assert [each.name for each in listed(sort=sort, reverse=True)] == list(names[::-1])
        assert pages(http, what, sort=sort, limit=2) == (list(names), total)
    assert http.delete(f"/v1/{what}/c").status_code == 204
    assert [each.name for each in listed()] == ["a", "b"]


def test_claimed_items_stay_with_their_queue(store, http):
    for _ in range(3):
        store.queue("q", maxsize=5).put(0)
    claim = http.post("/v1/claims?queue=q").headers["Tensorlib-Claim"]
    (found,) = store.queues()
    assert (found.size, found.length, found.claimed, found.maxsize) == (3 * PAGE, 2, 1, 5)
    http.delete(f"/v1/claims/{claim}?requeue=true")
    assert checked(store.usage()).queues.largest[0].queue.length == 3


def test_a_restart_keeps_the_owners_and_sorting_needs_no_service(serve, tmp_path):
    service = serve("--capacity", "4MiB", "--spill-dir", tmp_path, http=True)
    store = service.connect()
    cold = store.put("cold", pattern(2 * MIB))
    store.put("old", pattern(2 * MIB))
    store.put("base", pattern(9 * PAGE))
    store.rename("base", "moved")
    store.queue("empty", maxsize=2)
    store.queue("q").put(0)
    channel = store.channel("c")
    lossy, held = channel.subscribe(lossy=True), store.get("old")
    channel.send(1)
    store.delete("old")
    before = checked(store.usage())
    assert owner(store, "names", "cold").state == "spilled" and store.totals().spilled == 2 * MIB
    assert before.channels.largest[0].channel.subscriptions[0].lag == 1

    # Another node would pass the refusal on to users who may not see these names.
    with service.http() as http:
        local, remote = (http.get(path) for path in ("/v1/data/cold", f"/v1/objects/{cold.id}"))
    assert local.status_code == remote.status_code == 507
    assert "'old'" in local.text and "'old'" not in remote.text and "no room" in remote.text

    service.kill()
    assert store.list(sort="size") == store.list(sort="age") == ["cold", "moved"]
    service.start()
    after = checked(store.usage())
    for kind in ("names", "bases", "queues", "channels", "retired"):
        old, new = ({each.name: each for each in u.parts[kind].largest} for u in (before, after))
        assert old and new == old
    del lossy, held
