"""Rewrite the tables of the manual and the README, and draw the chart, from the file of results.

In a page, all between `<!-- generated: NAME -->` and `<!-- end -->` is replaced by that block.
"""

import hashlib
import json
import re

from . import channels, data, snapshots, stalls, tables
from .results import FILE
from .systems import C
from .worker import ROOT

PAGES = (ROOT / "README.md", ROOT / "docs/reference/performance.md")
CHART = ROOT / "docs/reference/performance.png"
BLOCK = re.compile(r"^(<!-- generated: (.*?) -->\n).*?^(<!-- end -->)", re.M | re.S)
# Besides colours that the colour-blind can tell apart, each system has a shape.
MARKS = {
    C: ("#0057d9", "o"),
    "Plasma": ("#d55e00", "s"),
    "Vineyard": ("#cc79a7", "D"),
    "SharedArray": ("#009e73", "^"),
    "LMDB": ("#555555", "X"),
}


def blocks_of(path):
    reports = (module.report_of(path) for module in (tables, channels, data, snapshots, stalls))
    return {name: block for report in reports for name, block in report.blocks.items()}


def filled(text, blocks):
    return BLOCK.sub(lambda m: f"{m[1]}\n{blocks[m[2]] or 'Not measured.'}\n\n{m[3]}", text)


def points_of(path):
    """For each row of the chart, each system's time."""
    found = tables.Tables(path, "stores").measured(tables.READS + tables.WRITES)
    return {
        row.label: {name: times[name] for name in MARKS if name in times}
        for row, times in found
        if row.figure != "loop"
    }


def digest(points):
    """Kept in the image, whose pixels depend on the fonts, to show what it was drawn from."""
    return hashlib.sha256(json.dumps(points).encode()).hexdigest()


def draw(points, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.5, 1.3 + 0.34 * len(points)), layout="constrained")
    axes = figure.subplots()
    axes.axvline(1, color=MARKS[C][0], label=C)
    for shift, (name, (color, shape)) in enumerate(list(MARKS.items())[1:]):
        rows = [(i, times) for i, times in enumerate(points.values()) if name in times]
        heights = [i + 0.13 * (shift - 1.5) for i, _ in rows]
        ratios = [times[name] / times[C] for _, times in rows]
        axes.scatter(ratios, heights, color=color, marker=shape, label=name, zorder=3)
    for i in range(0, len(points), 2):
        axes.axhspan(i - 0.5, i + 0.5, color="#f2f2f2", zorder=0)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.tick_params(which="minor", labelbottom=False)
    axes.set_yticks(range(len(points)), list(points))
    axes.set_ylim(len(points) - 0.5, -0.5)
    axes.set_xlabel("time over tensorlib's: left of the line is faster, right of it is slower")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=len(MARKS), frameon=False)
    figure.savefig(path, dpi=110, metadata={"Software": None, "Description": digest(points)})


def main():
    blocks = blocks_of(FILE)
    for page in PAGES:
        page.write_text(filled(page.read_text(), blocks))
    draw(points_of(FILE), CHART)


if __name__ == "__main__":
    main()
