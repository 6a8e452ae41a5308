"""Transfers between services that are cut, damaged, stalled or given up."""

import glob
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from support import KIB, MIB, eventually, pattern, python
from support.peers import BIG, Relay, altered, kept, node, outcome

import tensorlib as tl
from tensorlib._core.control import Connection
from tensorlib._core.protocol import Fetch


@pytest.mark.parametrize("pull", [False, True], ids=["attach", "pull"])
@pytest.mark.parametrize(
    ("limit", "then", "error", "message"),
    [
        (0, "cut", tl.ServiceUnavailable, "was cut after 0 B"),
        (2 * MIB, "cut", tl.ServiceUnavailable, r"was cut after 2\.0 MiB"),
        (2 * MIB, "flip", tl.Damaged, "data fails its checksum"),
    ],
)
def test_a_broken_transfer_leaves_nothing(there, here, relay, pull, limit, then, error, message):
    handle = there.put("t", BIG)
    here.put("t", np.arange(3))
    before = kept(here)
    fetch = lambda: here.attach(here.pull(relay.url, "t") if pull else handle)  # noqa: E731
    relay.break_at(limit, then)
    with pytest.raises(error, match=message):
        fetch()
    assert kept(here) == before
    assert here.get("t").tolist() == [0, 1, 2]
    relay.reset()
    np.testing.assert_array_equal(fetch(), BIG)


def test_a_silent_or_trickling_origin_fails_all_askers_in_one_wait(there, relay):
    tensor = there.share(BIG)
    handles = [tensor[i * 256 :][:256].handle for i in range(4)] * 2
    with node("--peer", relay.url, "--stall-timeout", "1", http=False) as service:
        store = service.connect()
        for limit, then in ((0, "wait"), (0, "trickle"), (300 * KIB, "trickle")):
            relay.reset()
            relay.break_at(limit, then)
            with ThreadPoolExecutor(len(handles)) as pool:
                errors = list(pool.map(lambda handle: outcome(store.attach, handle), handles))
            assert {type(error) for error in errors} == {tl.ServiceUnavailable}
            assert all("--stall-timeout" in str(error) for error in errors)
            assert len(relay.requests) < 4
            assert kept(store) == 0


def test_a_dead_origin_is_named(here):
    with Relay() as relay, node("--advertise", relay.url) as origin:
        relay.lead_to(origin)
        handle = origin.connect().put("t", pattern(32 * MIB))
        before = kept(here)
        relay.break_at(MIB, "wait")
        with ThreadPoolExecutor() as pool:
            copy = pool.submit(here.attach, handle)
            assert relay.reached.wait(30)
            origin.kill()
            relay.resume.set()
        with pytest.raises(tl.ServiceUnavailable, match=f"from {relay.url} was cut"):
            copy.result()
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(tl.ServiceUnavailable, match=f"cannot reach {url} .*refused"):
            here.attach(altered(handle, origin=url))
    assert kept(here) == before


ASKER = "print(tl.connect(sys.argv[1]).attach(sys.argv[2]).numpy().sum())"


def test_one_asker_dying_does_not_fail_the_others(there, here, relay):
    handle = there.put("t", BIG)
    relay.break_at(MIB, "wait")
    with python(ASKER, here.path, handle) as first, closing(Connection(here.path)) as second:
        assert relay.reached.wait(60)
        second.send(Fetch(str(handle)))
        here.stats()  # by now the service has seen what came before
        first.kill()
        first.wait()
        here.stats()
        relay.resume.set()
        second.socket.setblocking(True)
        second.receive()
    np.testing.assert_array_equal(here.attach(handle), BIG)
    assert len(relay.requests) == 1


@pytest.mark.parametrize("code", [ASKER, "tl.connect(sys.argv[1]).pull(sys.argv[3], 't')"])
def test_a_transfer_ends_with_its_last_asker(cluster, there, here, relay, code):
    def open_objects():
        links = map(os.path.realpath, glob.glob(f"/proc/{cluster[2].pid}/fd/*"))
        return sum("/objects/" in link for link in links)

    handle, before = there.put("t", BIG), kept(here)
    relay.break_at(MIB, "wait")
    with python(code, here.path, handle, relay.url) as asker:
        eventually(lambda: here.stats().drafts, 60)
        asker.kill()
    assert kept(here) == before
    eventually(lambda: not open_objects())
    relay.reset()
    np.testing.assert_array_equal(here.attach(handle), BIG)


def test_a_receiver_killed_in_flight_starts_over(there, relay):
    handle = there.put("t", BIG)
    relay.break_at(MIB, "wait")
    with node("--peer", relay.url, http=False) as service, ThreadPoolExecutor() as pool:
        store = service.connect(timeout=60)
        copy = pool.submit(store.attach, handle)
        eventually(lambda: relay.reached.is_set() and store.stats().drafts)
        service.stop(signal.SIGKILL)
        relay.reset()
        service.start()
        np.testing.assert_array_equal(copy.result(), BIG)
        assert kept(store) < BIG.nbytes * 1.1
