"""Our own parsers, fed mutations of good input: only our own errors may come out."""

import base64
import os
from contextlib import suppress

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Service

import tensorlib as tl
from tensorlib._client import connection as link
from tensorlib._core import nodes, objectfile, protocol
from tensorlib._core.directory import Directory
from tensorlib._core.fill import inline_body
from tensorlib._core.handle import parse_handle
from tensorlib._core.manifest import decode_metadata
from tensorlib._ingest import plan
from tensorlib._stored import Stored
from tensorlib_service.control.operations import TABLE
from tensorlib_service.peers import receiving

PAYLOAD = plan({"w": np.ones((2, 3), order="F"), "n": [1, 2.0, {"e": np.ones(0)}]}, {"k": 1})

NEW_KINDS = {
    "text": tl.column(["a", None, "bc"]),
    "codes": np.array(["x", "yz", ""]),
    "in": [tl.pickled(np.arange(3))],
}

numbers = st.integers(-3, 300) | st.sampled_from(
    [2**31, 2**62, 2**63 - 1, 2**63, 2**64 - 1, -(2**63)]
)
packable = st.recursive(
    numbers
    | st.none()
    | st.booleans()
    | st.floats()
    | st.text(max_size=5)
    | st.binary(max_size=17),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.dictionaries(st.text(max_size=2) | numbers, inner, max_size=2)
    ),
    max_leaves=6,
)


@st.composite
def changed_bytes(draw, good):
    data = bytearray(good)
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(data)))
        data[at : at + draw(st.integers(0, 2))] = draw(st.binary(max_size=2))
    return bytes(data)


@st.composite
def changed_value(draw, good):
    """The same nested lists and dicts, with one part replaced."""
    if isinstance(good, msgspec.msgpack.Ext) and good.code > 1 and draw(st.integers(0, 7)):
        return msgspec.msgpack.Ext(good.code, draw(changed(good.data)))
    if not isinstance(good, list | dict) or not good or not draw(st.integers(0, 7)):
        return draw(packable)
    key = draw(st.sampled_from(list(good) if isinstance(good, dict) else range(len(good))))
    other = good.copy()
    other[key] = draw(changed_value(good[key]))
    return other


def changed(packed):
    return changed_bytes(packed) | changed_value(msgspec.msgpack.decode(packed)).map(
        protocol.encode
    )


@settings(max_examples=1000)
@given(st.text("0123456789:,.-+ []()None", max_size=14) | st.text(max_size=8))
def test_slice_text(text):
    with suppress(tl.InvalidInput):
        assert all(
            part is None or part is ... or type(part) in (int, slice)
            for part in tl.parse_index(text)
        )


def test_handles(store):
    store.put("a", {"x": np.arange(12).reshape(3, 4), "d": {"y": np.arange(3)}})
    store.put("b", NEW_KINDS)
    tensors, others = store.get("a"), store.get("b")
    parts = tensors["x"][1:, ::-2], others["text"][::-2], others["codes"][1:], others["in"][0]

    def texts(good):
        encoded = changed(protocol.encode(good)).map(base64_handle)
        return encoded | changed_bytes(str(good).encode()).map(lambda b: b.decode("latin-1"))

    @settings(max_examples=800)
    @given(st.one_of([texts(part.handle) for part in (parts[0], *parts)]))
    def check(text):
        with suppress(tl.TensorlibError):
            assert parse_handle(str(parse_handle(text))) == parse_handle(text)
            found = tl.attach(text)
            if isinstance(found, tl.Tensor) and found.size < 1000:
                values = set(found.numpy().flat)
                assert found.name == "b" or values <= set(range(12))
            if isinstance(found, tl.Column):
                assert set(found) == set(found.tolist()) <= {"a", None, "bc", "x", "yz", ""}

    check()


def base64_handle(packed):
    return "tl1." + base64.urlsafe_b64encode(packed).decode().rstrip("=")


@settings(max_examples=1000)
@given(st.data())
def test_object_headers(data):
    header = objectfile.Header("0" * 32, 1, b"a", PAYLOAD.manifest, PAYLOAD.data_size, 0.0)
    if data.draw(st.integers(0, 3)):  # with a right checksum, to get past it
        header.manifest = data.draw(changed(PAYLOAD.manifest))
        packed = header.pack()
    else:
        packed = data.draw(changed_bytes(header.pack()))
    fd = os.memfd_create("object")
    try:
        size = os.write(fd, packed.ljust(header.data_start + header.data_size, b"\0"))
        with suppress(tl.TensorlibError):
            if found := objectfile.read_header(fd, size):
                stored = Stored(Directory("/nonexistent"), fd, found, size)
                value = stored.root()
                assert repr(value)
                value.numpy(copy=True)
                assert isinstance(decode_metadata(stored.manifest.metadata), dict)
    finally:
        os.close(fd)


@pytest.mark.parametrize("part", ["manifest", "data"])
def test_the_new_kinds_as_another_node_might_send_them(part):
    """Whatever passes the receiver's checks can be read, without leaving the object's bytes."""
    payload = plan({**NEW_KINDS, "rows": tl.column([np.arange(2), np.arange(3)])})
    good = inline_body(payload, 0)[-payload.data_size :]
    outcomes = set()

    @st.composite
    def overwritten(draw):
        at, new = (
            draw(st.sampled_from(np.flatnonzero(list(good)).tolist())),
            draw(st.binary(min_size=1, max_size=3)),
        )
        return (good[:at] + new + good[at + len(new) :])[: len(good)]

    @settings(max_examples=300)
    @given(changed(payload.manifest) if part == "manifest" else overwritten())
    def check(bad):
        manifest, data = (bad, good) if part == "manifest" else (payload.manifest, bad)
        header = objectfile.Header("0" * 32, 1, b"", manifest, len(data), 0.0, format=2)
        with open(os.memfd_create("object"), "wb", buffering=0) as file:
            size = file.write(header.pack().ljust(header.data_start, b"\0") + data)
            try:
                receiving.check_data(file.fileno())
            except tl.TensorlibError:
                outcomes.add("refused")
                return
            stored = Stored(Directory("/nonexistent"), file.fileno(), header, size)
            for node in nodes.root(stored.manifest).members():
                value = stored.value(node)
                assert repr(value) and value.nbytes <= len(data)
                if isinstance(value, tl.Column):
                    assert len(list(value)) == len(value.tolist()) == len(value)
            outcomes.add("read")

    check()
    assert outcomes == {"refused", "read"}


class Unknown(protocol.Request[object], tag=255):
    """Stands for a changed request, whose reply may have any type."""


def test_control_messages():
    with Service("--capacity", "16MiB") as service:
        store = service.connect()
        oid, token, p = store.put("kept", 7).id, bytes(range(16)), protocol
        sizes = len(PAYLOAD.manifest), PAYLOAD.data_size
        draft = store.create("a", 5, "uint8")
        channel, doomed = (store.channel(name)._id for name in ("c", "d"))
        reinstate = p.Reinstate(p.Target("a"), "a", 9, 1.0, 0.0, 1, *sizes, inline_body(PAYLOAD, 1))
        good = [
            p.Put(token, p.Target("a", ttl=9), *sizes, inline_body(PAYLOAD, 1)),
            p.Put(token, p.Target(queue="q", timeout=0), *sizes, inline_body(PAYLOAD, 0)),
            p.Create(token, p.Target("a"), *sizes),
            p.Seal(token, p.Target("b"), draft.tensor.handle.id),
            p.Delete(token, "a"),
            p.Events("", "0-0", 0),
            p.List("", ""),
            p.OpenQueue("other", 5),
            p.Take(token, "q", 0),
            p.DeleteQueue("q"),
            p.Confirm(token),
            p.PutBack(token, "q"),
            p.Join(channel, "lossless", 1),
            p.Join(channel, "worker", 1, "w", 2),
            p.Listen(channel, 1),
            p.MessageFile(channel, 100_000),
            p.DeleteChannel(token, doomed, "w"),
            *(kind("c", 8) for kind in (p.OpenChannel, p.FindChannel)),
            p.Fetch(str(store.get("kept").handle), (0, 2), True),
            p.Pull(token, p.Target("a"), "http://127.0.0.1:1", "a"),
            *(kind(oid) for kind in (p.Abort, p.OpenWritable, p.OpenDraft, p.Restore, p.IsHeld)),
            *(kind(oid, token) for kind in (p.Pin, p.Unpin)),
            p.Update(token, "a", "b", True, None, 9, b'{"k":1}'),
            p.LinkPart(token, p.Target("a"), "kept", None, "..."),
            p.GetUsage(5),
            *(kind("k") for kind in (p.GetTotals, p.Capture)),
            *(kind("", "a") for kind in (p.ListSized, p.ListQueues, p.ListChannels)),
            p.NextCaptured(),
            p.OpenCaptured(oid),
            p.Existing(["kept", "none"]),
            reinstate,
            p.ReinstateEach([reinstate] * 2),
            p.Inherit(oid),
            *(kind("kept", 0) for kind in (p.Wait, p.Lock)),
        ]
        assert {type(request) for request in good} == set(TABLE) - {p.Stop, p.GetStats}
        stop = p.encode(p.Stop())[1:2]

        @settings(max_examples=1500)
        @given(st.sampled_from([p.encode(request) for request in good]).flatmap(changed))
        def check(message):
            if message[1:2] == stop:
                return
            connection = link.Connection(service.path)
            connection.socket.settimeout(0.2)  # some of them rightly wait
            connection.socket.send(p.VERSION + message)
            connection._sent = Unknown
            try:
                connection.receive()
            except tl.TensorlibError as error:
                assert not isinstance(error, tl.ServiceUnavailable), service.log
            except link.Lost:
                assert service.process.poll() is None
            connection.close()

        check()
        assert store.get("kept").item() == 7
        assert "Traceback" not in service.log
