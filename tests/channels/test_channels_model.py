"""Random operations on a channel, compared with a list; and the ring's format, frozen."""

import struct
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import tensorlib as tl

DEPTH, ATTEMPTS = 3, 2


@dataclass
class Place:
    """A subscription, as an index into the list of what was sent."""

    next: int
    lossy: bool = False
    missed: int = 0
    returned: dict = field(default_factory=dict)  # the attempts so far, by index
    dropped: int = 0


class Machine(RuleBasedStateMachine):
    def __init__(self, store):
        super().__init__()
        self.channel = store.channel("model", DEPTH)
        self.sent, self.held, self.claims = [], [], []
        self.ends = []  # pairs of a subscription and its place
        self.named = None
        for kind in ("lossy", "named"):
            self.subscribe(kind)

    def teardown(self):
        self.channel.delete()

    @rule(kind=st.sampled_from(["lossless", "lossy", "named"]))
    def subscribe(self, kind):
        place = Place(len(self.sent), kind == "lossy")
        if kind == "named":
            self.named = self.named or place
            self.ends.append((self.channel.subscribe("w", max_attempts=ATTEMPTS), self.named))
        else:
            self.ends.append((self.channel.subscribe(lossy=place.lossy), place))

    @precondition(lambda self: self.ends)
    @rule(which=st.integers(0, 9))
    def close(self, which):
        subscription, _ = self.ends.pop(which % len(self.ends))
        subscription.close()
        for claim in [claim for claim in self.claims if claim[0] is subscription]:
            self.claims.remove(claim)
            self.named.returned[claim[2]] = claim[3]

    @precondition(lambda self: self.named and len(self.sent) - self.named.next == DEPTH)
    @rule()
    def unsubscribe(self):
        self.channel.unsubscribe("w")
        self.ends = [end for end in self.ends if end[1] is not self.named]
        self.named, self.claims = None, []

    @rule(sizes=st.lists(st.sampled_from([1, 500, 5000, 6000]), min_size=1), lend=st.booleans())
    def send(self, sizes, lend):
        places = [place for _, place in self.ends if not place.lossy] + [self.named]
        for size in sizes[:DEPTH]:
            value = np.arange(size) + 10_000 * len(self.sent)
            is_full = any(place and len(self.sent) - place.next == DEPTH for place in places)
            try:
                if lend:
                    with self.channel.loan(size, value.dtype, timeout=0) as tensor:
                        tensor[:] = value
                    self.held.append((tensor, value))
                else:
                    self.channel.send(value, timeout=0)
            except tl.QueueFull:
                assert is_full
            else:
                assert not is_full
                self.sent.append(value)

    def expected(self, place, newest):
        """The index of the next message, and its attempts so far."""
        for index in sorted(place.returned):
            if (attempts := place.returned.pop(index)) < ATTEMPTS:
                return index, attempts
            place.dropped += 1
        if place.next == len(self.sent):
            return None, 0
        index = max(place.next, len(self.sent) - (1 if newest else DEPTH))
        place.missed += index - place.next
        place.next = index + 1
        return index, 0

    @precondition(lambda self: self.ends)
    @rule(which=st.integers(0, 9), other_way=st.booleans())
    def receive(self, which, other_way):
        subscription, place = self.ends[which % len(self.ends)]
        newest = other_way and place.lossy
        claim = subscription.claim(0) if other_way and place is self.named else None
        take = claim.__enter__ if claim else lambda: subscription.receive(0, newest=newest)
        # A live worker looks for the claims of closed ones only now and then.
        subscription._receiver._next_probe = 0
        index, attempts = self.expected(place, newest)
        if index is None:
            with pytest.raises(tl.QueueEmpty):
                take()
        else:
            self.held.append((take(), self.sent[index]))
            if claim:
                self.claims.append((subscription, claim, index, attempts + 1))
        assert (subscription.missed, subscription.dropped) == (place.missed, place.dropped)

    @precondition(lambda self: self.claims)
    @rule(which=st.integers(0, 9), fails=st.booleans())
    def settle(self, which, fails):
        _, claim, index, attempts = self.claims.pop(which % len(self.claims))
        claim.__exit__(KeyError if fails else None)
        if fails:
            self.named.returned[index] = attempts

    @invariant()
    def what_is_held_never_changes(self):
        assert all(np.array_equal(message, value) for message, value in self.held)
        del self.held[:-3]


def test_a_channel_agrees_with_a_list(store):
    few = settings(max_examples=15, stateful_step_count=60)
    run_state_machine_as_test(lambda: Machine(store), settings=few)


def test_ring_format_1_is_as_the_manual_gives_it(store):
    """Running programs and stored channels depend on every number here. Never change one."""
    channel = store.channel("frozen", depth=2)
    workers = channel.subscribe("w", max_attempts=5)
    small, large = np.arange(3, dtype="u1"), np.arange(5000)
    channel.send(large)
    channel.send(small)
    channel.finish()

    def read(what, number=0):
        return Path(store.path, "channels", f"{channel._id}.{what}.{number:x}").read_bytes()

    def words(data, offset, count=1):
        return struct.unpack_from(f"<{count}Q", data, offset)

    sender, worker = channel._sender, workers._receiver
    assert sender.locked(read, "ring")[1024:1027] == bytes([1, 0, 0])
    assert worker.locked(read, "ring")[1024:1027] == bytes([0, 0, 2])
    with workers.claim(0):
        ring = read("ring")
        named, worker = words(ring, 1280 + 64, 5), words(ring, 1280 + 128, 2)
        claims = read("claims", named[0])
    assert ring[:8] == b"\x89TLRNG\r\n" and ring[128:135] == b"frozen\0"
    assert words(ring, 8, 5) == (1, 2, 3, 1, 0) and words(ring, 64) == (2,)
    assert words(ring, 1280 + 8) == (1,) and (worker[0] & 0xFF, worker[1]) == (2, 5)
    assert (named[0] & 0xFF, *named[1:]) == (1, 4, 1, 0, 0)
    first, second = 93440, 93440 + 16896
    number, file, size, manifest_size = words(ring, first, 4)
    assert (number, size) == (1, 40_000) and read("message", file)[64:][:size] == large.tobytes()
    assert "int64" in str(msgspec.msgpack.decode(ring[first + 64 :][:manifest_size]))
    *header, manifest_size = words(ring, second, 4)
    assert header == [2, 0, 3] and ring[second + 64 :][:3] == small.tobytes()
    assert "uint8" in str(msgspec.msgpack.decode(ring[second + 67 :][:manifest_size]))
    assert ring[17664:17666] == b"w\0" and words(ring, 17664 + 256, 2) == (5, 0)
    assert (words(ring, 17664 + 320), words(ring, 17664 + 1344)) == (worker[:1], (file,))
    assert words(claims, 0, 5) == (*words(ring, first, 4), 1) and len(claims) >= 128 * 16896
    channel.delete()
