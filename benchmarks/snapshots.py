"""Restoring a snapshot into a new store, against reading its files into new memory."""

import os
import re
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa

from .results import Report, duration, parser_for, save
from .systems import Tensorlib
from .timing import KIB, MIB, cores, data, timed

TARGET = 2
PIECE = 4 * MIB
PLACES = "from the disk", "from the page cache"


def tensors(count, nbytes):
    def fill(store):
        array = data(nbytes)
        for i in range(count):
            store.put(f"n/{i}", array)

    return fill


def table(store):
    text = pa.array([f"row {i:060}" for i in range(100_000)])
    store.put("table", pa.table({"text": pa.chunked_array([text] * 80)}))


CASES = {
    "4 tensors of 256 MiB": tensors(4, 256 * MIB),
    "128 tensors of 4 MiB": tensors(128, 4 * MIB),
    "a table with 520 MiB of text": table,
    "1,000 tensors of 256 KiB": tensors(1000, 256 * KIB),
    "20,000 tensors of 4 KiB": tensors(20_000, 4 * KIB),
}


def read(files, threads):
    """Every file into an array of its own. NumPy asks for huge pages, as the store does."""
    arrays = {os.open(file, os.O_RDONLY): np.empty(file.stat().st_size, "uint8") for file in files}
    pieces = [
        (fd, [array[at : at + PIECE]], at)
        for fd, array in arrays.items()
        for at in range(0, len(array), PIECE)
    ]
    with ThreadPoolExecutor(threads) as pool:
        count = sum(pool.map(lambda piece: os.preadv(*piece), pieces))
    assert count == sum(map(len, arrays.values()))
    for fd in arrays:
        os.close(fd)
    return arrays


def prepare(files, place):
    if place == PLACES[1]:
        read(files, 1)
    else:
        for file in files:
            with open(file, "rb") as opened:
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    # A virtual machine hands idle memory back to its host, and then takes thirty times as long
    # to touch it. So each side starts with memory that was freed just now.
    np.ones(2 * sum(file.stat().st_size for file in files) + 256 * MIB, "uint8")


def one_round(folder, place, names):
    files, times, kept = list(Path(folder).glob("*.tldata")), {}, []
    with Tensorlib() as system:
        for way, threads in (("one thread", 1), ("all cores", cores())):
            prepare(files, place)
            times[way] = timed(lambda threads=threads: kept.append(read(files, threads)))
            kept.clear()  # freeing is timed on neither side
        store = system.store
        prepare(files, place)
        times["restore"] = timed(lambda: store.restore(folder))
        assert store.stats().objects == names
    return times


def measure(fill, disk, rounds):
    with tempfile.TemporaryDirectory(dir=disk) as folder:
        with Tensorlib() as system:
            fill(system.store)
            names = system.store.snapshot(folder).names
        figures = {}
        for place in PLACES:
            found = [one_round(folder, place, names) for _ in range(rounds)]
            figures[place] = {way: statistics.median(t[way] for t in found) for way in found[0]}
    return figures


def report_of(path):
    report, lines = Report(path, "snapshots"), []
    for place in PLACES:
        for label in filter(report.figures.__contains__, CASES):
            times = report.figures[label][place]
            ratio = times["restore"] / min(times["one thread"], times["all cores"])
            cells = (duration(times[way]) for way in ("restore", "one thread", "all cores"))
            lines.append([f"{label}, {place}", *cells, f"{ratio:.2f}x"])
            report.judge(f"restore {label}, {place}", ratio, "x", TARGET)
    heads = ["Snapshot", "Restore", "Read, one thread", "Read, all cores", "Ratio"]
    report.table("snapshots", heads, lines)
    return report


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--only", default="", help="a pattern for the cases to run")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--disk", default="/var/tmp", help="a folder that is not on tmpfs")
    args = parser.parse_args()
    for label, fill in CASES.items():
        if re.search(args.only, label):
            save(args.results, "snapshots", label, measure(fill, args.disk, args.rounds))
    print(report_of(args.results))


if __name__ == "__main__":
    main()
