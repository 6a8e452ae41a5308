"""The rows and the bounds of `make bench`, and the tables that are made of its figures."""

from typing import NamedTuple

from . import take
from .jobs import LIGHTER, OURS, SERVICES, medians
from .results import Report, duration
from .systems import SMALL_PAGES, C
from .work import WRITERS


class Bound(NamedTuple):
    """The C path's time is at most so many times that of the quickest of some systems."""

    most: float | None
    systems: tuple[str, ...]
    figure: str = ""  # theirs, where it is not that of the row
    label: str = ""  # what that figure is


class Row(NamedTuple):
    label: str
    job: str
    figure: str
    bounds: tuple[Bound, ...] = ()


def row(label, job, figure, *bounds):
    return Row(label, job, figure, bounds)


PLASMA, SHARED_ARRAY, PRIVATE = ("Plasma",), ("SharedArray",), ("Private memory",)
SMALL = "the same with 4 KiB"
# Every system does the same work in each of these.
READS = [
    row("get 4 KiB", "get 4 KiB", "get", Bound(0.8, SERVICES), Bound(1.25, SHARED_ARRAY)),
    row(
        "get 4 KiB, as a copy",
        "get 4 KiB",
        "copy",
        Bound(0.5, SHARED_ARRAY, "get", "SharedArray's attach"),
    ),
    row("get 1,000 names of 16 KiB", "get 1,000 names", "get", Bound(3.5, PLASMA)),
    row("get those 1,000 names, before letting go", "get 1,000 names", "held", Bound(3.5, PLASMA)),
    row(
        "get those 1,000 names, as copies",
        "get 1,000 names",
        "copy",
        Bound(1.5, PLASMA, "get", "Plasma's batched get"),
        Bound(1.5, PLASMA, "held", "Plasma's batched get, before it lets go"),
    ),
    row("get one dict of 1,000 arrays of 16 KiB", "get a dict", "get"),
    row(
        "get 256 MiB and read it all",
        "get 256 MiB",
        "get",
        Bound(1.1, SERVICES),
        Bound(1.1, PRIVATE),
    ),
    row("see that there is no newer value", "poll", "time", Bound(0.1, PLASMA)),
]
WRITES = [
    row("put 4 KiB", "put 4 KiB", "put", Bound(0.8, SERVICES)),
    row("put 1 MiB", "put 1 MiB", "put", Bound(0.7, PLASMA), Bound(0.8, SERVICES)),
    row("put a 1080p frame", "put a frame", "put", Bound(0.7, SERVICES)),
    row("put 256 MiB", "put 256 MiB", "put", Bound(1.05, SERVICES), Bound(1.25, PRIVATE)),
    row("first put of a frame into a new store", "first put", "time", Bound(0.5, SERVICES)),
    row("put, get and delete 4 KiB", "put 4 KiB", "loop"),
    row("put, get and delete 1 MiB", "put 1 MiB", "loop"),
    row("put, get and delete a frame", "put a frame", "loop"),
    row("put, get and delete 256 MiB", "put 256 MiB", "loop"),
]
SLICES = [
    row("`t[i].numpy()`", "slices", "row", Bound(1, ("torch",))),
    row("`t[i:i + 16, ::2].numpy()`", "slices", "block", Bound(1, ("torch",))),
    row("`bundle[key][i].numpy()`", "slices", "member", Bound(1, ("torch",))),
    row("`t[i].torch()`", "slices", "torch", Bound(2, ("torch",))),
]
# In these two lists, each bound is a line of the table.
OWN = [
    row("get 1 GiB", "get 1 GiB", "large", Bound(3, (C,), "small", SMALL)),
    row("`attach` a `Handle`", "handles", "attach", Bound(1.3, (C,), "get", "`get` by name")),
    row("`attach` a handle's text", "handles", "text", Bound(None, (C,), "get", "`get` by name")),
    row("unpickle a view", "handles", "unpickle", Bound(1.3, (C,), "get", "`get` by name")),
    row(
        "create, fill and seal a frame, in a loop",
        "draft",
        "draft",
        Bound(1.2, (C,), "put", "filling an array and putting it"),
    ),
    *(
        row(f"`{edit}` 1 GiB", "links", f"{edit} large", Bound(1.2, (C,), f"{edit} small", SMALL))
        for edit in ("link", "update", "rename")
    ),
]
TAKES = [
    row(label, "take", f"{label}, scattered", Bound(3, (C,), f"{label}, adjacent", "adjacent rows"))
    for label in take.CASES
]
TRANSFERS = [
    row(
        "a frame through a queue",
        "queue",
        "time",
        Bound(0.2, ("`multiprocessing.Queue`",)),
        Bound(1, ("`torch.multiprocessing`",)),
    ),
    row("load 1 GiB of safetensors", "load", "time", Bound(1, ("`numpy.fromfile`",))),
    row(
        "HTTP download of 256 MiB",
        "download",
        "time",
        Bound(1, ("`http.server`",)),
        Bound(None, ("bare `sendfile`",)),
    ),
    row("HTTP descriptor with a slice", "descriptor", "time", Bound(None, ("an empty route",))),
    row("`import tensorlib`", "import", "time", Bound(1.5, ("`import numpy`",))),
]
ROWS = READS + WRITES + SLICES + OWN + TAKES + TRANSFERS
BY_LABEL = {row.label: row for row in ROWS}
LARGE = [
    BY_LABEL[label]
    for label in (
        "get 256 MiB and read it all",
        "put 1 MiB",
        "put a 1080p frame",
        "put 256 MiB",
        "first put of a frame into a new store",
        "a frame through a queue",
        "load 1 GiB of safetensors",
        "HTTP download of 256 MiB",
    )
]
HEADLINE = [
    BY_LABEL[label]
    for label in (
        "get 4 KiB",
        "get 4 KiB, as a copy",
        "get 1,000 names of 16 KiB",
        "get those 1,000 names, before letting go",
        "get one dict of 1,000 arrays of 16 KiB",
        "get 256 MiB and read it all",
        "put 4 KiB",
        "put a 1080p frame",
        "put 256 MiB",
    )
]
# For each job of the service, its figures: the label, the unit, and the bounds.
SERVICE = {
    "service readers": {
        "copies": ("copies of 1 GiB held by four workers, by PSS", "", 0.9, 1.1),
        "two readers": ("rate of two readers over one", "x", 1.8, None),
        "cpu while reading": ("service's CPU while clients read", "%", None, 1),
    },
    "service life": {
        "idle cpu": ("service's CPU when idle", "%", None, 1),
        "idle memory": ("service's memory when idle, with HTTP", " MB", None, 80),
        "start": ("from its start to the first put", " s", None, 1),
        "stop": ("from SIGTERM to its exit, with an event stream open", " s", None, 2),
        "drain": ("until an idle pool is given back", " s", None, 10),
    },
    "service beside": {
        "p99": ("99th percentile of a small put, beside puts of 1 GiB", " ms", None, 5)
    },
    "service scale": {
        "time at scale": ("time per operation, 100,000 objects over 10,000", "x", None, 1.25),
        "memory at scale": ("service's memory per object, likewise", "x", None, 1.25),
        "recovery": ("restart with 100,000 objects", " s", None, 5),
    },
}


class Tables(Report):
    def times(self, job, figure):
        return medians(self.figures.get(job, {}).get(figure, {}))

    def measured(self, rows):
        return [(row, times) for row in rows if (times := self.times(row.job, row.figure))]

    def other(self, row, bound):
        """The name and the time of what a bound refers to."""
        times = self.times(row.job, bound.figure or row.figure)
        system = min(bound.systems, key=times.get)
        return bound.label or system, times[system]

    def side_by_side(self, name, rows, systems, ratio_to=()):
        """With no ratio, the quickest of each row is in bold."""
        lines = []
        for row, times in self.measured(rows):
            cells = [duration(times.get(system)) for system in systems]
            if ratio_to:
                cells.append(f"{times[C] / self.other(row, Bound(None, ratio_to))[1]:.2f}x")
            else:
                best = duration(min(times[system] for system in systems if system in times))
                cells = [f"**{cell}**" if cell == best else cell for cell in cells]
            lines.append([row.label, *cells])
        self.table(name, ["Work", *systems, *["Ratio"] * bool(ratio_to)], lines)

    def one_by_one(self, name, rows):
        lines = []
        for row, times in self.measured(rows):
            ours = [row.label, *(duration(times.get(system)) for system in OURS)]
            for bound in row.bounds:
                other, time = self.other(row, bound)
                lines.append([*ours, other, duration(time), f"{times[C] / time:.2f}x"])
        self.table(name, ["Work", *OURS, "Beside", "Its time", "Ratio"], lines)

    def takes(self):
        lines = []
        for row, times in self.measured(TAKES):
            _, other = self.other(row, *row.bounds)
            lines.append([row.label, *map(duration, (other, times[C])), f"{times[C] / other:.2f}x"])
        self.table("takes", ["100 rows over HTTP", "Adjacent", "Scattered", "Ratio"], lines)

    def rounds(self):
        """So that a hasty run shows as one. The service's own jobs always have a single round."""
        jobs = (figures for job, figures in self.figures.items() if job not in SERVICE)
        if counts := {len(figure[C]) for figures in jobs for figure in figures.values()}:
            span = " to ".join(map(str, sorted({min(counts), max(counts)})))
            self.blocks["stores run"] += f" Rounds for each row: {span}."

    def writers(self):
        times = [self.times("writers", str(number)) for number in WRITERS]
        lines = [
            [system, *(f"{float(f'{1 / each[system]:.3g}'):,.0f}" for each in times)]
            for system in times[0]
        ]
        heads = [f"{number} writer{'s' * (number > 1)}" for number in WRITERS]
        self.table("writers", ["Puts a second", *heads], lines)

    def service(self):
        lines = []
        for job, figures in SERVICE.items():
            for key, (label, unit, least, most) in figures.items():
                if found := self.times(job, key):
                    lines.append([label, f"{found[C]:.2f}{unit}"])
                    self.judge(label, found[C], unit, most, least)
        self.table("service", ["The service", "Measured"], lines)


def report_of(path):
    report = Tables(path, "stores")
    report.rounds()
    report.side_by_side("headline", HEADLINE, (C, *SERVICES, "SharedArray", "LMDB"))
    report.side_by_side("services", READS + WRITES, (*OURS, *SERVICES), ratio_to=SERVICES)
    report.side_by_side("lighter", READS + WRITES, (C, *LIGHTER))
    report.writers()
    report.side_by_side("slices", SLICES, (*OURS, "torch", "NumPy"), ratio_to=("torch",))
    report.one_by_one("own", OWN)
    report.side_by_side("large", LARGE, (C, SMALL_PAGES, *PRIVATE))
    report.one_by_one("transfers", TRANSFERS)
    report.takes()
    report.service()
    for row, times in report.measured(ROWS):
        for bound in row.bounds:
            other, time = report.other(row, bound)
            report.judge(row.label, times[C] / time, f"x {other}", bound.most)
    return report
