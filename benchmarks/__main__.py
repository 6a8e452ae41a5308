"""Measure everything in one run, and print the tables of docs/reference/performance.md."""

import argparse
import compileall
import json
import os
import platform
import re
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

PEERS = ("plasma", "plasma, threads", "vineyard")
OURS = ("tensorlib", "small pages")
ALL = (*OURS, *PEERS, "shared_memory")


class Row(NamedTuple):
    label: str
    job: str
    systems: tuple[str, ...]
    targets: dict[str, float | None]  # our time, at most this many times another's


ROWS = [
    Row("get 4 KiB, read an element, let go", "get 4 KiB", (*ALL, "bare"), {"peer": 0.8}),
    Row("get 1 GiB, likewise", "get 1 GiB", OURS, {"our 4 KiB get": 3}),
    Row("put 4 KiB", "put 4 KiB", (*ALL, "bare"), {"peer": 0.8}),
    Row("put 1 MiB", "put 1 MiB", (*ALL, "bare"), {"peer": 0.8}),
    Row("put a 1080p RGB frame", "put frame", (*ALL, "bare"), {"peer": 0.7}),
    Row("first put of a frame into a new store", "first put", ALL, {"peer": 0.5}),
    Row("put 256 MiB", "put 256 MiB", (*ALL, "bare"), {"peer": 1.05, "bare": 1.25}),
    Row("get 256 MiB and read it all", "read", (*ALL, "bare"), {"peer": 1.1, "bare": 1.1}),
    Row(
        "get 1,000 tensors of 16 KiB: our one bundle, their 1,000 objects",
        "bundle",
        (*OURS, "plasma", "vineyard"),
        {"plasma": 0.6},
    ),
    Row("`latest()` with nothing new", "latest", OURS, {"Plasma's get": 0.1}),
    Row("the whole put, get, delete loop, 4 KiB", "loop 4 KiB", ALL, {}),
    Row("the whole loop, 1 MiB", "loop 1 MiB", ALL, {}),
    Row("the whole loop, a frame", "loop frame", ALL, {}),
]
OTHER_ROWS = [
    Row(
        "a frame through a queue",
        "queue",
        OURS,
        {"multiprocessing.Queue": 0.2, "torch.multiprocessing": 1},
    ),
    Row("load 1 GiB of safetensors", "load", OURS, {"numpy.fromfile": 1}),
    Row("HTTP download of 256 MiB", "download", OURS, {"http.server": 1}),
    Row("HTTP descriptor with a slice", "descriptor", OURS, {"empty route": None}),
    Row("`import tensorlib`", "import", OURS[:1], {"import numpy": 1.5}),
]
# For each job of the service, its figures: the label, the unit, and the bounds.
FIGURES = {
    "readers": {
        "copies": ("copies of 1 GiB held by four workers, by PSS", "", 0.9, 1.1),
        "two readers": ("rate of two readers over one", "x", 1.8, None),
        "cpu while reading": ("service's CPU while clients read", "%", None, 1),
    },
    "life": {
        "idle cpu": ("service's CPU when idle", "%", None, 1),
        "idle memory": ("service's memory when idle, with HTTP", " MB", None, 80),
        "start": ("from its start to the first put", " s", None, 1),
        "stop": ("from SIGTERM to its exit, with an event stream open", " s", None, 2),
        "drain": ("until an idle pool is given back", " s", None, 10),
    },
    "beside": {"p99": ("99th percentile of a small put, beside puts of 1 GiB", " ms", None, 5)},
    "scale": {
        "time at scale": ("time per operation, 100,000 objects over 10,000", "x", None, 1.25),
        "memory at scale": ("service's memory per object, likewise", "x", None, 1.25),
        "recovery": ("restart with 100,000 objects", " s", None, 5),
    },
}


def measure(job, system, peers_python):
    python = peers_python if system in PEERS else sys.executable
    command = [python, "-W", "ignore", "-m", "benchmarks.work", job, system]
    settings = {key: value for key, value in os.environ.items() if not key.startswith("TENSORLIB_")}
    output = subprocess.check_output(command, cwd=Path(__file__).parent.parent, env=settings)
    return json.loads(output.splitlines()[-1])


def collect(jobs, rounds, peers_python):
    """Systems take turns within each round, so that a busy moment does not favour one."""
    results = defaultdict(dict)
    for job, systems in jobs.items():
        print(f"measuring {job}", file=sys.stderr)
        runs = [
            {system: measure(job, system, peers_python) for system in systems}
            for _ in range(rounds)
        ]
        for system in systems:
            values = [run[system] for run in runs]
            if isinstance(values[0], dict):
                results[job] = {key: statistics.median(v[key] for v in values) for key in values[0]}
            else:
                results[job][system] = statistics.median(values)
    for times in results.values():
        if "plasma, threads" in times:
            times["plasma"] = min(times["plasma"], times.pop("plasma, threads"))
        if "vineyard" in times:
            times["peer"] = min(times["plasma"], times["vineyard"])
    if "get 4 KiB" in results:
        results["get 1 GiB"]["our 4 KiB get"] = results["get 4 KiB"]["tensorlib"]
        results["latest"]["Plasma's get"] = results["get 4 KiB"]["plasma"]
    return results


def duration(seconds):
    if seconds is None:
        return ""
    value, unit = (seconds * 1e6, "µs") if seconds < 1e-3 else (seconds * 1e3, "ms")
    return f"{float(f'{value:.3g}'):g} {unit}"


def ratios(row, times):
    return "; ".join(
        f"{times['tensorlib'] / times[other]:.2f}x {other.replace('plasma', 'Plasma')}"
        for other in row.targets or ["peer"]
    )


def misses(results):
    for row in (*ROWS, *OTHER_ROWS):
        for other, bound in row.targets.items():
            times = results[row.job]
            if bound and other in times and (ratio := times["tensorlib"] / times[other]) > bound:
                yield f"{row.label}: {ratio:.2f}x {other}, against at most {bound}x"
    for job, figures in FIGURES.items():
        for key, value in results[job].items():
            label, unit, low, high = figures[key]
            if low and value < low:
                yield f"{label}: {value:.2f}{unit}, against at least {low}{unit}"
            if high and value > high:
                yield f"{label}: {value:.2f}{unit}, against at most {high}{unit}"


def print_table(heads, lines):
    for cells in (heads, ["---"] * len(heads), *lines):
        print(f"| {' | '.join(cells)} |")
    print()


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu = model[1] if model else platform.machine()
    kernel = platform.release().partition("-")[0]
    return f"{os.cpu_count()} cores ({cpu}), Linux {kernel}, Python {platform.python_version()}"


def report(results):
    print(f"{machine()}\n")
    columns = (*OURS, "plasma", "vineyard", "shared_memory", "bare")
    print_table(
        [
            "Work",
            "tensorlib",
            "Huge pages off",
            "Plasma",
            "Vineyard",
            "`shared_memory`",
            "Bare",
            "Ratio",
        ],
        [
            [row.label, *(duration(times.get(name)) for name in columns), ratios(row, times)]
            for row in ROWS
            if "tensorlib" in (times := results[row.job])
        ],
    )
    print_table(
        ["Work", "tensorlib", "Huge pages off", "The other", "Ratio"],
        [
            [
                row.label,
                *(duration(times.get(name)) for name in OURS),
                "; ".join(duration(times[other]) for other in row.targets),
                ratios(row, times),
            ]
            for row in OTHER_ROWS
            if (times := results[row.job])
        ],
    )
    print_table(
        ["The service", "Measured"],
        [
            [figures[key][0], f"{value:.2f}{figures[key][1]}"]
            for job, figures in FIGURES.items()
            for key, value in results[job].items()
        ],
    )
    for miss in misses(results):
        print(f"Target missed: {miss}.")


def chart(results, path):
    from matplotlib.figure import Figure

    rows = [row for row in ROWS if row.targets and "peer" in results[row.job]]
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes = figure.subplots()
    ratios = [results[row.job]["tensorlib"] / results[row.job]["peer"] for row in rows]
    bars = axes.barh([row.label for row in rows], ratios, 0.6, color="#2f6fde")
    axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.axvline(1, color="#555555", linestyle="--", linewidth=1)
    axes.set(
        xlim=(0, max(1.2, max(ratios) + 0.15)),
        xlabel="time, over the faster of Plasma and Vineyard (less is better)",
    )
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110, metadata={"Software": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="the Python that has Plasma and Vineyard")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="a pattern for the jobs to run")
    parser.add_argument("--chart", help="write the chart to this PNG file")
    args = parser.parse_args()
    # As pip does on installing. Under PYTHONDONTWRITEBYTECODE each import would compile anew.
    for package in ("tensorlib", "service"):
        compileall.compile_dir(Path(__file__).parent.parent / package, quiet=1)
    jobs = {row.job: row.systems for row in ROWS}
    jobs |= {row.job: (*row.systems, *row.targets) for row in OTHER_ROWS}
    jobs |= dict.fromkeys(FIGURES, OURS[:1])
    chosen = {job for job in jobs if re.search(args.only, job)}
    if chosen & {"get 1 GiB", "latest"}:
        chosen.add("get 4 KiB")
    jobs = {job: systems for job, systems in jobs.items() if job in chosen}
    results = collect(jobs, args.rounds, os.path.abspath(args.peers))
    report(results)
    if args.chart:
        chart(results, args.chart)


if __name__ == "__main__":
    main()
