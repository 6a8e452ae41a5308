"""A request that is sent again takes effect once, wherever its connection was cut."""

import asyncio
import os
import select
import socket
import struct
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pytest
import uvloop
from support import eventually, scenarios
from support.scenarios import NEW, SCENARIOS

import tensorlib as tl
from tensorlib._core import protocol as p
from tensorlib._core.control import Connection
from tensorlib._core.fill import inline_body
from tensorlib._ingest import plan
from tensorlib_service.control.operations import TABLE
from tensorlib_service.control.server import parse_request
from tensorlib_service.store import receipts

pytestmark = pytest.mark.filterwarnings("ignore:another process could still write")

# The request is dropped; or it goes on, and the service's side is cut late; or its reply is left
# unread; or the reply is read and dropped.
MOMENTS = ("before", "during", "unread", "after")


class Proxy:
    """A second directory for a store, whose socket leads to the service through this process."""

    def __init__(self, store, path):
        self.store, self.path = store, str(path)
        for entry in ("names", "objects", "stubs", "channels", "store.json"):
            os.symlink(f"{store}/{entry}", f"{path}/{entry}")
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(f"{path}/control.sock")
        self._listener.listen()
        self.cut()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self, which=None, moment=None, meanwhile=lambda: None):
        """Cut the request of this number, or the first of this type."""
        self.seen, self.was_cut, self.late_close = [], False, None
        self._which, self._moment, self._meanwhile = which, moment, meanwhile

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client):
        with suppress(OSError), client, socket.socket(client.family, client.type) as service:
            service.connect(f"{self.store}/control.sock")
            while message := client.recv(p.MESSAGE_BYTES):
                kind = type(parse_request(memoryview(message)))
                if not self.was_cut and self._which in (kind, len(self.seen)):
                    self.was_cut = True
                    return self._break(service, message, kind is not p.Confirm)
                self.seen.append(kind)
                service.send(message)
                if kind is not p.Confirm:
                    if service not in select.select([client, service], [], [])[0]:
                        return
                    self._relay(service, client)

    def _relay(self, service, client):
        reply, fds, _, _ = socket.recv_fds(service, p.MESSAGE_BYTES, 4)
        with ExitStack() as stack:
            for fd in fds:
                stack.callback(os.close, fd)
            if not reply:
                raise ConnectionError
            if client:
                socket.send_fds(client, [reply], fds)

    def _break(self, service, message, has_reply):
        if self._moment != "before":
            service.send(message)
        if self._moment == "during":
            self.late_close = threading.Timer(0.02, service.dup().close)
            self.late_close.start()
        elif self._moment != "before" and has_reply:
            select.select([service], [], [])
            if self._moment == "after":
                self._relay(service, None)
        service.close()
        self._meanwhile()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


@pytest.fixture
def proxied(tmp_path, shm_path):
    with scenarios.service_for(tmp_path) as service:
        proxy = Proxy(service.path, shm_path)
        yield service, proxy, tl.connect(proxy.path, timeout=60)
        proxy.close()


def once(call, may_land=False):
    return call()


once.takes_loops = True


@pytest.mark.timeout(600)
def test_every_request_of_every_operation_is_cut_at_every_moment(proxied):
    service, proxy, client = proxied
    direct, kinds, cuts = service.connect(), set(), 0

    def outcome(script, *cut):
        scenarios.prepare(direct)
        with direct.watch(timeout=0) as watch:
            proxy.cut(*cut)
            script(client, once, origin)
            if proxy.late_close:
                proxy.late_close.join()
            events = [(event.kind, event.name) for event in watch]
        found = events, scenarios.take_everything(direct)
        client.close()
        return found, proxy.seen

    with scenarios.far_rows() as origin:
        for name, script in SCENARIOS.items():
            expected, requests = outcome(script)
            for number, kind in enumerate(requests):
                for moment in MOMENTS if kind is not p.Confirm else ():
                    found = outcome(script, number, moment)[0]
                    assert found == expected, f"{name}: {kind.__name__} was cut {moment}"
                    if proxy.was_cut:
                        kinds.add(kind)
                        cuts += 1
            scenarios.assert_nothing_leaked(service, direct)
    assert set(TABLE) - kinds == {p.Stop, p.Confirm, p.PutBack}
    print(f"{cuts} cuts")


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_cut_confirmation_or_return_neither_loses_nor_repeats_an_item(
    proxied, moment, monkeypatch
):
    service, proxy, client = proxied
    queue, direct = client.queue("q"), service.connect().queue("q")
    for item in range(3):
        direct.put(item)
    proxy.cut(p.Confirm, moment)
    assert queue.get().item() == 0
    eventually(lambda: proxy.was_cut)
    proxy.cut(p.PutBack, moment)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("tensorlib._client.queue.from_reply", lambda *_: 1 / 0)
        queue.get()
    assert proxy.was_cut
    assert [direct.get(timeout=0).item() for _ in range(direct.qsize())] == [1, 2]


@pytest.mark.parametrize("restart", [False, True])
def test_a_retry_does_not_undo_what_others_did_meanwhile(proxied, restart):
    service, proxy, client = proxied
    direct = service.connect(timeout=60)
    queue = direct.queue("q")

    def cut_after(kind, action):
        def meanwhile():
            action()
            if restart:
                service.restart()

        proxy.cut(kind, "after", meanwhile)

    cut_after(p.Put, lambda: direct.put("a", 2))
    first = client.put("a", 1)
    assert (direct.get("a").item(), direct.get("a").version) == (2, first.version + 1)
    cut_after(p.Seal, lambda: direct.delete("a"))
    client.put("a", NEW)
    assert "a" not in direct
    direct.put("a", 1)
    cut_after(p.Delete, lambda: direct.put("a", 3))
    client.delete("a")
    assert direct.get("a").item() == 3
    cut_after(p.DeleteQueue, lambda: [queue.put(item) for item in (4, 5, 6)])
    client.queue("q").delete()
    cut_after(p.OpenQueue, lambda: direct.queue("q", maxsize=9))
    client.queue("q", maxsize=1)
    queue.put(7, timeout=0)
    channel, again = client.channel("c"), []
    channel.subscribe("w")
    cut_after(p.DeleteChannel, lambda: again.append(direct.channel("c").subscribe("w")))
    channel.unsubscribe("w")
    channel.send(8)
    assert again[0].receive(0).item() == 8
    service.options += ["--grace", "60"]
    cut_after(p.Take, lambda: queue.get().item())
    assert client.queue("q").get().item() == 4
    assert [queue.get().item() for _ in range(queue.qsize())] == [6, 7]


def small_put(target, value=1):
    payload = plan(np.array(value))
    body = inline_body(payload, len(target.name or ""))
    return p.Put(os.urandom(16), target, len(payload.manifest), payload.data_size, body)


def test_a_retry_replaces_its_earlier_try_that_still_waits(store):
    queue = store.queue("q", maxsize=1)
    queue.put(0)
    request = small_put(p.Target(queue="q"))
    tries = [Connection(store.path) for _ in range(3)]
    for connection in tries:
        connection.send(request)
    sockets = [connection.socket for connection in tries]
    eventually(lambda: len(select.select(sockets, [], [], 0)[0]) == 2)  # closed by the service
    store.queue("q", maxsize=0)
    eventually(lambda: len(select.select(sockets, [], [], 0)[0]) == 3)
    assert queue.qsize() == 2
    queue.delete()


def test_an_item_whose_reply_is_never_read_goes_back(serve):
    # The service finds that nobody holds the item before it sees that the consumer has gone.
    program = """if True:
        import time
        from tensorlib_service import cli
        from tensorlib_service.store import reclaim, session
        real, session._HANG_UP_SECONDS = reclaim.Reclaimer._probe_fresh, 600
        reclaim.Reclaimer._probe_fresh = lambda self: (time.sleep(0.2), real(self))
        cli.main()
    """
    store = serve(command=[sys.executable, "-c", program]).connect()
    queue = store.queue("q")
    queue.put(1)
    connection = Connection(store.path)
    connection.send(p.Take(os.urandom(16), "q", 0))  # as release 1 sends it
    select.select([connection.socket], [], [])
    connection.close()
    assert queue.get(timeout=5).item() == 1


def test_an_item_that_was_confirmed_is_not_kept_by_a_restart(serve):
    service = serve("--grace", 600)
    store = service.connect()
    store.queue("q").put(NEW)
    item = store.queue("q").get()
    store.stats()  # on the same connection, so the confirmation has been read
    service.connect().put("a", 1)  # so that the take is not the journal's last commit
    service.kill()
    del item
    service.start()
    eventually(lambda: store.stats().used == store.stats().stored)


def test_receipts_outlast_any_number_of_writes_and_are_bounded(serve):
    service, request = serve(), small_put(p.Target("a"))
    first = Connection(service.path).call(request)
    store = service.connect()
    for _ in range(receipts.KEPT + 100):
        store.put("a", 2)
    assert Connection(service.path).call(request) == first
    for _ in range(receipts.KEPT + 100):
        store.put("a", 2)
        store.close()
    assert Path(service.path, "receipts").stat().st_size < (receipts.KEPT + 50) * 64


def test_receipts_of_format_1_are_read_and_newer_ones_refused(serve):
    service, request = serve(), small_put(p.Target("a"))
    service.kill()
    slot = struct.pack("<BB6xQ16s16sQ8x", 1, 1, 5, request.token, bytes(range(16)), 77)
    Path(service.path, "receipts").write_bytes(bytes(64) + slot)
    sealed = Connection(service.start().path).call(request)
    assert (sealed.id, sealed.version) == (bytes(range(16)).hex(), 77)
    assert service.connect().list() == []
    service.kill()
    Path(service.path, "receipts").write_bytes(b"\x02" + slot[1:])
    service.spawn()
    assert service.process.wait(60) == 1
    assert "upgrade tensorlib" in service.log


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_a_connection_that_an_event_loop_has_used_sends_nothing_twice(proxied, run):
    _, proxy, client = proxied
    queue = client.queue("q")

    async def main():
        for _ in range(50):
            with pytest.raises(tl.NotFound):
                await client.get_async("absent", timeout=0.002)
            queue.put(NEW[:100_000])

    run(main())
    assert queue.qsize() == proxy.seen.count(p.Create) == proxy.seen.count(p.Seal) == 50
