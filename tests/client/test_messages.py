"""A channel's message, small or large, and a loan go wherever another value does."""

import pickle

import numpy as np
import pytest
from support import KIB, need, pattern
from support.kinds import KINDS, array_in, as_kind, kind_of

pytestmark = pytest.mark.parametrize("size", [40, 40 * KIB], ids=["small", "large"])


@pytest.fixture
def channel(store):
    channel = store.channel("messages")
    yield channel
    channel.delete()


def through(channel, value):
    with channel.subscribe() as subscription:
        channel.send(value, metadata={"step": 1})
        return subscription.receive(timeout=0)


@pytest.mark.parametrize("kind", KINDS)
def test_a_message_can_be_stored_sent_on_and_pickled(store, channel, size, kind):
    message, queue = through(channel, as_kind(pattern(size), kind)), store.queue("messages")
    queue.put(message)
    store.put("message", message)
    results = [store.get("message"), store.share(message), queue.get(), through(channel, message)]
    results.append(through(channel, {"inside": message})["inside"])
    results.append(unpickled := pickle.loads(pickle.dumps(message)))
    for result in results:
        assert kind_of(result) == kind and np.array_equal(array_in(result), pattern(size))
    assert unpickled.metadata == {"step": 1}
    assert (message.name, message.version) == (None, None) and message.latest() is message


def test_a_message_can_be_saved(store, channel, tmp_path, size):
    message = through(channel, pattern(size))
    store.put("message", message)
    store.save("message", tmp_path / "stored.npy")
    np.save(tmp_path / "direct.npy", message)
    for name in ("stored.npy", "direct.npy"):
        assert np.array_equal(np.load(tmp_path / name), pattern(size))


def test_arrow_and_dlpack_share_a_message_and_a_loan(channel, size):
    need("pyarrow")
    with channel.subscribe() as subscription:
        with channel.loan(size, "uint8") as loaned:
            loaned[:] = pattern(size)
        message = subscription.receive(timeout=0)
    for tensor in (loaned, message):
        for array in (tensor.arrow(copy=False).to_numpy(), np.from_dlpack(tensor)):
            assert np.array_equal(array, pattern(size))
        assert np.shares_memory(tensor.arrow().to_numpy(), tensor.numpy())
