"""Fetching between real services, through a relay that counts and breaks what they send."""

import glob
import os
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from peer_support import LOOPBACK, SECRET, Relay, altered, elsewhere, node, outcome
from support import COMMAND, KIB, MIB, address, eventually, pattern, python, unavailable

import tensorlib as tl
from tensorlib._client.link import Connection
from tensorlib._client.protocol import Fetch
from tensorlib._manifest import Entry, Manifest
from tensorlib_service.peers import frame

BIG = pattern(4 * MIB).view(np.int32).reshape(1024, 1024)


@pytest.fixture(scope="module")
def cluster():
    with (
        Relay() as relay,
        node("--advertise", relay.url, "--capacity", "256MiB") as origin,
        node("--peer", LOOPBACK, "--capacity", "512MiB", http=False) as receiver,
    ):
        relay.lead_to(origin)
        yield relay, origin, receiver
        assert "Traceback" not in origin.log + receiver.log


@pytest.fixture
def relay(cluster):
    yield cluster[0]
    cluster[0].reset()


@pytest.fixture
def there(cluster, relay):
    with cluster[1].connect() as store:
        yield store
        for name in store.list():
            store.delete(name)


@pytest.fixture
def here(cluster):
    with cluster[2].connect() as store:
        yield store
        for name in store.list():
            store.delete(name)


def kept(store):
    """The bytes of all files but free ones, once those that were given up are gone."""
    eventually(lambda: not (stats := store.stats()).drafts and not stats.retired)
    stats = store.stats()
    return stats.used - stats.pooled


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
        second.receive(None)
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


def test_only_peers_are_contacted(there, relay):
    handle = there.put("t", BIG)
    with Relay() as other, node("--peer", f"{other.url},127.9.0.0/16", http=False) as service:
        store = service.connect()
        with pytest.raises(tl.AccessDenied, match=f"--peer {relay.url}"):
            store.attach(handle)
        with pytest.raises(tl.AccessDenied, match=f"--peer {relay.url}"):
            store.pull(relay.url, "t")
        with pytest.raises(tl.InvalidInput, match="not a service's address"):
            store.attach(altered(handle, origin=f"{other.url}@{relay.url[7:]}"))
        assert relay.requests == other.requests == []


def test_no_redirect_or_proxy_gets_the_token(there, relay):
    handle = there.put("t", BIG)
    with Relay() as other:
        proxies = dict.fromkeys(("http_proxy", "HTTP_PROXY", "ALL_PROXY"), other.url)
        with node("--peer", LOOPBACK, no_proxy="", NO_PROXY="", **proxies) as service:
            relay.reply = f"HTTP/1.1 307 Go\r\nLocation: {other.url}/\r\n\r\n".encode()
            with pytest.raises(tl.ServiceUnavailable, match="redirect"):
                service.connect().attach(handle)
            assert other.requests == []
            assert f"Bearer {SECRET}\r\n" in relay.requests[0]
            assert service.token not in relay.requests[0]
            assert SECRET not in service.log


def test_the_full_token_is_used_when_no_read_token_is_shared(cluster, there, relay):
    handle = there.put("t", BIG)
    with node("--peer", relay.url, token=None, http=False) as service:
        with pytest.raises(tl.AccessDenied, match="same TENSORLIB_READ_TOKEN"):
            service.connect().attach(handle)
        assert "Authorization" not in relay.requests[0]
    full = cluster[1].token
    with node("--peer", relay.url, token=None, http=False, TENSORLIB_TOKEN=full) as service:
        np.testing.assert_array_equal(service.connect().attach(handle), BIG)


def test_tls_is_verified(here, tmp_path):
    if not shutil.which("openssl"):
        unavailable("openssl is not installed")
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    names = ["-subj", "/CN=node", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command.split(), *names, "-keyout", key, "-out", cert], check=True)
    with node("--tls-cert", cert, "--tls-key", key) as origin:
        origin.connect().put("t", BIG)
        with pytest.raises(tl.ServiceUnavailable, match="SSL_CERT_FILE"):
            here.pull(origin.url, "t")
        with node("--peer", origin.url, http=False, SSL_CERT_FILE=str(cert)) as service:
            store = service.connect()
            np.testing.assert_array_equal(store.attach(store.pull(origin.url, "t")), BIG)


def reply(body, status=200):
    return b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n%s" % (status, len(body), body)


def framed(**changes):
    head = frame.Head("ab" * 16, 5, b"t", Manifest([Entry("uint8", (4,), 0)]), 4)
    return reply(b"".join(frame.encode(head._replace(**changes), [b"\1\2\3\4"])[1]))


NOT_FOUND = b'{"type": "urn:tensorlib:NotFound", "detail": "\\u001b[2J"}'


@pytest.mark.parametrize(
    ("sent", "error", "message"),
    [
        (b"SSH-2.0\x1b[2J\r\n", tl.ServiceUnavailable, "was cut"),
        (reply(b"<html>" * 20), tl.Damaged, "not a tensorlib object"),
        (reply(b"<html>", 404), tl.ServiceUnavailable, "status 404"),
        (reply(NOT_FOUND, 404), tl.NotFound, r"\\x1b"),
        (framed().replace(b"\r\n\1\0", b"\r\n\2\0"), tl.Damaged, "later release"),
        (framed().replace(b"uint8", b"uint9"), tl.Damaged, "header fails its checksum"),
        (framed(id="cd" * 16), tl.Damaged, "not what the handle names"),
        (framed(version=6), tl.Damaged, "not what the handle names"),
        (framed(is_view=True), tl.Damaged, "not what the handle names"),
        (framed(name=b"../\xff"), tl.Damaged, "the name"),
        (framed(name=b"x" * 201), tl.Damaged, "past the limits"),
        (framed(manifest=Manifest([Entry("uint8", (5,), 0)])), tl.Damaged, "does not fit"),
        (framed(manifest=Manifest([], {}, b"[")), tl.Damaged, "metadata"),
        (framed(data_size=1 << 50), tl.StoreFull, "no room"),
        (framed(data_size=64), tl.ServiceUnavailable, "was cut"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_an_origin_sends_is_checked(here, relay, sent, error, message):
    before, relay.reply = kept(here), sent
    with pytest.raises(error, match=message) as raised:
        here.attach(tl.Handle("/nowhere", "ab" * 16, "t", 5, relay.url))
    assert str(raised.value).isprintable()
    assert kept(here) == before


def test_the_frame_that_those_cases_alter_is_sound(here, relay):
    relay.reply = framed(id="ef" * 16)
    assert here.attach(tl.Handle("/nowhere", "ef" * 16, "t", 5, relay.url)).tolist() == [1, 2, 3, 4]
    with pytest.raises(tl.Damaged, match="it is not 'other'"):
        here.pull(relay.url, "other")


def test_the_routes_refuse_bad_requests(cluster, there):
    tensor, other = there.share(BIG), there.share(BIG[0])
    path = f"/v1/objects/{tensor.handle.id}"
    outside = altered(tensor[0].handle, _view=((4,), (1,), BIG.size))
    with cluster[1].http(headers={"Authorization": f"Bearer {SECRET}"}) as http:
        assert http.get(path).headers["content-type"] == frame.MEDIA_TYPE
        assert http.get(path, headers={"Authorization": "Bearer no"}).status_code == 401
        assert http.get("/v1/objects/" + "0" * 32).status_code == 404
        assert http.get("/v1/objects/nothing").status_code == 422
        assert http.get("/v1/objects", params={"name": "../x"}).status_code == 400
        for view in ("junk", other.handle, outside):
            assert http.get(path, params={"view": str(view)}).status_code == 400
