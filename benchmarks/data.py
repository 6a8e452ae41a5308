"""Measure columns, tables and whole models.

Each measurement is a process of its own, so that none inherits the memory of another.
"""

import ctypes
import gc
import multiprocessing
import pickle
import re
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path
from time import process_time

import numpy as np

import tensorlib as tl

from .results import Report, duration, parser_for, save
from .systems import Tensorlib
from .timing import MIB, median_of, time_of, timed
from .worker import Worker, require_extension

SMALL = 1000  # rows
TURNS = 20
WORKERS = 8
MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": "AutoModel",
    "distilbert/distilgpt2": "AutoModelForCausalLM",
}
# For each kind of row: its label, and our time at most this many times another's.
KINDS = {
    "path": ("a string", "pyarrow", 1.0),
    "tokens": ("a ragged row", "pyarrow", 1.0),
    "record": ("a record", "Offsets", 0.6),
}
READERS = ("tensorlib", "From Parquet", "pyarrow", "Offsets")
DATASETS = ("tensorlib", "a mapped Arrow file", "lists")
LOADERS = ("`get` and `unpickle`", "`torch.load`, mapped", "`from_pretrained`")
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
    import pyarrow as pa

    columns = {kind: tl.column(make(count)) for kind, make in MAKERS.items()}
    store = tl.connect(path)
    store.put(f"table/{count}", columns)
    del columns["record"]
    store.put(f"dataset/{count}", columns | {"label": labels(count)})
    table = store.get(f"dataset/{count}").table().combine_chunks()
    with pa.ipc.new_file(f"{path}-{count}.arrow", table.schema) as file:
        file.write_table(table)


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


def read_texts(data, offsets, rows):
    for i in rows:
        value = data[offsets[i] : offsets[i + 1]].decode()
    return value


def read_slices(data, offsets, rows):
    for i in rows:
        value = data[offsets[i] : offsets[i + 1]]
    return value


def read_pickles(data, offsets, rows, loads=pickle.loads):
    for i in rows:
        value = loads(data[offsets[i] : offsets[i + 1]])
    return value


def with_offsets(kind, values):
    """The rows end to end in one buffer, as one would pack them by hand."""
    dumps = partial(pickle.dumps, protocol=pickle.HIGHEST_PROTOCOL)
    if kind == "tokens":
        read, parts, data = read_slices, values, np.concatenate(values)
    else:
        read, pack = (read_texts, str.encode) if kind == "path" else (read_pickles, dumps)
        data = b"".join(parts := list(map(pack, values)))
    return partial(read, data, np.cumsum([0, *map(len, parts)]).data)


def row_times(path, count, kind):
    import pyarrow as pa
    import pyarrow.parquet as pq

    store, values = tl.connect(path), list(MAKERS[kind](count))
    array = pa.array(values)
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(pa.table({kind: array}), f"{folder}/rows.parquet")
        store.load("parquet", f"{folder}/rows.parquet")
    readers = {
        "tensorlib": partial(read_column, store.get(f"table/{count}")[kind]),
        "From Parquet": partial(read_column, store.get("parquet")[kind]),
        "pyarrow": partial(read_arrow_list if kind == "tokens" else read_arrow, array),
        "Offsets": with_offsets(kind, values),
    }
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


class ArrowFile:
    """Each process maps the file. It is in tmpfs, so that its pages are counted as the store's."""

    def __init__(self, path):
        import pyarrow as pa

        self.path, self.table = path, pa.ipc.open_file(pa.memory_map(path)).get_batch(0)
        self.paths, self.tokens, self.labels = self.table.columns

    def __reduce__(self):
        return ArrowFile, (self.path,)

    def __len__(self):
        return len(self.table)

    def __getitem__(self, i):
        path, label = self.paths[i].as_py(), self.labels[i].as_py()
        return {"path": path, "tokens": self.tokens[i].values.to_numpy(), "label": label}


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
    elif system == "a mapped Arrow file":
        dataset = ArrowFile(f"{path}-{count}.arrow")
        size = dataset.table.nbytes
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
        torch.save(load(folder), file := f"{folder}/whole.pt")
        mapped = partial(torch.load, file, mmap=True, weights_only=False)
        ways = (lambda: store.get("model").unpickle(), mapped, partial(load, folder))
        makers = dict(zip(LOADERS, ways, strict=True))
        words = torch.tensor([[101, 7592, 2088, 102]])
        first, *others = (make()(words)[0] for make in ways)
        assert all(torch.equal(first, other) for other in others)

        def sample(make):
            kept = []  # so that freeing it is not timed
            gc.collect()
            return timed(lambda: kept.append(make()))

        gc.freeze()  # or each collection would take longer than the sample
        return {key: median_of(partial(sample, make), least=15) for key, make in makers.items()}


def apart(path, job, *arguments):
    print(f"{job.__name__}{list(arguments)}", file=sys.stderr)
    with Worker() as worker:
        return worker.call(job, path, *arguments)


def measure_workers(run, count):
    found = {
        f"{system}, {method}": [run(epoch, rows, system, method) for rows in (SMALL, count)]
        for system in DATASETS
        for method in ("fork", "spawn")
    }
    checksums = {large["checksum"] for _, large in found.values()}
    assert len(checksums) == 1, "the loaders read different rows"
    return found


def report_rows(report, count, found):
    lines = []
    for kind, (label, other, bound) in KINDS.items():
        times = found[kind]
        lines.append([label, *(duration(times[name]) for name in READERS)])
        report.judge(label, times["tensorlib"] / times[other], f"x {other}", bound)
    return [f"One of {count:,} rows", *READERS], lines


def report_get(report, count, found):
    lines = []
    for label, (small, large) in found.items():
        lines.append([label, duration(small), duration(large), f"{large / small:.2f}x"])
        report.judge(label, large / small, "x a small table's", GET_BOUND)
    return ["Work", f"{SMALL:,} rows", f"{count:,} rows", "Ratio"], lines


def report_workers(report, count, found):
    lines = []
    for label, (small, large) in found.items():
        copies = (large["pss"] - small["pss"]) / (large["size"] - small["size"])
        sizes = (f"{each / MIB:,.0f} MiB" for each in (large["size"], small["pss"], large["pss"]))
        lines.append([label, *sizes, f"{copies:.2f}"])
        if label.startswith("tensorlib"):
            report.judge(label, copies, " copies", COPIES_BOUND)
    heads = ["One copy", f"PSS with {SMALL:,} rows", f"PSS with {count:,}", "Copies"]
    return [f"An epoch with {WORKERS} workers", *heads], lines


def report_models(report, count, found):
    lines = []
    for name, times in found.items():
        ours, _, other = (times[loader] for loader in LOADERS)
        lines.append([name, *(duration(times[loader]) for loader in LOADERS)])
        report.judge(name, ours / other, "x from_pretrained", MODEL_BOUND)
    return ["A whole model", *LOADERS], lines


# How each job is measured, and how its figures become a table.
JOBS = {
    "rows": (lambda run, count: {kind: run(row_times, count, kind) for kind in KINDS}, report_rows),
    "get": (lambda run, count: run(get_times, count), report_get),
    "workers": (measure_workers, report_workers),
    "models": (lambda run, _: {name: run(model_times, name) for name in MODELS}, report_models),
}


def report_of(path):
    report = Report(path, "data")
    for name, (_, table_of) in JOBS.items():
        figures = report.figures.get(name)
        report.table(f"data {name}", *(table_of(report, **figures) if figures else ([], [])))
    return report


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    args = parser.parse_args()
    if args.rows < 10 * SMALL:
        parser.error(f"--rows must be at least {10 * SMALL}")
    require_extension()
    with Tensorlib("--capacity", "3GiB") as system:
        run = partial(apart, system.path)
        for count in (SMALL, args.rows) if args.only != ["models"] else ():
            run(put_table, count)
        for name in args.only:
            found = JOBS[name][0](run, args.rows)
            save(args.results, "data", name, {"count": args.rows, "found": found})
    print(report_of(args.results))


if __name__ == "__main__":
    main()
