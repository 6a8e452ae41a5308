"""Channels over HTTP, beside Python's senders and subscribers."""

import io
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import KIB, MIB, eventually, need, pattern, python
from support.requests import begin, npy, problem, status_of

import tensorlib as tl

PATH, NEWEST, PREVIEW = (f"/v1/{at}/cam/0" for at in ("channels", "messages", "message-previews"))


@pytest.fixture
def camera(store):
    yield (channel := store.channel("cam/0", depth=2))
    channel.delete()


def array_in(reply):
    assert reply.status_code == 200, reply.text
    return np.load(io.BytesIO(reply.content))


@pytest.mark.parametrize("size", [0, 9, 16 * KIB + 400, 16 * KIB + 448, MIB])
@pytest.mark.parametrize("note", ["", "x" * 20_000], ids=["short", "long"])
def test_a_message_of_any_size_passes_both_ways(http, camera, size, note):
    subscription, metadata = camera.subscribe(), {"note": note}
    first, second = pattern(size, 1), pattern(size, 2)
    reply = http.post(PATH, content=npy(first), params={"metadata": f'{{"note": "{note}"}}'})
    assert (reply.status_code, reply.headers["etag"]) == (204, '"1"')
    received = subscription.receive(timeout=0)
    np.testing.assert_array_equal(array_in(http.get(NEWEST)), first)
    camera.send(second, metadata)
    np.testing.assert_array_equal(array_in(reply := http.get(NEWEST)), second)
    assert reply.headers["etag"] == '"2"'
    assert http.get(PREVIEW).json()["metadata"] == received.metadata == metadata
    np.testing.assert_array_equal(subscription.receive(timeout=0).numpy(), second)
    np.testing.assert_array_equal(received.numpy(), first)


def test_parts_formats_and_previews_of_the_newest(http, camera):
    assert http.get(NEWEST).status_code == http.get(PREVIEW).status_code == 204
    image = pattern(600 * 400 * 3).reshape(600, 400, 3)
    camera.send({"image": image, "pose": np.ones(7)}, {"step": 1})
    assert (array_in(http.get(NEWEST + "?member=image&take=599,0")) == image[[599, 0]]).all()
    assert (need("safetensors.numpy").load(http.get(NEWEST).content)["image"] == image).all()
    outline = {"number": 1, "metadata": {"step": 1}, "members": ["image", "pose"], "preview": None}
    assert http.get(PREVIEW).json() == outline
    picture = http.get(PREVIEW + "?member=image&side=8").json()["preview"]["picture"]
    assert picture["values"] == image[picture["rows"]][:, picture["columns"]].ravel().tolist()
    problem(http.get(NEWEST + "?member=none"), 404)
    camera.send({"text": tl.column(["a", None])})
    assert http.get(NEWEST + "?format=json").json()["text"]["data"] == ["a", None]
    assert http.get(PREVIEW).json()["preview"]["grid"]["count"] == 2
    camera.send(tl.pickled({1}))
    assert "pickled" in problem(http.get(NEWEST), 422)


def test_a_reader_is_no_subscriber_and_holds_nobody_back(http, camera, shared_service):
    with begin(shared_service, "GET", NEWEST + "?wait=60") as slow:
        assert http.get(NEWEST).status_code == 204
        with pytest.raises(tl.Busy, match="0 of 1"):
            camera.wait_for_subscribers(timeout=0)
        camera.send(large := pattern(16 * MIB))
        reply = slow.makefile("rb")
        assert b"200" in reply.readline()
        for step in range(5):
            camera.send(np.full(16 * MIB, step, "u1"), timeout=0)
        while reply.readline().strip():
            pass
        assert reply.read(len(npy(large))) == npy(large)
        reply.close()
    assert http.get(NEWEST + "?newer_than=6&wait=0.01").status_code == 204
    assert array_in(http.get(NEWEST + "?newer_than=5&slice=0")) == 4


def test_a_file_that_was_reused_before_anyone_looked_is_not_shown(http, camera):
    camera.send(np.ones(MIB, "u1"))
    loan = camera.loan(MIB, "uint8")
    loan.tensor.numpy()[:] = 2
    loan.abort()
    assert http.get(NEWEST).status_code == 204


def test_a_message_that_a_subscriber_has_yet_to_read_is_shown(http, camera):
    with camera.subscribe():
        camera.send(np.ones(MIB, "u1"))
        assert array_in(http.get(NEWEST)).all()


def test_messages_are_whole_and_in_order_beside_a_busy_sender(http, store, camera):
    code = """
        channel, n = tl.connect(sys.argv[1]).channel("cam/0"), 0
        try:
            while n < 10**7:
                channel.send(np.full(5000 if (n := n + 1) % 2 else 500, n))
        except tl.EndOfStream:
            print(n - 1)
    """
    subscription = camera.subscribe()

    def receive():
        return [int(a[0]) for a in map(np.asarray, subscription) if (a == a[0]).all()]

    with python(code, store.path) as sender, ThreadPoolExecutor(1) as pool:
        received = pool.submit(receive)
        try:
            http.get(NEWEST + "?wait=60").raise_for_status()
            for n in range(1, 41):
                http.post(PATH + "?wait=60", content=npy(np.full(100 * n, -n))).raise_for_status()
                found = array_in(http.get(NEWEST + "?wait=60"))
                assert (found == found[0]).all()
        finally:
            assert http.patch(PATH, json={"finished": True}).json()["finished"]
        count = int(sender.stdout.read())
    assert [n for n in received.result() if n > 0] == list(range(1, count + 1))
    assert [-n for n in received.result() if n < 0] == list(range(1, 41))
    problem(http.post(PATH, json=[1]), 410)
    problem(http.get(f"{NEWEST}?newer_than={count + 40}&wait=60"), 410)


def test_a_send_waits_for_the_living_only(http, store, camera, shared_service):
    code = "s = tl.connect(sys.argv[1]).channel('cam/0').subscribe(); print(flush=True); input()"
    with python(code, store.path) as stuck:
        stuck.stdout.readline()
        assert [http.post(PATH, json=[n]).status_code for n in (1, 2)] == [204, 204]
        assert f"process {stuck.pid}" in problem(http.post(PATH, json=[9]), 429)
        assert http.get(PATH).json()["unread"] == 2
        with begin(shared_service, "POST", PATH + "?wait=60", b"[9]") as gone:
            gone.shutdown(socket.SHUT_WR)
            assert gone.recv(1) == b""
        assert http.get(PATH).json()["sent"] == 2  # by when the hang-up has been noticed
        with begin(shared_service, "POST", PATH + "?wait=60", b"[3]") as waiting:
            stuck.kill()
            assert status_of(waiting) == 204
    assert array_in(reply := http.get(NEWEST)) == [3] and reply.headers["etag"] == '"3"'


def test_bad_input_makes_no_channel_and_sends_nothing(http, store, shared_service):
    problem(http.post(PATH, content=npy(np.ones(9))[:-1]), 400)
    problem(http.post(PATH + "?depth=0", json=[1]), 422)
    problem(http.put(PATH, json=[1]), 400)
    with begin(shared_service, "POST", PATH, npy(pattern(MIB)), 1000):
        eventually(lambda: store.stats().drafts)
    eventually(lambda: not store.stats().drafts)
    for reply in (http.get(PATH), http.get(NEWEST), http.delete(PATH)):
        problem(reply, 404)
    state = {"name": "cam/0", "depth": 3, "sent": 0, "unread": 0, "finished": False}
    assert (made := http.put(PATH + "?depth=3").json()).items() >= state.items()
    assert "depth 3" in problem(http.post(PATH + "?depth=4", json=[1]), 400)
    problem(http.patch(PATH, json={"finished": False}), 400)
    assert http.get("/v1/channels?prefix=cam/").json()["channels"] == [made]
    assert http.delete(PATH).status_code == 204


def test_a_full_store_and_kill_9_lose_nothing_that_was_awaited(serve):
    service = serve("--capacity", "4MiB", http=True)
    with service.http() as http, service.connect() as store:
        for seed in range(6):  # more than there is room to keep for the reader
            assert http.post(PATH, content=npy(pattern(MIB, seed))).status_code == 204
        assert (array_in(http.get(NEWEST)) == pattern(MIB, 5)).all()
        subscription = store.channel("cam/0").subscribe()
        replies = [http.post(PATH, content=npy(pattern(MIB, seed))) for seed in range(3)]
        assert [reply.status_code for reply in replies] == [204, 204, 507]
        service.restart()
        for seed in range(2):
            assert (subscription.receive(timeout=0).numpy() == pattern(MIB, seed)).all()
        eventually(lambda: store.stats().channels < MIB)


def test_the_read_only_token_may_only_look(http, store, camera, shared_service):
    camera.send([1])
    store.put("x", [1], mutable=True)
    draft = http.post("/v1/drafts", json={"name": "y", "shape": [], "dtype": "int8"})
    token = Path(shared_service.path, "read-token").read_text()
    headers, url = {"Authorization": f"Bearer {token}"}, draft.headers["location"]
    paths = http.get("/openapi.json").json()["paths"]
    for path, methods in paths.items():
        for method in set(methods) - {"get"} if path != "/v1/query" else ():
            problem(http.request(method, path.format(name="x", id=url[-32:]), headers=headers), 403)
    problem(http.get(url, headers=headers), 403)  # which would keep the draft from expiring
    for path in (PATH, NEWEST, PREVIEW):
        assert http.get(path, headers=headers).status_code == 200
    http.delete(url).raise_for_status()
