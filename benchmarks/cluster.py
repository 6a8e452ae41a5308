"""One tensor to every worker of two nodes: tensorlib against Client.scatter(broadcast=True).

    python -m benchmarks.cluster [--size 1GiB] [--workers 4] [--runs 3] [--json FILE]

Needs root and Dask, and memory for a dozen copies of the tensor, which scatter makes.
"""

import argparse
import gc
import json
import os
import secrets
import shutil
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import tensorlib as tl
from tensorlib._core.control import is_served
from tensorlib._core.text import format_size, parse_size

from . import nodes

Figures = dict[str, Any]


def _read(value: Any) -> int:
    """What "has it" means for both: the worker has read every byte."""
    return int(np.asarray(value).sum())


def _memory() -> dict[str, int]:
    """The node's PSS over all its processes, services included, and the size of its /dev/shm."""
    pss = 0
    for rollup in Path("/proc").glob("[0-9]*/smaps_rollup"):
        try:
            lines = rollup.read_text().splitlines()
        except OSError:  # it has ended
            continue
        pss += sum(int(line.split()[1]) << 10 for line in lines if line.startswith("Pss:"))
    return {"pss": pss, "shm": shutil.disk_usage("/dev/shm").used}


def _has_data(dask_worker: Any) -> bool:
    gc.collect()
    return bool(dask_worker.data)


def _cpu_seconds() -> float:
    fields = Path(f"/proc/{tl.connect().stats().pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


class Trial:
    """The client's side, on the first node."""

    def __init__(self, size: int, workers: int) -> None:
        from distributed import Client

        from tensorlib.dask import NodeStore

        self.client = Client(nodes.SCHEDULER, timeout=120)
        self.client.wait_for_workers(2 * workers, timeout=120)
        # As scatter's manual asks: it would drop replicas while the broadcast makes them.
        self.client.amm.stop()
        plugin = NodeStore(nodes.NETWORK, token=secrets.token_urlsafe())
        self.client.register_plugin(plugin)
        self.store = plugin.connect(nodes.HOSTS[0])
        self.workers = sorted(self.client.nthreads())
        self.one_a_node = [self.workers[0], self.workers[-1]]
        self.array = np.random.default_rng(0).integers(1 << 20, size=size // 8)
        self.plugin = plugin

    def _on_nodes(self, function: Callable[[], Any]) -> list[Any]:
        answers = self.client.run(function, workers=self.one_a_node)
        return [answers[worker] for worker in self.one_a_node]

    def _each(self, function: Callable[[Any], Any], values: list[Any]) -> list[Any]:
        return [
            self.client.submit(function, value, workers=[worker], pure=False)
            for worker, value in zip(self.workers, values, strict=True)
        ]

    def by_tensorlib(self, array: Any) -> list[Any]:
        self.store.put("tensor", array)
        return self._each(np.asarray, [self.store.get("tensor")] * len(self.workers))

    def by_scatter(self, array: Any, **options: Any) -> list[Any]:
        # Without hashing, which would only slow it.
        future = self.client.scatter(array, broadcast=True, hash=False, **options)
        return [future] * len(self.workers)

    def measure(self, send: Callable[[Any], list[Any]], array: Any) -> Figures:
        from distributed import wait

        self._empty()
        memory, cpu = self._on_nodes(_memory), self._on_nodes(_cpu_seconds)
        crossed, began = nodes.bytes_on_cable(), time.perf_counter()
        held = send(array)
        wait(held)
        arrived = time.perf_counter()
        sums = self.client.gather(self._each(_read, held))
        ended = time.perf_counter()
        if sums != [_read(array)] * len(self.workers):
            raise AssertionError("a worker read wrong values")
        grown = list(zip(memory, self._on_nodes(_memory), strict=True))
        return {
            "seconds": ended - began,
            "seconds before reading": arrived - began,
            "copies over the network": (nodes.bytes_on_cable() - crossed) / array.nbytes,
            **{
                f"copies on node {i}, {label}": (after[key] - before[key]) / array.nbytes
                for key, label in (("pss", "by PSS"), ("shm", "in /dev/shm"))
                for i, (before, after) in enumerate(grown, 1)
            },
            **{
                f"CPU seconds of service {i}": after - cpu[i - 1]
                for i, after in enumerate(self._on_nodes(_cpu_seconds), 1)
            },
        }

    def _empty(self) -> None:
        """Start each run from new stores, so that none finds a copy or a page ready."""
        deadline = time.monotonic() + 60
        while any(self.client.run(_has_data).values()):
            if time.monotonic() > deadline:
                raise TimeoutError("the workers did not let go of the last run's data")
            time.sleep(0.1)
        if "tensor" in self.store:
            self._on_nodes(_remove_store)
            self.client.register_plugin(self.plugin)


def _remove_store() -> None:
    store = tl.connect()
    os.kill(store.stats().pid, signal.SIGKILL)
    while is_served(store.path):
        time.sleep(0.01)
    shutil.rmtree(store.path)


def _on_first_node(size: int, workers: int, runs: int) -> None:
    trial = Trial(size, workers)
    ways = {
        "tensorlib": trial.by_tensorlib,
        "scatter": trial.by_scatter,
        "scatter, direct": lambda array: trial.by_scatter(array, direct=True),
    }
    for send in ways.values():  # connections and imports
        trial.measure(send, trial.array[: 1 << 17])
    found: dict[str, list[Figures]] = {name: [] for name in ways}
    for _ in range(runs):
        for name, send in ways.items():
            found[name].append(trial.measure(send, trial.array))
            print(f"{name}: {found[name][-1]['seconds']:.2f} s", file=sys.stderr, flush=True)
    print(json.dumps(found))
    trial.client.close()


def run(size: int, workers: int, runs: int) -> dict[str, list[Figures]]:
    """Each run's figures, for each way of sending."""
    options = (f"--size={size}", f"--workers={workers}", f"--runs={runs}", "--on-node")
    settings = {key: os.environ[key] for key in os.environ if not key.startswith("TENSORLIB_")}
    with nodes.dask_cluster(workers) as (first, _):
        command = first.command(sys.executable, "-m", "benchmarks.cluster", *options)
        output = subprocess.run(command, stdout=subprocess.PIPE, check=True, env=settings).stdout
    return json.loads(output)


def report(found: dict[str, list[Figures]]) -> bool:
    """Print the medians and the targets. Says whether all are met."""
    medians = {
        name: {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        for name, runs in found.items()
    }
    ours = medians["tensorlib"]
    print(f"| | {' | '.join(medians)} |\n|---|{'---:|' * len(medians)}")
    for key in ours:
        print(f"| {key} | {' | '.join(f'{row[key]:.2f}' for row in medians.values())} |")
    print()
    for name, runs in found.items():
        print(f"seconds of each run, {name}:", *(f"{run['seconds']:.2f}" for run in runs))
    quicker = min(row["seconds"] for row in medians.values() if row is not ours)
    targets = {
        "copies over the network": (ours["copies over the network"], 1.05),
        "copies on a node, by PSS": (max(ours[key] for key in ours if "PSS" in key), 1.1),
        "time against the quicker way to scatter": (ours["seconds"] / quicker, 0.5),
    }
    for label, (value, most) in targets.items():
        print(f"{label}: {value:.3f}, at most {most}: {'met' if value <= most else 'MISSED'}")
    return all(value <= most for value, most in targets.values())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--size", type=parse_size, default="1GiB")
    parser.add_argument("--workers", type=int, default=4, help="on each node")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write each run's figures here")
    parser.add_argument("--on-node", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.on_node:
        return _on_first_node(args.size, args.workers, args.runs)
    if os.geteuid() != 0 or not all(map(shutil.which, nodes.PROGRAMS)):
        parser.error(f"making the nodes takes root, and {', '.join(nodes.PROGRAMS)}")
    import distributed

    print(
        f"{format_size(args.size)} to 2 nodes of {args.workers} workers; medians of {args.runs} "
        f"runs; {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}, Linux {os.uname().release}, "
        f"distributed {distributed.__version__}\n",
        flush=True,
    )
    found = run(args.size, args.workers, args.runs)
    if args.json:
        args.json.write_text(json.dumps(found, indent=1) + "\n")
    sys.exit(0 if report(found) else 1)


if __name__ == "__main__":
    main()
