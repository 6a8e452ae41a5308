"""The file that every benchmark writes its figures to, and the report that is made from them."""

import argparse
import datetime
import json
import platform
import re
from pathlib import Path

from .timing import cores

FILE = Path(__file__).with_name("results.json")
FORMAT = 1


def parser_for(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--results", type=Path, default=FILE, help="the file of figures")
    return parser


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu = model[1] if model else platform.machine()
    kernel = platform.release().partition("-")[0]
    return f"{cores()} cores ({cpu}), Linux {kernel}, Python {platform.python_version()}"


def load(path):
    """For each benchmark and each of its jobs: the date, the machine, and the figures."""
    if not path.exists():
        return {}
    content = json.loads(path.read_text())
    if content.get("format") != FORMAT:
        raise ValueError(f"{path} is not of format {FORMAT}; delete it, and measure again")
    return content["benchmarks"]


def save(path, benchmark, job, figures):
    """Replace one job's figures and keep the rest, so that a run may be partial, or cut short."""
    benchmarks = load(path)
    benchmarks.setdefault(benchmark, {})[job] = {
        "date": datetime.date.today().isoformat(),
        "machine": machine(),
        "figures": json.loads(json.dumps(figures), parse_float=lambda x: float(f"{float(x):.5g}")),
    }
    draft = path.with_suffix(".new")
    draft.write_text(json.dumps({"format": FORMAT, "benchmarks": benchmarks}, indent=1) + "\n")
    draft.replace(path)


def duration(seconds):
    if seconds is None:
        return ""
    rounded = float(f"{seconds:.3g}")
    scale, unit = (1e6, "µs") if rounded < 1e-3 else (1e3, "ms") if rounded < 1 else (1, "s")
    return f"{rounded * scale:g} {unit}"


class Report:
    """One benchmark's figures as blocks of Markdown, and how they stand against their bounds."""

    def __init__(self, path, benchmark):
        jobs = load(path).get(benchmark, {})
        self.figures = {job: entry["figures"] for job, entry in jobs.items()}
        runs = sorted({f"on {entry['date']} with {entry['machine']}" for entry in jobs.values()})
        self.blocks = {f"{benchmark} run": f"Measured {', and '.join(runs)}." if runs else ""}
        self.verdicts = []

    def table(self, name, heads, lines):
        rows = (heads, ["---"] * len(heads), *lines) if lines else ()
        self.blocks[name] = "\n".join(f"| {' | '.join(cells)} |" for cells in rows)

    def judge(self, label, value, unit, most=None, least=None):
        for word, bound, sign in (("most", most, 1), ("least", least, -1)):
            if bound is not None:
                verdict = "met" if sign * value <= sign * bound else "MISSED"
                self.verdicts.append(f"{verdict}: {label}: {value:.3g}{unit}, at {word} {bound:g}")

    def __str__(self):
        return "\n\n".join(filter(None, [*self.blocks.values(), "\n".join(sorted(self.verdicts))]))
