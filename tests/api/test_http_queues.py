"""Queues over HTTP, beside Python's producers and consumers."""

import io
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import MIB, eventually, pattern
from support.requests import begin, npy, problem, status_of

import tensorlib as tl

PATH = "/v1/queues/jobs/a"


@pytest.fixture
def jobs(store):
    yield (queue := store.queue("jobs/a"))
    queue.delete()


def take(http, **params):
    return http.post("/v1/claims", params={"queue": "jobs/a", "format": "json"} | params)


def settle(http, reply, **params):
    return http.delete(f"/v1/claims/{reply.headers['tensorlib-claim']}", params=params)


def state(http):
    found = http.get(PATH).json()
    return found["length"], found["claimed"], found["maxsize"]


def test_items_pass_both_ways_in_order(http, store, jobs):
    large = pattern(MIB)
    assert http.post(PATH, content=npy(large), params={"metadata": '{"n": 1}'}).status_code == 204
    assert http.post(PATH, json=[2]).status_code == 204
    first = jobs.get(timeout=0)
    assert (first.numpy() == large).all() and first.metadata == {"n": 1}
    jobs.put({"text": tl.column(["a", None])})
    jobs.put(large, metadata={"n": 4})
    replies = take(http), take(http), http.post("/v1/claims?queue=jobs/a")
    assert replies[0].json()["data"] == [2]
    assert replies[1].json()["text"]["data"] == ["a", None]
    d = replies[2].json()
    mapped = np.memmap(f"{d['store']}/{d['file']}", "u1", "r", d["byte_offset"], MIB)
    assert d["metadata"] == tl.attach(d).metadata == {"n": 4}
    assert state(http) == (0, 3, 0) and take(http).status_code == 204
    assert [settle(http, reply).status_code for reply in replies] == [204] * 3
    assert state(http) == (0, 0, 0) and store.stats().queued == 0
    assert (mapped == large).all()
    problem(settle(http, replies[0]), 404)


def test_an_item_that_is_not_acknowledged_goes_back_to_its_place(http, jobs):
    for number in range(3):
        jobs.put(number)
    given_back, late = take(http), take(http, ttl=0.05)
    eventually(lambda: jobs.qsize() == 2)
    assert settle(http, given_back, requeue=True).status_code == 204
    again = [take(http) for _ in range(2)]
    assert [reply.json()["data"] for reply in again] == [0, 1]
    assert "time ran out" in problem(settle(http, late), 404)  # which must not end the new claim
    assert state(http) == (1, 2, 0)
    assert http.delete(PATH).status_code == 204
    assert state(http) == (0, 0, 0)
    problem(settle(http, again[0]), 404)


def test_an_item_that_the_format_cannot_hold_stays(http, jobs):
    jobs.put(tl.pickled({1}))
    assert "pickled" in problem(take(http), 422)
    assert jobs.get(timeout=0).unpickle() == {1}


def test_a_consumer_that_hangs_up_loses_nothing(http, jobs, shared_service):
    path = "/v1/claims?queue=jobs/a&wait=60&format=npy&ttl="
    with begin(shared_service, "POST", path + "600") as waiting:
        waiting.shutdown(socket.SHUT_WR)
        assert waiting.recv(1) == b""
    with begin(shared_service, "POST", path + "0.2") as cut:
        jobs.put(large := pattern(16 * MIB))
        assert status_of(cut) == 200
    reply = take(http, wait=30, format="npy")
    assert (np.load(io.BytesIO(reply.content)) == large).all()


def test_producers_wait_for_places_and_each_item_comes_once(http, jobs, shared_service):
    assert http.patch(PATH, json={"maxsize": 1}).json()["maxsize"] == 1
    jobs.put(0)
    assert "maxsize of 1" in problem(http.post(PATH, json=[9]), 429)
    with begin(shared_service, "POST", PATH + "?wait=60", b"[9]") as gone:
        gone.shutdown(socket.SHUT_WR)
        assert gone.recv(1) == b""
    with ThreadPoolExecutor(6) as pool:
        bodies = [npy(np.full(n * 5000, n)) for n in range(1, 7)]
        puts = [pool.submit(http.post, PATH + "?wait=60", content=body) for body in bodies]
        found = [int(jobs.get(timeout=30).numpy().max()) for _ in range(7)]
    assert [put.result().status_code for put in puts] == [204] * 6
    assert sorted(found) == list(range(7)) and state(http) == (0, 0, 1)


def test_bad_input_adds_nothing_and_keeps_no_place(http, store, jobs, shared_service):
    http.patch(PATH, json={"maxsize": 1})
    problem(http.post(PATH, content=npy(np.ones(9))[:-1]), 400)
    problem(http.post(PATH + "?metadata=3", json=[1]), 400)
    problem(http.post(PATH + "?ttl=3", json=[1]), 422)
    for body in (b"", b"{", b'{"maxsize": -1}', b'{"maxsize": 2, "x": 1}', b"[" * 5000):
        problem(http.patch(PATH, content=body), 400)
    for body in (b" " * (2 * MIB + 1), iter([b" " * MIB] * 3)):
        problem(http.patch(PATH, content=body), 413)
    for method in ("POST", "GET", "DELETE"):
        problem(http.request(method, "/v1/queues/a//b", json=[1]), 400)
    problem(take(http, queue="\n"), 400)
    with begin(shared_service, "POST", PATH, npy(pattern(MIB)), 1000):
        eventually(lambda: store.stats().drafts)
    assert http.post(PATH + "?wait=30", json=[1]).status_code == 204
    assert state(http) == (1, 0, 1)


def test_a_restart_brings_back_what_was_not_acknowledged(serve):
    service = serve(http=True)
    with service.http() as http:
        for number in range(4):
            http.post(PATH, json=[number])
        claims = [take(http, ttl=600) for _ in range(3)]
        settle(http, claims[1])
    with service.restart().http() as http:
        problem(settle(http, claims[0]), 404)
        assert [take(http).json()["data"] for _ in range(3)] == [[0], [2], [3]]
        assert take(http, wait=0.01).status_code == 204
