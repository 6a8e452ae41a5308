"""Damage in whatever the header parses gives an error code, and never a fault, a leak or a hang."""

import base64
import json
import mmap
import os
import random
import socket
import struct
import threading
import zlib
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import numpy as np
import pytest
from support import comparable, pattern
from support.c import LOSSLESS, LOSSY, C
from support.links import variety

import tensorlib as tl
from tensorlib._core.manifest import encode_metadata

GRID = np.arange(24, dtype="int16").reshape(4, 6)
EDGES = [0, 1, -1, 2, 63, 64, 65, 2**31, 2**32, 2**62, 2**63 - 1, 2**63, 2**64 - 1, -(2**63)]


def garbled(raw, rng):
    raw = bytearray(raw)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.randrange(len(raw) + 1)
        new = rng.choice(
            [rng.randbytes(1), bytes([rng.randrange(0xC0, 0xE0)]), b"", raw[at - 3 : at]]
        )
        raw[at : at + rng.choice([0, 1, 1, 1, 4])] = new
    return bytes(raw)


def altered(node, rng):
    """With another value at one place, so that it is still MessagePack."""
    if isinstance(node, (list, dict)) and node and rng.random() < 0.93:
        node, key = node.copy(), rng.choice([*(node if type(node) is dict else range(len(node)))])
        node[key] = altered(node[key], rng)
        return node
    return rng.choice([*EDGES, None, True, "", "uint8", b"", [], [node], [node] * 70, {"k": node}])


def damaged(packed, rng):
    if rng.random() < 0.4:
        return garbled(packed, rng)
    return msgspec.msgpack.encode(altered(msgspec.msgpack.decode(packed), rng))


def attempt(outcomes, call, *arguments):
    try:
        result = call(*arguments)
    except (tl.TensorlibError, OSError) as error:
        outcomes[type(error)] += 1
        return None
    outcomes["ok"] += 1
    return result


@pytest.fixture
def twin(store, shm_path):
    """A store of the test's own making, which has the real one's objects and channels."""
    for entry in ("store.json", "objects", "stubs", "channels"):
        (shm_path / entry).symlink_to(Path(store.path, entry))
    (shm_path / "names").mkdir()
    return shm_path


def test_object_files(driver, store, twin):
    rng, outcomes, compared = random.Random(0), Counter(), 0
    store.put("tensor", GRID.T, metadata={"a": 1})
    store.put("bundle", {"a": GRID, "b": {1: [GRID[0], -5, 0.5, "s", None]}, "c": tl.column(["x"])})
    store.link("link", variety(store, rows=8))
    store.link("view", store.get("bundle")["a"][::-1, 1::2])
    files = [Path(store.path, "names", name).read_bytes() for name in store.list()]
    reference = tl.connect(twin, timeout=0)
    with C(driver, twin, timeout=1e-6) as c:
        for _ in range(1500):
            raw = rng.choice(files)
            size, name_size = struct.unpack_from("<IH", raw, 64)
            end = 80 + name_size + size
            head, manifest = bytearray(raw[:80]), raw[end - size : end]
            if rng.random() < 0.85:
                manifest = damaged(manifest, rng)
            struct.pack_into("<IH", head, 64, len(manifest), 1)
            if rng.random() < 0.2:
                head[rng.choice([0, 8, *range(40, 48), *range(64, 70)])] = rng.randrange(256)
            header = head + b"x" + manifest
            struct.pack_into("<I", header, 12, zlib.crc32(header[16:]) ^ (rng.random() < 0.02))
            raw = header + bytes(-len(header) % 64) + raw[(end + 63) & -64 :]
            (twin / "new").write_bytes(
                raw[: rng.randrange(len(raw))] if rng.random() < 0.05 else raw
            )
            (twin / "new").rename(twin / "names/x")
            found = attempt(outcomes, c.read, "x")
            if isinstance(found, np.ndarray):  # then Python reads the same, or is stricter
                with suppress(tl.TensorlibError):
                    assert comparable(found) == comparable(reference.get("x"))
                    compared += 1
    assert outcomes["ok"] > 150 and outcomes[tl.Damaged] > 500 and compared > 30


def test_handles(c, store):
    rng, outcomes = random.Random(1), Counter()
    store.put("x", {"a": GRID, "b": {"c": [GRID[0]]}})
    parts = store.get("x")["a"][::-1, 2:], store.get("x")["b"]
    for _ in range(1500):
        packed = damaged(msgspec.msgpack.encode(rng.choice(parts).handle), rng)
        text = b"tl1." + base64.urlsafe_b64encode(packed).rstrip(b"=")
        if value := attempt(outcomes, c.attach, garbled(text, rng) if rng.random() < 0.1 else text):
            found = c.take(value).value
            assert not isinstance(found, np.ndarray) or np.isin(found, GRID).all()
    assert outcomes["ok"] > 100 and outcomes[tl.InvalidInput] > 500


def test_metadata_is_accepted_only_if_python_reads_it(c, store):
    rng, outcomes, channel = random.Random(2), Counter(), store.channel("metadata")
    seeds = [
        '{"a": [1, -0.5e+3, true, null, {"b": false}], "é": "\\n\\u00e9\\ud83d\\ude00😀"} ',
        '{"n": [1.7976931348623157e308, 17976931348623157e292, 1e-400, 123456789012345678901]}',
        '{"d":' + "[" * 31 + "]" * 31 + "}",
    ]
    ends = c.channel_open("metadata", 0)
    with channel.subscribe() as messages:
        for seed in seeds:
            c.send(ends, GRID, seed)
            assert messages.receive(0).metadata == json.loads(seed)
        for text in [seed.encode() for seed in seeds * 500]:
            text = garbled(text, rng) if rng.random() < 0.3 else text
            at, symbol = rng.randrange(len(text)), rng.choice(b'"\\{}[],:.-+eEud0189 ')
            text = (text[:at] + bytes([symbol]) + text[at + rng.randint(0, 1) :]).partition(b"\0")[
                0
            ]
            if attempt(outcomes, lambda text: c.send(ends, GRID, text) or True, text):
                metadata = messages.receive(0).metadata
                assert metadata == json.loads(text) and encode_metadata(metadata)
    c.channel_close(ends), channel.delete()
    assert outcomes["ok"] > 100 and outcomes[tl.InvalidInput] > 500


@contextmanager
def relay(twin, store, change):
    """Pass requests on to the service, and its replies back as `change` has them; None hangs up."""

    def serve(client):
        with client, socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as service:
            service.connect(f"{store.path}/control.sock")
            with suppress(ConnectionError):
                while request := client.recv(1 << 17):
                    service.send(request)
                    reply, fds, *_ = socket.recv_fds(service, 1 << 17, 4)
                    try:
                        if not (changed := change(reply, fds)):
                            return
                        socket.send_fds(client, [changed[0]], changed[1])
                    finally:
                        for fd in fds:
                            os.close(fd)

    def accept():
        with suppress(OSError):
            while True:
                threading.Thread(target=serve, args=listener.accept()[:1], daemon=True).start()

    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(str(twin / "control.sock"))
        listener.listen()
        threading.Thread(target=accept, daemon=True).start()
        yield
        listener.shutdown(socket.SHUT_RDWR)


def test_a_write_whose_replies_are_lost_takes_effect_once(driver, store, twin):
    rng = random.Random(3)
    with (
        relay(twin, store, lambda *reply: reply if rng.random() < 0.6 else None),
        C(driver, twin) as c,
        store.watch(timeout=0) as events,
    ):
        for number in range(30):
            array = pattern(rng.choice([100, 200_000]), number)
            if number % 2:
                version = c.put(f"x{number}", array, if_absent=True)
            else:
                c.fill(draft := c.create(f"x{number}", array, if_absent=True), array)
                c.seal(draft)
                version = c.take(draft).version
            assert [event.version for event in events] == [version]
            assert np.array_equal(store.get(f"x{number}"), array)


def test_replies(driver, store, twin):
    rng, outcomes = random.Random(4), Counter()

    def change(reply, fds):
        if rng.random() < 0.1:
            fds = rng.sample(fds, rng.randint(0, len(fds)))
        elif rng.random() < 0.25:
            reply = bytes([reply[0] ^ (rng.random() < 0.1)]) + damaged(reply[1:], rng)
        return reply, fds

    with relay(twin, store, change), C(driver, twin) as c:
        for _ in range(60):
            channel = store.channel("replies")
            attempt(outcomes, c.put, "x", pattern(100_000))
            attempt(outcomes, lambda: c.put("x", GRID, if_absent=True))
            if draft := attempt(outcomes, c.create, "x", GRID):
                attempt(outcomes, c.seal, draft)
                c.release(draft)
            if ends := attempt(outcomes, c.channel_open, "replies", 0):
                own = attempt(outcomes, c.subscribe_named, ends, "w", 0) or 0
                attempt(outcomes, c.send, ends, pattern(20_000))
                c.release(attempt(outcomes, c.claim, own, 0) or 0)
                c.subscription_close(own), c.channel_close(ends)
            channel.delete()
    assert outcomes["ok"] > 100 and outcomes[tl.Damaged] > 20


def test_rings(c, store):
    rng, outcomes = random.Random(5), Counter()
    values = pattern(9), pattern(40_000), {"a": GRID, "b": GRID.T}
    for _ in range(60):
        channel, ends = store.channel("nonsense", depth=2), c.channel_open("nonsense", 0)
        own = [
            c.subscribe(ends, LOSSLESS),
            c.subscribe(ends, LOSSY),
            c.subscribe_named(ends, "w", 0),
        ]
        for value in rng.sample(values, 2):
            c.send(ends, value)
        c.release(c.claim(own[2], 0)), c.settle(own[2], False)
        for path in sorted(Path(store.path, "channels").glob(f"{channel._id}.[rc]*")):
            with path.open("r+b") as file:
                words = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint64)
            for at in rng.sample(np.flatnonzero(words[:16000]).tolist(), 4):
                words[at] = rng.choice([*EDGES, int(words[at]) ^ 1 << rng.randrange(64)]) % 2**64
        calls = [(c.receive, each, 0) for each in own] * 2 + [(c.claim, own[2], 0)]
        calls += [(c.send, ends, value) for value in values] + [(c.loan, ends, values[1])]
        calls += [(c.finish, ends), (c.settle, own[2], True), (c.wait_for_subscribers, ends, 1, 0)]
        for call in rng.sample(calls, len(calls)):
            if value := attempt(outcomes, *call):
                c.take(value)
        for each in own:
            c.missed(each), c.subscription_close(each)
        c.channel_close(ends), channel.delete()
    assert outcomes["ok"] > 150 and outcomes[tl.Damaged] > 20
