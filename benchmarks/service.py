"""What the service costs, and how it scales. Each job gives a dict of figures."""

import signal
import time
from pathlib import Path
from time import perf_counter

import numpy as np

from .systems import Tensorlib
from .timing import FORK, GIB, KIB, MIB, cpu_share, data, in_processes, read_all, time_of, timed
from .transfer import client_of


def memory_of(pid, field, file="status"):
    lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    return next(int(line.split()[1]) * KIB for line in lines if line.startswith(f"{field}:"))


def readers(_):
    def rate(barrier):
        barrier.wait()
        return 5000 / timed(lambda: [ours.get("a")[0] for _ in range(5000)])

    def pss(barrier):
        barrier.wait()
        before = memory_of("self", "Pss", "smaps_rollup")
        array = ours.get("a")
        read_all(array)
        barrier.wait()
        grown = memory_of("self", "Pss", "smaps_rollup") - before
        barrier.wait()
        return grown

    with Tensorlib(http=True) as ours:
        ours.put(data(4 * KIB))
        client_of(ours, "/healthz")
        gains = [sum(in_processes(2, rate)) / sum(in_processes(1, rate)) for _ in range(11)]
        cpu = cpu_share(ours.process.pid, lambda: [in_processes(1, rate) for _ in range(5)])
        ours.put(data(GIB))
        copies = sum(in_processes(4, pss)) / GIB
    return {"two readers": np.median(gains), "cpu while reading": 100 * cpu, "copies": copies}


def life(_):
    began = perf_counter()
    with Tensorlib(http=True) as ours:
        ours.put(data(4 * KIB))
        figures = {"start": perf_counter() - began}
        client_of(ours, "/v1/tensors/a")
        figures["idle memory"] = memory_of(ours.process.pid, "VmRSS") / 1e6
        ours.delete(ours.put(data(64 * MIB)))
        began = perf_counter()
        while ours.store.stats().used:
            time.sleep(0.1)
        figures["drain"] = perf_counter() - began
        figures["idle cpu"] = 100 * cpu_share(ours.process.pid, lambda: time.sleep(2))
        stream = client_of(ours, "/healthz")
        stream.socket.sendall(stream.request_for("/v1/events"))
        assert b"event-stream" in stream.socket.recv(4 * KIB)
        ours.process.send_signal(signal.SIGTERM)
        figures["stop"] = timed(ours.process.wait)
    return figures


def beside_a_large_put(_):
    def large(ready):
        array = data(GIB)
        ready.set()
        for i in range(4):  # of different sizes, so that each is allocated, filled and freed
            ours.store.put("large", array[: GIB - i * 2 * MIB])

    with Tensorlib() as ours:
        ready, small, times = FORK.Event(), data(4 * KIB), []
        other = FORK.Process(target=large, args=(ready,))
        other.start()
        ready.wait()
        while other.is_alive():
            times.append(timed(lambda: ours.put(small)))
            time.sleep(0.001)  # paced, so that quiet moments do not supply most of the samples
    return {"p99": 1000 * np.percentile(times, 99)}


def scale(_):
    def operations():
        ours.store.put("n/5000x", small)
        ours.get("n/5000x")
        ours.store.list("n/05000")
        ours.store.delete("n/5000x")

    with Tensorlib() as ours:
        small, times, memory = data(64), [], [memory_of(ours.process.pid, "VmRSS")]
        for first, count in ((0, 10_000), (10_000, 100_000)):
            for i in range(first, count):
                ours.store.put(f"n/{i:06}", small)
            times.append(time_of(operations, seconds=1))
            memory.append((memory_of(ours.process.pid, "VmRSS") - memory[0]) / count)
        ours.process.kill()
        ours.process.wait()
        recovery = timed(ours.start)
        assert ours.store.stats().objects == 100_000
    return {
        "time at scale": times[1] / times[0],
        "memory at scale": memory[2] / memory[1],
        "recovery": recovery,
    }
