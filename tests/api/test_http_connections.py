"""HTTP on the wire: upgrades, pipelines, slow and silent clients, refusals and event ids."""

import gzip
import http.client
import json
import os
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.parse import urlsplit

import numpy as np
import pytest
from support import KIB, MIB, Service, children, eventually, memory_of, pattern, unavailable

from tensorlib_service.store.events import KEPT

STALL = 1
UPGRADE = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk")
CHUNKED = "Transfer-Encoding: chunked"
CLOSE = "Connection: close"
# The deadlines that no flag sets, made short enough to wait for.
SHORT_DEADLINES = """
from tensorlib_service.api import connection
from tensorlib_service.cli import main
connection._HEAD_SECONDS = connection._IDLE_SECONDS = 2
connection._DISCARD_STALLS = 4
connection._CREDIT_STALLS = 6
main()
"""


class Client:
    """A socket, with just enough HTTP to write requests by hand and to read replies."""

    def __init__(self, service, receive_buffer=None):
        url = urlsplit(service.url)
        self.service, self.socket = service, socket.socket()
        self.socket.settimeout(30)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if receive_buffer:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        self.socket.connect((url.hostname, url.port))
        if url.scheme == "https":
            self.socket = service.tls.wrap_socket(self.socket, server_hostname=url.hostname)
        self.send, self.file = self.socket.sendall, self.socket.makefile("rb")
        self._ports = [f"{port:04X}" for port in (url.port, self.socket.getsockname()[1])]

    def head(self, line, *fields, version="1.1"):
        token = f"Authorization: Bearer {self.service.token}"
        return "\r\n".join([f"{line} HTTP/{version}", "Host: x", token, *fields, "", ""]).encode()

    def status(self):
        return int(self.file.readline().split()[1]), http.client.parse_headers(self.file)

    def reply(self):
        status, headers = self.status()
        return status, self.file.read(int(headers.get("content-length", 0)))

    def is_open_in_service(self):
        """Whether the service has a descriptor for it. A FIN says only that it stopped writing."""
        with open("/proc/net/tcp") as table:
            rows = [line.split() for line in table]
        return any([row[1][-4:], row[2][-4:]] == self._ports and row[9] != "0" for row in rows)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.file.close()
        self.socket.close()


def chunks(*parts):
    return b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in [*parts, b""])


@pytest.fixture(scope="module", params=["http", "https"])
def strict(request, tmp_path_factory):
    options, tls = ["--stall-timeout", STALL], None
    if request.param == "https":
        if not shutil.which("openssl"):
            unavailable("openssl is not installed")
        pem = tmp_path_factory.mktemp("tls") / "both.pem"
        make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=t"
        names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", pem, "-keyout", f"{pem}.key"]
        subprocess.run([*make.split(), *names], check=True, capture_output=True)
        options += ["--tls-cert", pem, "--tls-key", f"{pem}.key"]
        tls = ssl.create_default_context(cafile=pem)
    with Service(
        *options, http=True, command=[sys.executable, "-P", "-c", SHORT_DEADLINES]
    ) as service:
        service.tls = tls
        with service.connect() as store:
            store.put("large", pattern(16 * MIB))
            store.put("small", pattern(200 * KIB))
        with Client(service) as client:  # once this is answered, the deadlines are running
            client.send(client.head("GET /healthz"))
            assert client.reply()[0] == 200
        yield service
        assert "Traceback" not in service.log


@pytest.fixture
def client(shared_service, store):
    with Client(shared_service) as client:
        yield client


def at_once(check, cases):
    """Cases that mostly wait share the time."""
    with ThreadPoolExecutor(len(cases)) as threads:
        return dict(zip(cases, threads.map(check, cases), strict=True))


@pytest.mark.parametrize("chunked", [False, True])
def test_an_offered_upgrade_is_ignored_wherever_the_request_is_split(client, store, chunked):
    def requests(number):
        data = b"%06d" % number
        framing, body = (CHUNKED, chunks(data[:2], data[2:]))
        if not chunked:
            framing, body = "Content-Length: 6", data
        put = client.head("PUT /v1/tensors/a?dtype=uint8&shape=6", *UPGRADE, framing)
        return put + body + client.head("GET /v1/data/a?format=raw", *UPGRADE)

    for cut in range(len(requests(0))):
        client.send(requests(cut)[:cut])
        store.stats()  # a turn of the service's loop, in which it reads the first part
        client.send(requests(cut)[cut:])
        assert client.reply()[0] == (200 if cut else 201)
        assert client.reply() == (200, b"%06d" % cut)


@pytest.mark.parametrize("connection", ["Upgrade", "close, Upgrade"])
@pytest.mark.parametrize("protocol", ["h2c", "websocket", "TLS/1.2"])
def test_an_upload_that_offers_an_upgrade_and_expects_100(client, store, protocol, connection):
    fields = f"Connection: {connection}", f"Upgrade: {protocol}", "Expect: 100-continue"
    client.send(client.head("PUT /v1/tensors/a?dtype=uint8", *fields, f"Content-Length: {MIB}"))
    assert client.reply()[0] == 100
    client.send(pattern(MIB))
    assert client.reply()[0] == 201
    assert np.array_equal(store.get("a"), pattern(MIB))


@pytest.mark.parametrize("options", ["-T a.npy", "-T -", "-X PUT --data-binary @a.npy -H Expect:"])
def test_curl_offering_http2(shared_service, store, tmp_path, options):
    if not shutil.which("curl"):
        unavailable("curl is not installed")
    np.save(tmp_path / "a.npy", pattern(3 * MIB))
    command = ["curl", "-q", "-fsSv", "--http2", "--noproxy", "*", *options.split()]
    command += ["--oauth2-bearer", shared_service.token, f"{shared_service.url}/v1/tensors/a"]
    with open(tmp_path / "a.npy") as file:
        done = subprocess.run(command, stdin=file, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "Upgrade: h2c" in done.stderr, done.stderr
    assert np.array_equal(store.get("a"), pattern(3 * MIB))


def test_a_slow_steady_download_is_whole(strict):
    def download(case):
        name, *fields = case
        with Client(strict, receive_buffer=4 * KIB) as client:
            client.send(client.head(f"GET /v1/data/{name}?format=raw", *fields))
            size, body = int(client.status()[1]["content-length"]), b""
            for _ in range(80):  # for 4 stall timeouts, far too slowly to empty a buffer
                body += client.file.read(2 * KIB)
                time.sleep(STALL / 20)
            whole = body + client.file.read(size - len(body)) == pattern(size).tobytes()
            if fields:
                return whole and client.file.read() == b""
            client.send(client.head("GET /healthz"))  # reading is not being idle
            return whole and client.reply()[0] == 200

    cases = [("large",), ("small",), ("large", CLOSE), ("small", CLOSE)]
    assert at_once(download, cases) == dict.fromkeys(cases, True)


def test_reading_earns_a_bounded_time_to_pause(strict):
    def is_whole(case):
        burst, pause = case
        with Client(strict, receive_buffer=64 * KIB) as client:
            client.send(client.head("GET /v1/data/large?format=raw"))
            client.status()
            body = client.file.read(burst)
            if pause:
                time.sleep(pause)
            else:  # with no bound on credit, the larger burst would earn over four minutes
                eventually(lambda: not client.is_open_in_service(), 30)
            with suppress(ConnectionResetError, ssl.SSLError):
                body += client.file.read(16 * MIB - burst)
            return body == pattern(16 * MIB).tobytes()

    cases = {(MIB, 2 * STALL): True, (8 * MIB, None): False, (0, None): False}
    assert at_once(is_whole, cases) == cases


def test_a_stalled_download_is_reset_even_when_only_its_close_is_left(strict):
    def stall(case):
        size, *fields = case
        with Client(strict, receive_buffer=4 * KIB) as client:
            client.send(client.head(f"GET /v1/data/large?format=raw&slice=:{size}", *fields))
            client.status()
            eventually(lambda: not client.is_open_in_service())
            with suppress(ConnectionResetError, ssl.SSLError):
                return len(client.file.read(size)) < size
            return True

    # Some end in the kernel's buffer, some in the transport's, and some are still being made.
    cases = [(n * 512 * KIB, *fields) for n in (1, *range(4, 11), 32) for fields in ([], [CLOSE])]
    assert at_once(stall, cases) == dict.fromkeys(cases, True)


def test_no_state_of_a_connection_lasts_for_ever(strict):
    refused = b"PUT /v1/tensors/a HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n%s\r\n"
    health = b"GET /healthz HTTP/1.1\r\nHost: x\r\n%s\r\n"
    cases = {  # what is sent first, what once that is answered, and what then again and again
        "silence": (b"", b"", b""),
        "a slow head": (b"", b"GET /healthz HTTP/1.1\r\nX: ", b"x"),
        "idle": (health % b"", b"", b""),
        "a blank line": (health % b"", b"\r\n", b""),
        "blank lines": (health % b"", b"", b"\r\n"),
        "never closing": (health % b"Connection: close\r\n", b"", b"x"),
        "refused, then silent": (refused % (MIB, b""), b"x", b""),
        "refused, then finished": (refused % (1, b""), b"x", b""),
        "refused, and going on": (refused % (1 << 40, b""), b"", b"x"),
        "refused to close, and going on": (refused % (MIB, b"Connection: close\r\n"), b"", b"x"),
        "malformed, and going on": (b"not HTTP\r\n\r\n", b"", b"x"),
    }

    def is_ended(case):
        first, then, again = cases[case]
        with Client(strict) as client:
            eventually(client.is_open_in_service)
            if first:
                client.send(first)
                client.reply()
            client.send(then)
            for _ in range(200):
                if not client.is_open_in_service():
                    return True
                with suppress(OSError):
                    client.send(again)
                time.sleep(0.1)
        return False

    assert at_once(is_ended, cases) == dict.fromkeys(cases, True)


@pytest.mark.parametrize("connection", ["keep-alive", "close"])
def test_a_client_that_sends_its_whole_body_first_reads_the_refusal(strict, connection):
    with Client(strict) as client:
        fields = f"Connection: {connection}", f"Content-Length: {48 * MIB}"
        client.send(client.head("PUT /v1/tensors/a?dtype=nonsense", *fields) + bytes(48 * MIB))
        status, body = client.reply()
        assert status == 422 and "not a dtype" in json.loads(body)["detail"]
        if connection == "keep-alive":
            client.send(client.head("GET /healthz"))
            assert client.reply()[0] == 200


def test_refusing_a_body_that_was_kept_back_closes_the_connection(client):
    client.send(client.head("PUT /v1/tensors/a?x=1", "Expect: 100-continue", "Content-Length: 9"))
    status, headers = client.status()
    assert (status, headers.get_all("connection")) == (422, ["close"])
    assert len(client.file.read()) == int(headers["content-length"])


def test_a_malformed_request_is_refused_after_the_reply_before_it(client, store):
    store.put("a", pattern(16 * MIB))
    client.send(client.head("GET /v1/data/a?format=raw"))
    assert client.status()[0] == 200
    client.send(b"not HTTP\r\n\r\n")
    whole = client.file.read(16 * MIB) == pattern(16 * MIB).tobytes()
    assert whole and client.reply()[0] == 400 and client.file.read() == b""


def test_a_malformed_body_gets_one_reply_and_stores_nothing(shared_service, store):
    with Client(shared_service) as client:
        client.send(client.head("PUT /v1/tensors/a?dtype=uint8&shape=1", CHUNKED))
        client.send(b"1\r\nx\r\nnot a chunk\r\n")
        assert client.reply()[0] == 400 and client.file.read() == b""
    with Client(shared_service) as client:
        client.send(client.head("PUT /v1/tensors/a?x=1", CHUNKED))
        assert client.reply()[0] == 422
        client.send(b"not a chunk\r\n")
        assert client.file.read() == b""
    assert store.list() == []


def test_a_long_pipeline_is_answered_in_order_and_in_little_memory(client, store):
    store.put("a", np.arange(1000, dtype="<u2"))
    asked = [client.head(f"GET /v1/data/a?format=raw&slice={n}") for n in range(1000)]
    before = memory_of(client.service.pid, "RssAnon")

    def send():
        with suppress(OSError):
            client.send(b"".join(asked) * 100)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(send)
        try:
            for n in range(300):
                assert client.reply() == (200, n.to_bytes(2, "little"))
            assert memory_of(client.service.pid, "RssAnon") - before < 32 * MIB
        finally:
            client.socket.shutdown(socket.SHUT_RDWR)


def test_leaving_in_the_middle_of_a_pipeline_lets_go(shared_service, store):
    store.put("a", pattern(32 * MIB))
    with Client(shared_service) as client:
        client.send(client.head("GET /v1/data/a") + client.head("GET /healthz"))
        assert client.status()[0] == 200
        store.delete("a")
    eventually(lambda: not store.stats().retired)
    assert "Traceback" not in shared_service.log


def test_a_body_in_chunks_of_one_byte(client, store):
    data = os.urandom(100_000)
    client.send(client.head(f"PUT /v1/tensors/a?dtype=uint8&shape={len(data)}", CHUNKED))
    client.send(chunks(*(data[n : n + 1] for n in range(len(data)))) + client.head("GET /healthz"))
    assert [client.reply()[0], client.reply()[0]] == [201, 200]
    assert store.get("a").numpy().tobytes() == data


def test_a_trailer_is_not_a_header(client, store):
    body = chunks(b"x")[:-2] + b"Authorization: Bearer %s\r\n\r\n" % client.service.token.encode()
    line = b"PUT /v1/tensors/a?dtype=uint8&shape=1 HTTP/1.1"
    client.send(b"%s\r\nHost: x\r\n%s\r\n\r\n%s" % (line, CHUNKED.encode(), body))
    assert client.reply()[0] == 401 and store.list() == []


def test_a_compressed_transfer_is_not_stored_as_it_came(client, store):
    body = gzip.compress(b"abc")
    line = f"PUT /v1/tensors/a?dtype=uint8&shape={len(body)}"
    client.send(client.head(line, "Transfer-Encoding: gzip, chunked") + chunks(body))
    assert client.reply()[0] == 501 and store.list() == []


def test_http_1_0_gets_no_chunks_and_no_100(shared_service, store):
    with Client(shared_service) as client:
        fields = "Expect: 100-continue", "Content-Length: 3"
        client.send(
            client.head("PUT /v1/tensors/a?dtype=uint8", *fields, version="1.0") + b"\1\2\3"
        )
        assert client.reply()[0] == 201
    with Client(shared_service) as client:
        client.send(client.head("GET /v1/data/a?format=json", version="1.0"))
        assert "transfer-encoding" not in client.status()[1]
        assert json.loads(client.file.read())["data"] == [1, 2, 3]


@pytest.mark.parametrize("cause", ["failure", "stop", "kill", "half-close"])
def test_an_http_1_0_reply_that_is_cut_short_ends_in_a_reset(serve, cause):
    service = serve(http=True)
    service.connect().put("a", np.zeros(32 * MIB, "u1"), mutable=True)
    with Client(service, receive_buffer=64 * KIB) as client:
        client.send(client.head("GET /v1/data/a?format=npz", version="1.0"))
        status, headers = client.status()
        assert status == 200 and "content-length" not in headers
        if cause == "failure":
            os.kill(*children(service), signal.SIGKILL)
        elif cause == "half-close":
            client.socket.shutdown(socket.SHUT_WR)
        else:
            service.stop(signal.SIGTERM if cause == "stop" else signal.SIGKILL)
        with pytest.raises(ConnectionResetError):
            client.file.read()


def test_a_long_http_1_0_reply_ends_with_the_connection(strict):
    with Client(strict) as client:
        client.send(client.head("GET /v1/data/small?format=json", version="1.0"))
        assert "content-length" not in client.status()[1]
        assert json.loads(client.file.read())["data"] == pattern(200 * KIB).tolist()


def test_a_whole_http_1_0_reply_outlives_the_service(serve):
    service = serve(http=True)
    service.connect().put("a", pattern(24 * KIB))
    with Client(service, receive_buffer=4 * KIB) as client:
        client.send(client.head("GET /v1/data/a?format=raw", version="1.0"))
        assert client.status()[0] == 200
        service.stop()
        assert client.file.read() == pattern(24 * KIB).tobytes()


def blocks(reply):
    """The fields of each block of an event stream."""
    fields = {}
    for line in reply.iter_lines():
        if line:
            fields.update([line.split(": ", 1)])
        else:
            yield fields
            fields = {}


def first_event(http, last_id, **params):
    with http.stream("GET", "/v1/events", params=params, headers={"Last-Event-ID": last_id}) as r:
        stream = blocks(r)
        assert next(stream)["id"] == last_id  # a block with no id would clear the client's
        return json.loads(next(block["data"] for block in stream if "data" in block))


def test_a_stream_that_is_cut_before_its_first_event_loses_none(http, store):
    with http.stream("GET", "/v1/events") as reply:
        opening = next(blocks(reply))
    assert "data" not in opening
    version = store.put("meanwhile", [1]).version
    event = first_event(http, opening["id"])
    assert event == {"kind": "put", "name": "meanwhile", "version": version}


def test_the_id_of_a_quiet_prefix_keeps_up_with_other_names(http, store):
    with http.stream("GET", "/v1/events", params={"prefix": "quiet/"}) as reply:
        stream = blocks(reply)
        opening = next(stream)
        for _ in range(KEPT + 1):
            store.put("busy", [1])
        with http.stream("GET", "/v1/events") as other:
            latest = next(blocks(other))["id"]
        for _, block in zip(range(100), stream, strict=False):
            assert "data" not in block
            if block["id"] == latest:
                break
    store.put("quiet/a", [1])
    assert first_event(http, block["id"], prefix="quiet/")["name"] == "quiet/a"
    assert first_event(http, opening["id"], prefix="quiet/")["kind"] == "missed"


def test_a_failure_says_that_it_closes_the_connection(serve):
    broken = "from tensorlib import Stats; Stats.to_dict = None"
    code = f"{broken}; from tensorlib_service.cli import main; main()"
    with Client(serve(http=True, command=[sys.executable, "-P", "-c", code])) as client:
        client.send(client.head("GET /v1/stats"))
        status, headers = client.status()
        assert (status, headers["connection"]) == (500, "close")
        assert len(client.file.read()) == int(headers["content-length"])
