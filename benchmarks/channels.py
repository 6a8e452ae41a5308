"""Channels beside other ways to stream. It prints their tables of docs/reference/performance.md."""

import argparse
import itertools
import multiprocessing.connection
import os
import sys
import time
from contextlib import ExitStack
from functools import cache, partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from .__main__ import duration, machine, print_table
from .service import FORK, cpu_share
from .streams import DEPTH, STREAMS, Loans
from .systems import Tensorlib
from .work import FRAME, KIB, data

SECONDS = 0.25  # for each system in each round
PATIENCE = 30
WARM_UP = DEPTH + 4  # messages, enough to touch every buffer


@cache
def values_of(kind):
    """What is sent in turn. Neighbours differ in the element that `mark` reads."""
    if kind == "dict":
        # More of them than a channel remembers, so that it has to read the numbers each time.
        shapes = {"state": 64, "next": 64, "action": 8, "goal": 16, "pose": (4, 4)}
        arrays = [{key: np.full(shapes[key], i, np.float32) for key in shapes} for i in range(3)]
        return [arrays[i % 3] | {"step": i, "reward": i / 7} for i in range(999)]
    nbytes, count = (FRAME, 2) if kind == "frame" else (4 * KIB, 3)
    return [data(nbytes) + np.uint8(i) for i in range(count)]


def mark(value):
    return value["pose"].item(-1) if type(value) is dict else value.item(-1)


def is_same(found, sent):
    if type(sent) is dict:
        return list(found) == list(sent) and all(is_same(found[key], sent[key]) for key in sent)
    return np.array_equal(found, sent)


def check_whole(stream, found, sent):
    assert mark(found) == mark(sent) if isinstance(stream, Loans) else is_same(found, sent)


class Run:
    """What the processes of one measurement share. The first of them decides when it ends."""

    def __init__(self, values, processes, seconds):
        self.values, self.seconds = values, seconds
        self.marks = [mark(value) for value in values]
        self.barrier = FORK.Barrier(processes, timeout=PATIENCE)
        self.opening = FORK.Lock()
        self.last_turn = FORK.RawValue("q", -1)

    def start(self, sends_to=None, receives_from=None):
        """Open this process's ends. Senders come first, though they send nothing yet.

        iceoryx2 does not wait for a subscriber that has yet to notice its publisher.
        """
        with self.opening:
            send = sends_to and sends_to.sender()
        self.barrier.wait()
        with self.opening:
            receive = receives_from and receives_from.receiver()
        self.barrier.wait()
        return send, receive

    def warm_up(self):
        return itertools.islice(itertools.cycle(self.values), WARM_UP)

    def turns(self, decides):
        end = perf_counter() + self.seconds
        for turn in itertools.count():
            if decides and perf_counter() > end:
                self.last_turn.value = turn
            yield
            if self.last_turn.value == turn:
                break
        self.barrier.wait()  # so that no end is closed while another is in use

    def values_in_turn(self, decides):
        pairs = itertools.cycle(zip(self.values, self.marks, strict=True))
        return (next(pairs) for _ in self.turns(decides))


def ping(run, out, back):
    send, receive = run.start(out, back)
    for value in run.warm_up():
        send(value)
        check_whole(back, receive(), value)
    times = []
    for value, expected in run.values_in_turn(True):
        began = perf_counter()
        send(value)
        assert mark(receive()) == expected
        times.append((perf_counter() - began) / 2)
    return times


def pong(run, out, back):
    send, receive = run.start(back, out)
    for value in run.warm_up():
        check_whole(out, receive(), value)
        send(value)
    for value, expected in run.values_in_turn(False):
        assert mark(receive()) == expected
        send(value)
    return []


def produce(run, stream, block, pause):
    """The times at which each block of sends began and ended."""
    send, _ = run.start(sends_to=stream)
    for value in run.warm_up():
        send(value)
    run.barrier.wait()
    times, values = [], itertools.cycle(run.values)
    for _ in run.turns(True):
        if pause:
            time.sleep(pause)
        began = perf_counter()
        for value in itertools.islice(values, block):
            send(value)
        times.append((began, perf_counter()))
    return times


def consume(run, stream, block):
    """The time at which each block had arrived."""
    _, receive = run.start(receives_from=stream)
    for value in run.warm_up():
        check_whole(stream, receive(), value)
    run.barrier.wait()
    times, marks = [], itertools.cycle(run.marks)
    for _ in run.turns(False):
        for expected in itertools.islice(marks, block):
            assert mark(receive()) == expected
        times.append(perf_counter())
    return times


def together(calls, meanwhile=None):
    """Each call's result, from a process of its own. If one of them fails, all are ended."""
    with ExitStack() as stack:
        results, processes = {}, []
        for call in calls:
            ours, theirs = FORK.Pipe(duplex=False)
            process = FORK.Process(target=lambda call=call, to=theirs: to.send(call()))
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            theirs.close()
            results[stack.enter_context(ours)] = None
            processes.append(process)
        if meanwhile:
            meanwhile(processes)
        while waiting := [pipe for pipe, result in results.items() if result is None]:
            if not (ready := multiprocessing.connection.wait(waiting, PATIENCE)):
                raise TimeoutError("a measurement did not end")
            results |= {pipe: pipe.recv() for pipe in ready}
        return list(results.values())


def one_way(make, values, block=1, pause=0, subscribers=1, seconds=SECONDS):
    """The calls of a sender and its subscribers."""
    ends = Run(values, 1 + subscribers, seconds), make()
    return [partial(produce, *ends, block, pause), *[partial(consume, *ends, block)] * subscribers]


# Each method takes a function that makes a stream, and the values. It gives times in seconds.


def round_trips(make, values, pairs=1):
    calls = []
    for _ in range(pairs):
        ends = Run(values, 2, SECONDS), make(), make()
        calls += partial(ping, *ends), partial(pong, *ends)
    return list(itertools.chain(*together(calls)))


def flow(make, values, block):
    _, arrived = together(one_way(make, values, block))
    return np.diff(arrived) / block


def paced(make, values, pairs=1):
    times = together([call for _ in range(pairs) for call in one_way(make, values, pause=0.001)])
    sent, arrived = np.concatenate(times[::2]), np.concatenate(times[1::2])
    return arrived - sent[:, 0]


def sending(make, values, subscribers):
    sent, *_ = together(one_way(make, values, pause=0.003, subscribers=subscribers))
    return [ended - began for began, ended in sent]


class Row(NamedTuple):
    label: str
    kind: str
    method: Any
    systems: tuple[str, ...]
    others: tuple[str, ...]  # the ratio is to the best of these
    bound: float | None


ALL = tuple(name for name in STREAMS if name != "loans")
_, POLLING, SLEEPING, ZMQ, PIPE, QUEUE, OUR_QUEUE = ALL
BYTES_ONLY = (POLLING, SLEEPING, ZMQ, PIPE)
FOR_FRAMES = ("channel", POLLING, SLEEPING, ZMQ, OUR_QUEUE)
FOR_DICTS = ("channel", QUEUE, OUR_QUEUE)
PAIRS = 2 * len(os.sched_getaffinity(0))
ROWS = {
    "latency": Row("latency, 4 KiB, back to back", "4 KiB", round_trips, ALL, (POLLING,), 2),
    "flow": Row("steady flow, 4 KiB", "4 KiB", partial(flow, block=64), ALL, BYTES_ONLY, 0.7),
    "paced": Row("latency, 4 KiB, a millisecond apart", "4 KiB", paced, ALL, (SLEEPING,), 1),
    "crowded": Row(
        f"latency, 4 KiB, back to back, {2 * PAIRS} processes",
        "4 KiB",
        partial(round_trips, pairs=PAIRS),
        ALL,
        BYTES_ONLY,
        None,
    ),
    "crowded-paced": Row(
        f"latency, 4 KiB, a millisecond apart, {2 * PAIRS} processes",
        "4 KiB",
        partial(paced, pairs=PAIRS),
        ALL,
        BYTES_ONLY,
        None,
    ),
    "frame-latency": Row(
        "latency, a 1080p frame", "frame", round_trips, FOR_FRAMES, (SLEEPING,), 1.1
    ),
    "frame-flow": Row(
        "steady flow, a frame", "frame", partial(flow, block=DEPTH), FOR_FRAMES, (SLEEPING,), 1.1
    ),
    "dict-latency": Row(
        "latency, a dict of five small arrays and two numbers",
        "dict",
        round_trips,
        FOR_DICTS,
        (QUEUE,),
        0.25,
    ),
    "dict-flow": Row(
        "steady flow, that dict", "dict", partial(flow, block=64), FOR_DICTS, (QUEUE,), 0.25
    ),
}
# Two uses of a channel: the label, each use's method and stream, and the bound on their ratio.
USES = {
    "loan": (
        "latency of a loaned frame with one element written, and of one sent by copy",
        ((round_trips, "loans"), (round_trips, "channel")),
        0.3,
    ),
    "subscribers": (
        "the sender's time for a frame with four subscribers, and with one",
        [(partial(sending, subscribers=count), "channel") for count in (4, 1)],
        1.3,
    ),
}
IDLE_SUBSCRIBER_BOUND = 0.5  # percent of a core
SERVICE_BOUND = 0.1  # likewise, above what it uses when idle


def measure(store, kind, method, system):
    values = values_of(kind)
    with ExitStack() as stack:
        return method(lambda: stack.enter_context(STREAMS[system](store, values[0])), values)


def percentiles(store, kind, cases, rounds):
    """Each case's median and 99th percentile. They take turns, so a busy moment favours none."""
    runs = [[measure(store, kind, *case) for case in cases] for _ in range(rounds)]
    return [np.percentile(np.concatenate(times), (50, 99)) for times in zip(*runs, strict=True)]


def cell(figures):
    return "" if figures is None else f"{duration(figures[0])} ({duration(figures[1])})"


def report_rows(store, keys, rounds):
    lines = []
    for row in (ROWS[key] for key in keys):
        print(f"measuring {row.label}", file=sys.stderr)
        found = percentiles(store, row.kind, [(row.method, name) for name in row.systems], rounds)
        times = dict(zip(row.systems, found, strict=True))
        other = min(row.others, key=lambda name: times[name][0])
        ratio = times["channel"][0] / times[other][0]
        lines.append([row.label, *(cell(times.get(name)) for name in ALL), f"{ratio:.2f}x {other}"])
        if row.bound and ratio > row.bound:
            yield f"{row.label}: {ratio:.2f}x {other}, against at most {row.bound}x"
    if lines:
        print_table(["Work", "Channel", *ALL[1:], "Ratio"], lines)


def report_uses(store, keys, rounds):
    lines = []
    for label, cases, bound in (USES[key] for key in keys):
        print(f"measuring {label}", file=sys.stderr)
        first, second = percentiles(store, "frame", cases, rounds)
        ratio = first[0] / second[0]
        lines.append([label, cell(first), cell(second), f"{ratio:.2f}x"])
        if ratio > bound:
            yield f"{label}: {ratio:.2f}x, against at most {bound}x"
    if lines:
        print_table(["Two uses of a channel", "The first", "The second", "Ratio"], lines)


def report_cpu(system):
    def shares(kind, **options):
        """The service's and the subscriber's, over two seconds that begin after the warm-up."""

        def watch(processes):
            def subscriber():
                found.append(cpu_share(processes[1].pid, partial(time.sleep, 2)))

            time.sleep(0.5)
            found.insert(0, cpu_share(system.process.pid, subscriber))

        def method(make, values):
            together(one_way(make, values, **options), watch)

        found = []
        measure(system.store, kind, method, "channel")
        return [100 * share for share in found]

    print("measuring the use of the processor", file=sys.stderr)
    idle, subscriber = shares("4 KiB", pause=3, seconds=0)
    figures = [
        ("a subscriber that waits for a message", subscriber, IDLE_SUBSCRIBER_BOUND),
        ("the service, while no message flows", idle, None),
    ]
    for kind, what in (("4 KiB", "messages of 4 KiB"), ("frame", "frames")):
        share, _ = shares(kind, block=64, seconds=3)
        figures.append((f"the service, while {what} flow", share, idle + SERVICE_BOUND))
    print_table(["Process", "Share of a core"], [[row[0], f"{row[1]:.2f}%"] for row in figures])
    for label, share, bound in figures:
        if bound and share > bound:
            yield f"{label}: {share:.2f}% of a core, against at most {bound:.2f}%"


def main():
    jobs = [*ROWS, *USES, "cpu"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=jobs, default=jobs)
    args = parser.parse_args()
    print(f"{machine()}\n", flush=True)
    with Tensorlib("--capacity", "1GiB") as system:
        # First, as the service would later be freeing what the other jobs have left.
        misses = [*report_cpu(system)] if "cpu" in args.only else []
        misses += report_rows(system.store, [key for key in ROWS if key in args.only], args.rounds)
        misses += report_uses(system.store, [key for key in USES if key in args.only], args.rounds)
    for miss in misses:
        print(f"Target missed: {miss}.")


if __name__ == "__main__":
    main()
