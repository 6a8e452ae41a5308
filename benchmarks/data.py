"""Measure columns, tables and whole models, and print tables of docs/reference/performance.md.

Each measurement is a process of its own, so that none inherits the memory of another.
"""

import argparse
import ctypes
import gc
import json
import multiprocessing
import os
import pickle
import re
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from time import process_time

import numpy as np

import tensorlib as tl

from .__main__ import duration, machine, print_table
from .systems import Tensorlib
from .timing import MIB, median_of, time_of, timed

SMALL = 1000  # rows
TURNS = 20
WORKERS = 8
MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": "AutoModel",
    "distilbert/distilgpt2": "AutoModelForCausalLM",
}
# For each kind of row: its label, the other's, and our time at most this many times the other's.
KINDS = {
    "path": ("a string", "pyarrow", 1.0),
    "tokens": ("a ragged row", "pyarrow", 1.0),
    "record": ("a record", "pickle with offsets", 0.6),
}
GET_BOUND, COPIES_BOUND, MODEL_BOUND = 2, 1.1, 0.1


def paths(count):
    return (f"/data/train/n{i * 7919 % 1000:08d}/image_{i}.jpg" for i in range(count))


def tokens(count):
    random = np.random.default_rng(0)
    words = random.integers(0, 50_000, 1 << 16, np.int32)
    starts, lengths = random.integers(0, 65_000, count), random.integers(8, 65, count)
    return (words[start : start + n].copy() for start, n in zip(starts, lengths, strict=True))


def labels(count):
    return np.arange(count) % 1000


def records(count):
    """What a dataset for object detection says of one object."""
    for i in range(count):
        yield {
            "id": i,
            "file": f"{i:012d}.jpg",
            "width": 640,
            "height": 400 + i % 200,
            "category": f"class {i % 80}",
            "box": [i % 600 / 3, i % 400 / 3, 20.5 + i % 90, 30.5 + i % 70],
            "crowd": not i % 50,
        }


MAKERS = {"path": paths, "tokens": tokens, "record": records}


def put_table(path, count):
    columns = {kind: tl.column(make(count)) for kind, make in MAKERS.items()}
    store = tl.connect(path)
    store.put(f"table/{count}", columns)
    del columns["record"]
    store.put(f"dataset/{count}", columns | {"label": labels(count)})


# Each loop has its read written out, so that no system pays for a call that it does not need.


def read_column(column, rows):
    for i in rows:
        value = column[i]
    return value


def read_arrow(array, rows):
    for i in rows:
        value = array[i].as_py()
    return value


def read_arrow_list(array, rows):
    for i in rows:
        value = array[i].values.to_numpy()
    return value


def read_pickles(data, offsets, rows, loads=pickle.loads):
    for i in rows:
        value = loads(data[offsets[i] : offsets[i + 1]])
    return value


def row_times(path, count, kind):
    import pyarrow as pa
    import pyarrow.parquet as pq

    store, values = tl.connect(path), list(MAKERS[kind](count))
    array = pa.array(values)
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(pa.table({kind: array}), f"{folder}/rows.parquet")
        store.load("parquet", f"{folder}/rows.parquet")
    readers = {
        "column": partial(read_column, store.get(f"table/{count}")[kind]),
        "parquet": partial(read_column, store.get("parquet")[kind]),
        "other": partial(read_arrow_list if kind == "tokens" else read_arrow, array),
    }
    if kind == "record":
        pickles = [pickle.dumps(value, pickle.HIGHEST_PROTOCOL) for value in values]
        offsets = np.cumsum([0, *map(len, pickles)]).data
        readers["other"] = partial(read_pickles, b"".join(pickles), offsets)
        del pickles
    # This also touches every page, so no system meets a page fault later.
    for i in range(0, count, 16):
        for read in readers.values():
            found = read([i])
            assert type(found) is type(values[i]) and comparable(found) == comparable(values[i])
    del values
    times = {name: [] for name in readers}
    for turn in np.array_split(np.random.default_rng(1).permutation(count), TURNS):
        rows = turn.tolist()
        for name, read in readers.items():
            began = process_time()
            read(rows)
            times[name].append((process_time() - began) / len(rows))
    return {name: statistics.median(each) for name, each in times.items()}


def comparable(value):
    return (value.dtype, value.tobytes()) if isinstance(value, np.ndarray) else value


def get_times(path, count):
    store = tl.connect(path)
    works = {
        "`get` of the table": store.get,
        "`get`, and read its last row": lambda name: store.get(name).rows[-1],
    }
    return {
        label: [time_of(partial(work, f"table/{rows}")) for rows in (SMALL, count)]
        for label, work in works.items()
    }


class Lists:
    """A dataset as it is usually written."""

    def __init__(self, count):
        self.paths, self.tokens = list(paths(count)), list(tokens(count))
        self.labels = labels(count).tolist()

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, i):
        return {"path": self.paths[i], "tokens": self.tokens[i], "label": self.labels[i]}


def checksum(batch):
    words = np.concatenate([row["tokens"] for row in batch]).sum()
    return int(words) + sum(len(row["path"]) + int(row["label"]) for row in batch)


def pss(*pids):
    """Without the pages of libraries, whose shares depend on what else the machine runs."""
    text = "".join(Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    return 1024 * sum(map(int, re.findall(r"^Pss_(?:Anon|Shmem): +(\d+)", text, re.M)))


def epoch(path, count, system, method):
    from torch.utils.data import DataLoader

    before = pss("self")
    if system == "tensorlib":
        table = tl.connect(path).get(f"dataset/{count}")
        dataset, size = table.rows, table.nbytes
    else:
        dataset = Lists(count)
        size = pss("self") - before
    loader = DataLoader(
        dataset,
        batch_size=100,
        shuffle=True,
        num_workers=WORKERS,
        collate_fn=checksum,
        multiprocessing_context=method,
        persistent_workers=True,
    )
    total = sum(loader)
    ctypes.CDLL(None).malloc_trim(0)  # torch's list of shuffled numbers is free by now
    workers = [worker.pid for worker in multiprocessing.active_children()]
    assert len(workers) == WORKERS
    return {"size": size, "pss": pss("self", *workers), "checksum": total}


def model_times(path, name):
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    load, store = getattr(transformers, MODELS[name]).from_pretrained, tl.connect(path)
    with tempfile.TemporaryDirectory() as folder:
        load(name).save_pretrained(folder)  # a folder spares it the network and the hub's cache
        store.put("model", tl.pickled(load(folder)))
        makers = {"ours": lambda: store.get("model").unpickle(), "other": partial(load, folder)}
        words = torch.tensor([[101, 7592, 2088, 102]])
        assert torch.equal(*(make()(words)[0] for make in makers.values()))

        def sample(make):
            kept = []  # so that freeing it is not timed
            gc.collect()
            return timed(lambda: kept.append(make()))

        gc.freeze()  # or each collection would take longer than the sample
        return {key: median_of(partial(sample, make), least=15) for key, make in makers.items()}


def apart(path, job, *arguments):
    """Call a function of this module in a new process."""
    print(f"{job.__name__}{list(arguments)}", file=sys.stderr)
    code = (
        f"import json, benchmarks.data as d; print(json.dumps(d.{job.__name__}{path, *arguments}))"
    )
    settings = {key: value for key, value in os.environ.items() if not key.startswith("TENSORLIB_")}
    command = [sys.executable, "-W", "ignore", "-c", code]
    output = subprocess.check_output(command, cwd=Path(__file__).parent.parent, env=settings)
    return json.loads(output.splitlines()[-1])


def report_rows(run, count):
    lines = []
    for kind, (label, other, bound) in KINDS.items():
        times = run(row_times, count, kind)
        ratio, loaded = (times[name] / times["other"] for name in ("column", "parquet"))
        cells = [duration(times["column"]), duration(times["other"]), f"{ratio:.2f}x {other}"]
        lines.append([label, *cells, f"{duration(times['parquet'])}, {loaded:.2f}x"])
        if ratio > bound:
            yield f"{label}: {ratio:.2f}x {other}, against at most {bound}x"
    print_table(
        [f"One of {count:,} rows", "tensorlib", "The other", "Ratio", "From Parquet"], lines
    )


def report_get(run, count):
    lines = []
    for label, (small, large) in run(get_times, count).items():
        lines.append([label, duration(small), duration(large), f"{large / small:.2f}x"])
        if large / small > GET_BOUND:
            yield f"{label}: {large / small:.2f}x a small table's, against at most {GET_BOUND}x"
    print_table(["Work", f"{SMALL:,} rows", f"{count:,} rows", "Ratio"], lines)


def report_workers(run, count):
    lines, checksums = [], set()
    for system in ("tensorlib", "lists"):
        for method in ("fork", "spawn"):
            small, large = (run(epoch, rows, system, method) for rows in (SMALL, count))
            checksums.add(large["checksum"])
            copies = (large["pss"] - small["pss"]) / (large["size"] - small["size"])
            sizes = (
                f"{each / MIB:,.0f} MiB" for each in (large["size"], small["pss"], large["pss"])
            )
            lines.append([f"{system}, {method}", *sizes, f"{copies:.2f}"])
            if system == "tensorlib" and copies >= COPIES_BOUND:
                yield f"workers under {method}: {copies:.2f} copies, against under {COPIES_BOUND}"
    assert len(checksums) == 1, "the loaders read different rows"
    heads = ["One copy", f"PSS with {SMALL:,} rows", f"PSS with {count:,}", "Copies"]
    print_table([f"An epoch with {WORKERS} workers", *heads], lines)


def report_models(run, count):
    lines = []
    for name in MODELS:
        times = run(model_times, name)
        ratio = times["ours"] / times["other"]
        lines.append([name, duration(times["ours"]), duration(times["other"]), f"{ratio:.2f}x"])
        if ratio > MODEL_BOUND:
            yield f"{name}: {ratio:.2f}x from_pretrained, against at most {MODEL_BOUND}x"
    print_table(["A whole model", "`get` and `unpickle`", "`from_pretrained`", "Ratio"], lines)


# Each prints its table, and yields the targets that it missed.
REPORTS = {
    "rows": report_rows,
    "get": report_get,
    "workers": report_workers,
    "models": report_models,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--only", nargs="+", choices=REPORTS, default=list(REPORTS))
    args = parser.parse_args()
    if args.rows < 10 * SMALL:
        parser.error(f"--rows must be at least {10 * SMALL}")
    print(f"{machine()}\n")
    with Tensorlib("--capacity", "3GiB") as system:
        run = partial(apart, system.path)
        for count in (SMALL, args.rows) if args.only != ["models"] else ():
            run(put_table, count)
        misses = [miss for name in args.only for miss in REPORTS[name](run, args.rows)]
    for miss in misses:
        print(f"Target missed: {miss}.")


if __name__ == "__main__":
    main()
