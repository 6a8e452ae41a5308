"""A hundred scattered rows over HTTP against a hundred adjacent ones, as a table."""

import http.client
import json
import statistics
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np

import tensorlib as tl

from .__main__ import duration, machine, print_table
from .systems import Tensorlib
from .timing import MIB, timed

ROWS, TURNS, BOUND = 100, 200, 3


def embeddings(width):
    return np.ones((256 * MIB // 4 // width, width), np.float32)


def table():
    count = 1_000_000
    return {"id": np.arange(count), "text": tl.column(f"row {i}" for i in range(count))}


CASES = {
    "Rows of 64 bytes": partial(embeddings, 16),
    "Rows of 3 KiB": partial(embeddings, 768),
    "Rows of 16 KiB": partial(embeddings, 4096),
    "Rows of 3 KiB, through a link": partial(embeddings, 768),
    "A bundle of two tensors": lambda: {"x": (x := embeddings(768)), "y": np.arange(len(x))},
    "A table with a column of strings": table,
}


def compare(fetch, name, count):
    """Medians. The two take turns, each time with other rows, and their replies are of one size."""
    random, times = np.random.default_rng(0), []
    for _ in range(TURNS):
        first, rows = random.integers(count - ROWS), random.integers(0, count, ROWS)
        queries = f"slice={first}:{first + ROWS}", f"take={','.join(map(str, rows))}"
        times.append([timed(partial(fetch, f"/v1/data/{name}?{query}")) for query in queries])
    return map(statistics.median, zip(*times, strict=True))


def main():
    print(f"{machine()}\n")
    with Tensorlib("--capacity", "1GiB", http=True) as system:
        store, lines = tl.connect(system.path), []
        address = urlsplit(json.loads(Path(system.path, "store.json").read_text())["url"])
        headers = {"Authorization": f"Bearer {Path(system.path, 'token').read_text()}"}
        connection = http.client.HTTPConnection(address.hostname, address.port)

        def fetch(target):
            connection.request("GET", target, headers=headers)
            reply = connection.getresponse()
            assert reply.read() and reply.status == 200

        for label, make in CASES.items():
            value, name = make(), "link" if "link" in label else "rows"
            store.put("rows", value)
            if name == "link":
                store.link(name, store.get("rows"))
            count = len(next(iter(value.values())) if isinstance(value, dict) else value)
            connection.close()  # the service ends one that was idle for long
            adjacent, scattered = compare(fetch, name, count)
            ratio = f"{scattered / adjacent:.2f}x" + ", missed" * (scattered > BOUND * adjacent)
            lines.append([label, duration(adjacent), duration(scattered), ratio])
            store.delete(name)
    print_table([f"{ROWS} rows over HTTP", "Adjacent", "Scattered", "Ratio"], lines)


if __name__ == "__main__":
    main()
