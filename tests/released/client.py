"""A program that uses only what release 1 has: python released_client.py STORE OTHER_PYTHONPATH.

It prints where its tensorlib is, and "restart" when the service should be killed and started.
"""

import asyncio
import os
import pickle
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorlib as tl

print(tl.__file__, flush=True)
store = tl.connect(sys.argv[1], timeout=60)
threads = ThreadPoolExecutor()
small, large = np.arange(12.0).reshape(3, 4), np.arange(3 << 20, dtype="int32")


def in_the_other_release(code, value):
    """Run code on a pickled ``value`` in a client of the service's own release."""
    source = f"""
import pickle, sys, numpy as np, tensorlib as tl
store, value = tl.connect(sys.argv[1]), pickle.load(sys.stdin.buffer)
{textwrap.dedent(code)}
pickle.dump(value, sys.stdout.buffer)"""
    command = [sys.executable, "-P", "-c", source, store.path]
    env = os.environ | {"PYTHONPATH": sys.argv[2]}
    return pickle.loads(subprocess.check_output(command, input=pickle.dumps(value), env=env))


def puts():
    for name, array in (("small", small), ("large", large), ("columns", small.T)):
        first = store.put(name, array + 1, metadata={"k": 1}, ttl=1e6)
        with pytest.raises(tl.AlreadyExists):
            store.put(name, array, replace=False)
        second = store.put(name, array, if_version=first.version)
        with pytest.raises(tl.VersionConflict):
            store.delete(name, if_version=first.version)
        assert np.array_equal(store.get(name), array)
        assert np.array_equal(tl.attach(str(second)), array)
        assert store.info(name).version == second.version > first.version
    store.put("bundle", {"w": small, "more": [large, None]}, evictable=True)
    assert np.array_equal(store.get("bundle")["more"][0], large)
    store.put("counter", np.zeros(2), mutable=True)
    store.get("counter", writable=True)[0] = 3
    assert store.get("counter").tolist() == [3, 0]
    store.delete("columns")
    assert store.list() == ["bundle", "counter", "large", "small"]
    assert store.stats().objects == 4
    with pytest.raises(tl.StoreFull):
        store.create("vast", 1 << 30, "uint8")


def drafts():
    with store.create("draft", large.shape, "int32") as out:
        out.numpy()[:] = large
    assert np.array_equal(store.get("draft"), large)
    store.create("aborted", 3, "uint8").abort()
    assert "aborted" not in store


def loading():
    for array in (small, large):
        store.delete("lazy", missing_ok=True)
        assert np.array_equal(store.get_or_put("lazy", array.copy), array)
        assert np.array_equal(store.get_or_put("lazy", pytest.fail), array)


def queues():
    queue = store.queue("jobs", maxsize=2)
    with pytest.raises(tl.QueueEmpty):
        queue.get(timeout=0.01)
    for array in (small, large):
        queue.put(array, metadata={"size": array.size})
    for array in (small, large):
        with pytest.raises(tl.QueueFull):
            queue.put(array, timeout=0.01)
    waiting = threads.submit(queue.put, large + 1)
    for array in (small, large, large + 1):
        assert np.array_equal(queue.get(timeout=60), array)
    waiting.result()
    queue.put(1)
    queue.delete()
    assert queue.qsize() == 0


def waits():
    with store.watch("seen/", timeout=60) as watch:
        waiting = threads.submit(store.get, "seen/a", timeout=60)
        version = store.put("seen/a", 1).version
        assert waiting.result().item() == 1
        store.delete("seen/a")
        assert [next(watch), next(watch).kind] == [tl.Event("put", "seen/a", version), "delete"]
    with pytest.raises(tl.NotFound):
        asyncio.run(store.get_async("seen/b", timeout=0.01))


def pickles():
    draft = store.create("joint", 2, "int64")
    store.queue("jobs").put(large)
    sent = store.get("small")[1], store.get("bundle"), store.share(large), draft.tensor[1:]
    plain = tl.connect(store.path)
    sent += plain, plain.queue("jobs")
    theirs, shared = in_the_other_release(
        """
        row, bundle, shared, half, store, jobs = value
        half[0] = int(row[1].item() + bundle["w"][0, 2].item()) + shared[-1].item()
        store.put("theirs", {"item": jobs.get(timeout=0)})
        value = store.get("theirs"), store.share(shared[:3])
        """,
        sent,
    )
    draft.seal()
    assert store.get("joint").tolist() == [0, 5 + 2 + large[-1]]
    assert np.array_equal(theirs["item"], large)
    assert shared.tolist() == [0, 1, 2]
    copy, queue = pickle.loads(pickle.dumps((store, store.queue("jobs"))))
    queue.put(copy.get("small"))
    assert np.array_equal(queue.get(), small)


def a_restart():
    held, shared, queue = store.get("large"), store.share(small), store.queue("jobs")
    queue.put(1)
    queue.put(2)
    assert queue.get().item() == 1
    watch = store.watch("seen/", timeout=60)
    waiting = threads.submit(store.get, "seen/after", timeout=60)
    print("restart", flush=True)
    sys.stdin.readline()
    assert next(watch).kind == "missed"
    assert store.put("seen/after", large).version > held.version
    assert np.array_equal(waiting.result(), large)
    assert (queue.get(timeout=0).item(), queue.qsize()) == (2, 0)
    assert np.array_equal(pickle.loads(pickle.dumps(shared)), small)
    store.put("large", large + 1)
    assert np.array_equal(held, large)
    assert np.array_equal(held.latest(), large + 1)


for calls in (puts, drafts, loading, queues, waits, pickles, a_restart):
    calls()
queues()
print("done")
