"""Services that fetch from each other on loopback, and a relay to watch and break their wire."""

import os
import pickle
import re
import shutil
import socket
import subprocess
import sys
import textwrap
import threading
from contextlib import suppress

import msgspec
import numpy as np
import pytest

import tensorlib as tl
from support import MIB, ROOT, Service, eventually, need_root, pattern, run_python, unavailable

SECRET = "what-the-nodes-share"
LOOPBACK = "127.0.0.0/8"
BIG = pattern(4 * MIB).view(np.int32).reshape(1024, 1024)


def node(*options, token=SECRET, http=True, **env):
    """A service that has not started yet, with the read-only token of its cluster."""
    env = os.environ | env | ({"TENSORLIB_READ_TOKEN": token} if token else {})
    return Service(*options, http=http, env=env)


def altered(handle, **changes):
    return msgspec.structs.replace(handle, **changes)


def elsewhere(service, code, *values):
    """Run code in a process that knows only this service's store. ``values`` reach it pickled."""
    # The stores share a file system here, so the path in each handle must not lead to the origin.
    prelude = f"""
import pickle, tensorlib._client.attach as reading
is_store = reading._is_store
reading._is_store = lambda path: path == {service.path!r} and is_store(path)
values = pickle.loads(bytes.fromhex(sys.argv[1]))
"""
    env = os.environ | {"TENSORLIB_STORE": service.path}
    return run_python(prelude + textwrap.dedent(code), pickle.dumps(values).hex(), env=env)


class Relay:
    """Passes requests on to ``target``, or else answers each with ``reply``.

    Of a reply it passes ``limit`` bytes, and then does what ``then`` says: "cut" the connection,
    "flip" a bit, "trickle", or "wait" until ``resume`` is set.
    """

    def __init__(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.target = None
        self.reset()
        threading.Thread(target=self._accept, daemon=True).start()

    def reset(self):
        if hasattr(self, "resume"):
            self.resume.set()
        self.requests, self.sent = [], 0
        self.reply = self.limit = self.then = None
        self.reached, self.resume = threading.Event(), threading.Event()

    def break_at(self, limit, then):
        self.limit, self.then = limit, then

    def _accept(self):
        with suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, client):
        with suppress(OSError), client:
            request = b""
            while not request.endswith(b"\r\n\r\n") and (more := client.recv(1 << 16)):
                request += more
            self.requests.append(request.decode())
            if self.reply is not None:
                client.sendall(self.reply)
                return
            with socket.create_connection(self.target) as origin:
                origin.sendall(request[:-2] + b"Connection: close\r\n\r\n")
                with origin.makefile("rb") as reply:
                    self._pass(reply, client)

    def _pass(self, reply, client):
        then, resume = self.then, self.resume
        if self.limit is not None:
            client.sendall(reply.read(self.limit))
            self.reached.set()
            if then == "cut":
                return
            if then == "flip":
                client.sendall(bytes([reply.read(1)[0] ^ 1]))
            while then == "trickle" and not resume.wait(0.1):
                client.sendall(reply.read(1))
            if then == "wait":
                resume.wait(60)
        while data := reply.read1(1 << 20):
            self.sent += len(data)
            client.sendall(data)

    def lead_to(self, service):
        self.target = ("127.0.0.1", int(service.url.rpartition(":")[2]))

    def close(self):
        self.resume.set()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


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


def outcome(call, *args):
    """What a call returns, or the tensorlib error that it raises."""
    try:
        return call(*args)
    except tl.TensorlibError as error:
        return error


def need_nodes():
    """The benchmarks' module that makes nodes out of namespaces, where that can be done."""
    need_root()
    if str(ROOT) not in sys.path:
        sys.path.append(str(ROOT))
    from benchmarks import nodes

    if missing := [program for program in nodes.PROGRAMS if not shutil.which(program)]:
        unavailable(f"{missing[0]} is not installed")
    if subprocess.run(["unshare", "--net", "--mount", "true"]).returncode:
        unavailable("namespaces cannot be made")
    return nodes


def example(marker):
    """The code block of docs/guides/cluster.md that has this text."""
    blocks = re.findall(
        r"```\w+\n(.*?)```", (ROOT / "docs/guides/cluster.md").read_text(), re.DOTALL
    )
    (block,) = (block for block in blocks if marker in block)
    return block


def run_on(machine, *command, **env):
    """What a command prints on a node. It must exit with 0."""
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    env = {k: v for k, v in os.environ.items() if k != "TENSORLIB_STORE"} | {"PATH": path} | env
    result = subprocess.run(
        machine.command(*command), env=env, capture_output=True, text=True, timeout=150
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()
