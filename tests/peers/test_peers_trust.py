"""Whom a service contacts, who gets its token, and what it believes of a reply."""

import shutil
import subprocess
import zlib

import msgspec
import numpy as np
import pytest
from support import unavailable
from support.peers import BIG, LOOPBACK, SECRET, Relay, altered, kept, node

import tensorlib as tl
from tensorlib._core.manifest import Entry, Manifest
from tensorlib_service.peers import frame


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


def framed(manifest=None, **changes):
    head = frame.Head("ab" * 16, 5, b"t", 4)._replace(**changes)
    packed = msgspec.msgpack.encode(manifest or Manifest([Entry("uint8", (4,), 0)]))
    data = b"\1\2\3\4"
    checksum = zlib.crc32(data).to_bytes(4, "little")
    return reply(b"".join([*frame.encode_head(head, packed)[0], data, checksum]))


NOT_FOUND = b'{"type": "urn:tensorlib:NotFound", "detail": "\\u001b[2J"}'


@pytest.mark.parametrize(
    ("sent", "error", "message"),
    [
        (b"SSH-2.0\x1b[2J\r\n", tl.ServiceUnavailable, "was cut"),
        (reply(b"<html>" * 20), tl.Damaged, "not a tensorlib object"),
        (reply(b"<html>", 404), tl.ServiceUnavailable, "status 404"),
        (reply(NOT_FOUND, 404), tl.NotFound, r"\\x1b"),
        (framed().replace(b"\r\n\1\0", b"\r\n\3\0"), tl.Damaged, "later release"),
        (framed().replace(b"uint8", b"uint9"), tl.Damaged, "header fails its checksum"),
        (framed(id="cd" * 16), tl.Damaged, "not what the handle names"),
        (framed(version=6), tl.Damaged, "not what the handle names"),
        (framed(is_view=True), tl.Damaged, "not what the handle names"),
        (framed(name=b"../\xff"), tl.Damaged, "the name"),
        (framed(name=b"x" * 201), tl.Damaged, "past the limits"),
        (framed(manifest=Manifest([Entry("uint8", (5,), 0)])), tl.Damaged, "does not fit"),
        (framed(manifest=Manifest([], {}, b"[")), tl.Damaged, "metadata"),
        (framed(manifest=Manifest([], {}, b"[" * 100_000)), tl.Damaged, "metadata"),
        (
            framed(manifest=Manifest([], {"k": "x" * 100_000}), data_size=64),
            tl.ServiceUnavailable,
            "was cut",
        ),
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
