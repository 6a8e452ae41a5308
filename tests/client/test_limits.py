"""Past each limit the refusal is quick, under a cap on memory, and the service goes on."""

import io
import re
import resource
import select
import socket
import struct
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from support import MIB, ROOT, Service, eventually, memory_of, run_python

import tensorlib as tl
from tensorlib._client import connection as link
from tensorlib._core import limits, protocol
from tensorlib._core.text import format_size


@pytest.fixture(scope="module")
def capped():
    with Service("--capacity", "64MiB", http=True) as service:
        cap = memory_of(service.pid, "VmData") + 400 * MIB
        resource.prlimit(service.pid, resource.RLIMIT_DATA, (cap, cap))
        yield service
        assert "Traceback" not in service.log
        assert memory_of(service.pid, "VmHWM") < 250 * MIB


def test_the_table_states_each_limit():
    table = (ROOT / "docs/reference/limits.md").read_text()
    for name, value in vars(limits).items():
        if name.isupper() and name not in ("KIB", "MIB", "GIB"):
            spellings = f"{value:,}", format_size(value).replace(".0", "")
            assert any(re.search(rf"\| {text}\b", table) for text in spellings), name


def test_the_client_refuses_what_is_past_a_limit(capped):
    code = """
        import itertools, resource
        store, one = tl.connect(sys.argv[1]), np.zeros(1)
        resource.setrlimit(resource.RLIMIT_DATA, (600 << 20, 600 << 20))
        loop, deep, doubled = {}, {}, [1]
        loop["self"] = loop
        for _ in range(32):
            deep = {"k": deep}
        for _ in range(30):
            doubled = [doubled, doubled]
        attempts = [
            lambda: store.create("a", (1,) * 65, "u1"),
            lambda: store.create("a", (2**40, 2**40), "u1"),
            lambda: store.put("n" * 201, 1),
            lambda: tl.parse_index("0," * 2049),
            lambda: store.put("a", 1, metadata={"k": "x" * 2**20}),
            lambda: store.put("a", 1, metadata=loop),
            lambda: store.put("a", 1, metadata={"k": doubled}),
            lambda: store.put("a", loop),
            lambda: store.put("a", deep),
            lambda: store.put("a", {"k": doubled}),
            lambda: store.put("a", {"k": "x" * 2**24}),
            lambda: store.put("a", {"k": [one] * 100_001}),
            lambda: store.list("p" * 2**20),
        ]
        for i, attempt in enumerate(attempts):
            try:
                attempt()
                print("accepted", i)
            except tl.LimitExceeded:
                pass
        store.put("a", deep["k"], metadata={"k": "x" * (2**20 - 20)})
        store.put("a", {f"layer.{i}": np.full(1, i) for i in range(100_000)})
        print(store.get("a")["layer.99999"].item(), store.create("b", (1,) * 64, "u1").tensor.ndim)
    """
    assert run_python(code, capped.path) == "99999 64"


def npy_header(shape):
    text = f"{{'descr': '|u1', 'fortran_order': False, 'shape': {shape}}}".encode()
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(text)) + text


def zip_bomb():
    file = io.BytesIO()
    with (
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("a.npy", "w") as member,
    ):
        member.write(npy_header((512 * MIB,)))
        for _ in range(512):
            member.write(bytes(MIB))
    return file.getvalue()


@pytest.mark.parametrize(
    ("make", "status"),
    [
        (lambda: npy_header((1,) * 65), 413),
        (lambda: npy_header((2**40, 2**40)), 413),
        (lambda: iter([npy_header((2**45,))]), 507),
        (lambda: b"\x93NUMPY\x02\x00\xff\xff\xff\xff" + bytes(99), 413),
        (lambda: struct.pack("<Q", 2**31) + b"{" + bytes(99), 413),
        (lambda: b"[" + b"0," * 1_100_000 + b"0]", 413),
        (lambda: iter([b"[", *[b" " * MIB] * 40]), 413),
        (lambda: b"[" * 100_000, 400),
        (lambda: b"[" * 65 + b"]" * 65, 413),
        (zip_bomb, 507),
    ],
    ids=range(10),
)
def test_uploads_past_a_limit(capped, make, status):
    with capped.http() as http:
        response = http.put("/v1/tensors/big", content=make())
        assert response.status_code == status, response.text
        assert http.get("/v1/stats").json()["drafts"] == 0


def test_reads_past_a_limit(capped):
    capped.connect().create("wide", (10**9, 0), "u1").seal()
    with capped.http() as http:
        assert http.get("/v1/data/wide?format=json").status_code == 413
        assert http.get("/v1/tensors/wide", params={"slice": "0," * 2049}).status_code == 413


def test_endless_request_headers_are_cut_off(capped):
    port = int(capped.url.rpartition(":")[2])
    with (
        socket.create_connection(("127.0.0.1", port)) as connection,
        pytest.raises(ConnectionError),
    ):
        connection.sendall(b"GET /healthz HTTP/1.1\r\nX: ")
        for _ in range(64):
            connection.sendall(b"x" * MIB)


@pytest.fixture
def many_descriptors():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    if before[1] < 2 * limits.CONNECTIONS:
        pytest.skip("ulimit -n is too low")
    resource.setrlimit(resource.RLIMIT_NOFILE, (before[1], before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


def raw_connection(stack, path):
    connection = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
    connection.connect(f"{path}/control.sock")
    return connection


def is_busy(call):
    try:
        call()
    except tl.Busy:
        return True
    except tl.NotFound:
        pass
    return False


def test_too_many_waiters_and_connections(serve, many_descriptors):
    service = serve()
    store = service.connect()
    store.put("a", 1)
    with ExitStack() as stack:
        replies = select.poll()
        for _ in range(limits.WAITERS + 1):
            connection = raw_connection(stack, service.path)
            connection.send(protocol.VERSION + protocol.encode(protocol.Wait("never", None)))
            replies.register(connection, select.POLLIN)
        # The one refusal shows that all have arrived. An earlier probe could take another's place.
        assert len(replies.poll(60_000)) == 1
        with pytest.raises(tl.Busy, match="already waiting"):
            store.get("never", timeout=5)
        for _ in range(limits.CONNECTIONS - limits.WAITERS):
            raw_connection(stack, service.path)
        with pytest.raises(tl.Busy, match="connections"):
            service.connect().put("b", 1)
        store.put("a", 2)
        assert memory_of(service.pid, "VmRSS") < 100 * MIB
    eventually(lambda: not is_busy(lambda: service.connect().get("never", timeout=0.001)))


def test_a_client_that_never_reads_is_dropped(store):
    with ExitStack() as stack, pytest.raises(ConnectionError):
        connection = raw_connection(stack, store.path)
        for _ in range(100_000):
            connection.send(protocol.VERSION + protocol.encode(protocol.GetStats()))
    assert store.put("a", 1)


def test_another_protocol_version_is_told_so(store, monkeypatch):
    monkeypatch.setattr(protocol, "VERSION", b"\x02")
    with pytest.raises(tl.InvalidInput, match="protocol 1, not 2"):
        link.Link(store.path).call(protocol.GetStats())


def test_a_slow_watcher_is_told_that_it_missed_events(serve):
    store = serve().connect()
    events = store.watch(timeout=0)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda i: store.put("a", i), range(8300)))
    kinds = [event.kind for event in events]
    assert kinds == ["missed"] + ["put"] * 8192
