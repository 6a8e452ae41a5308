"""Channels beside other ways to stream."""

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

import tensorlib as tl

from .results import Report, duration, parser_for, save
from .streams import DEPTH, STREAMS, Loans
from .systems import Tensorlib
from .timing import FORK, FRAME, KIB, cpu_share, data
from .worker import Worker, require_extension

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
    python_bound: float | None = None


PYTHON = "channel, Python"  # the same stream, in processes that have TENSORLIB_PURE=1
ALL = ("channel", PYTHON, *(name for name in STREAMS if name not in ("channel", "loans")))
_, _, POLLING, SLEEPING, ZMQ, PIPE, QUEUE, OUR_QUEUE = ALL
BYTES_ONLY = (POLLING, SLEEPING, ZMQ, PIPE)
FOR_FRAMES = ("channel", PYTHON, POLLING, SLEEPING, ZMQ, OUR_QUEUE)
FOR_DICTS = ("channel", PYTHON, QUEUE, OUR_QUEUE)
PAIRS = 2 * len(os.sched_getaffinity(0))
ROWS = {
    "latency": Row("latency, 4 KiB, back to back", "4 KiB", round_trips, ALL, (POLLING,), 0.6, 2),
    "flow": Row("steady flow, 4 KiB", "4 KiB", partial(flow, block=64), ALL, BYTES_ONLY, 0.7),
    "paced": Row("latency, 4 KiB, a millisecond apart", "4 KiB", paced, ALL, (SLEEPING,), 1),
    "crowded": Row(
        "latency, 4 KiB, back to back, four processes a core",
        "4 KiB",
        partial(round_trips, pairs=PAIRS),
        ALL,
        BYTES_ONLY,
        None,
    ),
    "crowded-paced": Row(
        "latency, 4 KiB, a millisecond apart, four processes a core",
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
HEADLINE = ("latency", "flow", "frame-latency")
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


def measure_by_name(path, key):
    return list(measure(tl.connect(path), ROWS[key].kind, ROWS[key].method, "channel"))


def percentiles(cases, rounds):
    """Each case's median and 99th percentile. They take turns, so a busy moment favours none."""
    runs = [[case() for case in cases] for _ in range(rounds)]
    samples = map(np.concatenate, zip(*runs, strict=True))
    return [np.percentile(times, (50, 99)).tolist() for times in samples]


def measure_row(system, key, rounds):
    row = ROWS[key]
    with Worker(pure=True) as python:
        cases = [
            partial(python.call, measure_by_name, system.path, key)
            if name == PYTHON
            else partial(measure, system.store, row.kind, row.method, name)
            for name in row.systems
        ]
        return dict(zip(row.systems, percentiles(cases, rounds), strict=True))


def measure_uses(system, key, rounds):
    cases = [partial(measure, system.store, "frame", *case) for case in USES[key][1]]
    return percentiles(cases, rounds)


def measure_cpu(system, key, rounds):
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

    idle, subscriber = shares("4 KiB", pause=3, seconds=0)
    flowing = {kind: shares(kind, block=64, seconds=3)[0] for kind in ("4 KiB", "frame")}
    return {"subscriber": subscriber, "idle": idle, **flowing}


def report_rows(report):
    medians, tails, headline = [], [], []
    for key, row in ROWS.items():
        if not (times := report.figures.get(key)):
            continue
        other = min(row.others, key=lambda name: times[name][0])
        ratio, python = (times[name][0] / times[other][0] for name in ("channel", PYTHON))
        median, tail = ([duration(times[n][i]) if n in times else "" for n in ALL] for i in (0, 1))
        medians.append([row.label, *median, f"{ratio:.2f}x {other}"])
        tails.append([row.label, *tail])
        if key in HEADLINE:
            cells = dict(zip(ALL, median, strict=True))
            headline.append([row.label, *(cells[name] for name in ("channel", *BYTES_ONLY))])
        report.judge(row.label, ratio, f"x {other}", row.bound)
        report.judge(f"{row.label}, Python path", python, f"x {other}", row.python_bound)
    heads = ["Channel", "Python path", *ALL[2:]]
    report.table("channel medians", ["Median", *heads, "Ratio"], medians)
    report.table("channel headline", ["Stream", "tensorlib", *BYTES_ONLY], headline)
    report.table("channel tails", ["99th percentile", *heads], tails)


def report_uses(report):
    lines = []
    for key, (label, _, bound) in USES.items():
        if times := report.figures.get(key):
            ratio = times[0][0] / times[1][0]
            cells = (f"{duration(median)} ({duration(tail)})" for median, tail in times)
            lines.append([label, *cells, f"{ratio:.2f}x"])
            report.judge(label, ratio, "x", bound)
    heads = ["Two uses of a channel: median (99th percentile)", "The first", "The second", "Ratio"]
    report.table("channel uses", heads, lines)


def report_cpu(report):
    lines = []
    if shares := report.figures.get("cpu"):
        for key, label, bound in (
            ("subscriber", "a subscriber that waits for a message", IDLE_SUBSCRIBER_BOUND),
            ("idle", "the service, while no message flows", None),
            ("4 KiB", "the service, while messages of 4 KiB flow", shares["idle"] + SERVICE_BOUND),
            ("frame", "the service, while frames flow", shares["idle"] + SERVICE_BOUND),
        ):
            lines.append([label, f"{shares[key]:.2f}%"])
            report.judge(label, shares[key], "% of a core", bound)
    report.table("channel cpu", ["Process", "Share of a core"], lines)


def report_of(path):
    report = Report(path, "channels")
    for add in (report_rows, report_uses, report_cpu):
        add(report)
    return report


def main():
    # The processor first, as the service would later be freeing what the other jobs have left.
    jobs = {"cpu": measure_cpu} | dict.fromkeys(ROWS, measure_row)
    jobs |= dict.fromkeys(USES, measure_uses)
    parser = parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=jobs, default=jobs)
    args = parser.parse_args()
    require_extension()
    with Tensorlib("--capacity", "1GiB") as system:
        for key in (key for key in jobs if key in args.only):
            print(f"measuring {key}", file=sys.stderr)
            save(args.results, "channels", key, jobs[key](system, key, args.rounds))
    print(report_of(args.results))


if __name__ == "__main__":
    main()
