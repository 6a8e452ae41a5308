"""A hundred scattered rows over HTTP, against a hundred adjacent ones."""

from functools import partial
from itertools import cycle

import numpy as np

from .systems import SYSTEMS
from .timing import MIB, in_turns
from .transfer import client_of

ROWS, REQUESTS = 100, 500


# Each case stores "a", and gives its number of rows and a function for a row's own bytes.


def embeddings(store, width, name="a"):
    array = np.arange(64 * MIB // width * width, dtype=np.int32).reshape(-1, width)
    store.put(name, array)
    return len(array), lambda row: array[row].tobytes()


def linked(store):
    found = embeddings(store, 768, "base")
    store.link("a", store.get("base"))
    return found


def bundle(store):
    count, bytes_of = embeddings(store, 768)
    store.put("a", {"x": store.get("a"), "y": np.arange(count)})
    return count, bytes_of


def table(store, count=1_000_000):
    import tensorlib as tl

    store.put("a", {"id": np.arange(count), "text": tl.column(f"<{i}>" for i in range(count))})
    return count, lambda row: b"<%d>" % row


CASES = {
    "rows of 64 bytes": partial(embeddings, width=16),
    "rows of 3 KiB": partial(embeddings, width=768),
    "rows of 16 KiB": partial(embeddings, width=4096),
    "rows of 3 KiB, through a link": linked,
    "a bundle of two tensors": bundle,
    "a table with a column of strings": table,
}


def compare(client, count, bytes_of):
    """Each request is for other rows, so that none finds them in the processor's cache."""

    def get_next(requests):
        client.get(next(requests))

    random, calls = np.random.default_rng(0), {}
    runs = [range(first, first + ROWS) for first in random.integers(count - ROWS, size=REQUESTS)]
    lists = random.integers(count, size=(REQUESTS, ROWS)).tolist()
    for way, last, queries in (
        ("adjacent", runs[-1], [f"slice={rows.start}:{rows.stop}" for rows in runs]),
        ("scattered", lists[-1], [f"take={','.join(map(str, rows))}" for rows in lists]),
    ):
        requests = [client.request_for(f"/v1/data/a?{query}") for query in queries]
        reply = client.get(requests[-1], keep=True)
        assert all(bytes_of(row) in reply for row in last)
        calls[way] = partial(get_next, cycle(requests))
    return in_turns(least=30, **calls)


def rows(system):
    times = {}
    with SYSTEMS[system](http=True) as ours:
        client = client_of(ours, "/healthz")
        for label, set_up in CASES.items():
            found = compare(client, *set_up(ours.store))
            times |= {f"{label}, {way}": time for way, time in found.items()}
    return times
