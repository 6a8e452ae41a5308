"""The longest that a small put takes beside each of the heaviest requests.

A case takes a system, sets it up, and gives a function that makes the request. That runs in
another process, while this one puts 64 bytes every millisecond.
"""

import gc
import os
import re
import resource
import signal
import sys
import tempfile
import time

import numpy as np

import tensorlib as tl
from tensorlib._core import protocol
from tensorlib._core.control import Connection
from tensorlib._ingest import plan

from . import stalls_http
from .results import Report, parser_for, save
from .stalls_http import many_members, many_values
from .systems import Tensorlib
from .timing import FORK, GIB, KIB, MIB, data, timed

TARGET_MS = 20
OBJECTS = 200_000
WAITERS = 2000


def restart(system, *options):
    system.process.kill()
    system.process.wait()
    system.options += options
    system.start()


def refused(call, error):
    def request():
        try:
            call()
        except error:
            return
        raise AssertionError("it was not refused")

    return request


def put(value):
    def set_up(system):
        # Laid out beforehand, as that is the client's work and would only compete for a core.
        payload = plan(value())
        return lambda: system.store._put(payload, protocol.Target("a"))

    return set_up


def full_cache(system):
    """Evictable objects fill the store, so that the small puts must evict too."""
    restart(system, "--capacity", OBJECTS * 4 * KIB)
    for i in range(OBJECTS):
        system.store.put(f"e/{i}", 0, evictable=True)


def refused_by_a_cache(system):
    """One held object is in the way, which takes a look at every other to find out."""
    full_cache(system)
    system.store.put("held", data(MIB), evictable=True)
    system.callback([system.store.get("held")].clear)
    size = OBJECTS * 4 * KIB - 512 * KIB
    return refused(lambda: system.store.create("a", size, "uint8"), tl.StoreFull)


def evict_a_cache(system):
    full_cache(system)
    return lambda: system.store.create("a", OBJECTS * 4 * KIB - 16 * MIB, "uint8").abort()


def expire_and_list(system):
    end = time.time() + OBJECTS / 2000
    for i in range(OBJECTS):
        system.store.put(f"e/{i}", 0, ttl=end - time.time())

    def request():
        assert len(system.store.list("e/")) == OBJECTS
        time.sleep(max(0, end + 0.1 - time.time()))
        assert not system.store.list("e/")

    time.sleep(max(0, end - 3 - time.time()))
    return request


def delete_a_queue(system):
    queue = system.store.queue("q")
    for _ in range(OBJECTS):
        queue.put(0)
    return queue.delete


def waiting(system, request_of):
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * WAITERS, 2 * WAITERS))
    cursor = Connection(system.path).call(protocol.Events("", None, 0)).cursor
    connections = [Connection(system.path) for _ in range(WAITERS)]
    for connection in connections:
        connection.send(request_of(cursor))
    system.store.stats()
    return connections


def for_a_name(cursor):
    return protocol.Wait("a", None)


def wake(request_of):
    def set_up(system):
        ready, woken = FORK.Event(), FORK.Event()

        def wait():
            connections = waiting(system, request_of)
            ready.set()
            for connection in connections:
                connection.socket.setblocking(True)
                connection.receive()
            woken.set()
            signal.pause()

        waiters = FORK.Process(target=wait)
        waiters.start()
        system.callback(waiters.kill)
        ready.wait()
        return lambda: (system.store.put("a", 0), woken.wait())

    return set_up


def crowd(system):
    """Not one request but thousands, behind which a small put takes its turn."""
    return lambda: waiting(system, for_a_name)


def spill_and_restore(value):
    def set_up(system):
        disk = system.enter_context(tempfile.TemporaryDirectory())
        restart(system, "--capacity", GIB, "--spill-dir", disk)
        system.store.put("a", value())

        def request():
            system.store.create("b", GIB - 32 * MIB, "uint8").abort()
            assert system.store.info("a").spilled
            Connection(system.path).call(protocol.Restore(system.store.info("a").handle.id))

        return request

    return set_up


def rename(value):
    def set_up(system):
        system.store.put("a", value())
        return lambda: (system.store.rename("a", "b"), system.store.rename("b", "a"))

    return set_up


def snapshot(system):
    disk = system.enter_context(tempfile.TemporaryDirectory())
    for i in range(OBJECTS):
        system.store.put(f"n/{i}", 0)
    return lambda: system.store.snapshot(disk)


def large_draft(system):
    def request():
        system.store.create("a", 2 * GIB, "uint8").seal()
        system.store.delete("a")
        while system.store.stats().used > MIB:
            time.sleep(0.1)

    return request


CASES = {
    "nothing, for the machine's own noise": lambda system: lambda: time.sleep(10),
    "create, seal and free 2 GiB": large_draft,
    "put, 100k members": put(many_members),
    "put, 1M values": put(many_values),
    "put, 1M lists": put(lambda: {"a": [[]] * 999_999}),
    "put, 90k lists in one message": put(lambda: {"a": [[]] * 90_000}),
    "rename, 100k members": rename(lambda: dict(enumerate(many_members().values()))),
    "rename, 1M values": rename(many_values),
    "put refused by 200k evictables": refused_by_a_cache,
    "put that evicts 200k": evict_a_cache,
    "list 200k names, which then expire at once": expire_and_list,
    "a snapshot of 200k names": snapshot,
    "delete a queue of 200k": delete_a_queue,
    "wake 2,000 gets": wake(for_a_name),
    "wake 2,000 watchers": wake(lambda cursor: protocol.Events("a", cursor, None)),
    "2,000 clients that connect, ask and leave at once": crowd,
    "spill and restore 512 MiB": spill_and_restore(lambda: data(512 * MIB)),
    "spill and restore, 1M values": spill_and_restore(
        lambda: {"a": many_values()["values"][9:], "x": data(64 * MIB)}
    ),
} | stalls_http.CASES


def measure(set_up):
    """The times of the small puts, in milliseconds."""
    with Tensorlib(http=True) as system:
        request, small, times = set_up(system), data(64), []
        stalls_http._request(system, "/healthz")()  # the service has finished starting
        system.store.put("probe", small)
        other = FORK.Process(target=request)
        other.start()
        gc.disable()  # a collection here is not the service's doing
        while other.is_alive() or not times:
            times.append(timed(lambda: system.store.put("probe", small, evictable=True)))
            time.sleep(0.001)
        gc.enable()
        other.join()
        assert other.exitcode == 0
    return 1000 * np.array(times)


def report_of(path):
    report, lines = Report(path, "stalls"), []
    for label in CASES:
        if found := report.figures.get(label):
            lines.append([label, f"{found['puts']:,}", *(f"{ms:.1f} ms" for ms in found["ms"])])
            report.judge(label, found["ms"][-1], " ms", TARGET_MS)
    report.table("stalls", ["Beside", "Puts", "Median", "99%", "Longest"], lines)
    return report


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--only", default="", help="a pattern for the cases to run")
    args = parser.parse_args()
    for variable in [name for name in os.environ if name.startswith("TENSORLIB_")]:
        del os.environ[variable]
    for label, set_up in CASES.items():
        if re.search(args.only, label):
            print(f"measuring {label}", file=sys.stderr)
            times = measure(set_up)
            figures = {"puts": len(times), "ms": np.percentile(times, (50, 99, 100)).tolist()}
            save(args.results, "stalls", label, figures)
    print(report_of(args.results))


if __name__ == "__main__":
    main()
