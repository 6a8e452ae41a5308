"""The published figures are those of the file of results, and the benchmarks still run."""

import ast
import graphlib
import shutil
import sys

import pytest
from support import ROOT

sys.path.append(str(ROOT))
from benchmarks import channels, data, jobs, page, results, snapshots, tables
from benchmarks.systems import PYTHON, C


@pytest.mark.parametrize("path", page.PAGES, ids=lambda path: path.name)
def test_the_page_has_the_figures_of_the_file(path):
    """If this fails, run `make bench-page`."""
    text = path.read_text()
    assert page.BLOCK.search(text)
    assert text == page.filled(text, page.blocks_of(results.FILE))


def test_the_chart_was_drawn_from_the_file():
    assert page.digest(page.points_of(results.FILE)).encode() in page.CHART.read_bytes()


def test_every_table_is_published_once():
    names = [found[2] for path in page.PAGES for found in page.BLOCK.finditer(path.read_text())]
    assert sorted(names) == sorted(page.blocks_of(results.FILE))


def test_every_job_has_figures_and_a_row():
    found = results.load(results.FILE)
    assert set(found["stores"]) == set(jobs.JOBS)
    assert set(found["channels"]) == {"cpu", *channels.ROWS, *channels.USES}
    assert set(found["data"]) == set(data.JOBS)
    assert set(found["snapshots"]) == set(snapshots.CASES)
    assert {row.job for row in tables.ROWS} | {"writers", *tables.SERVICE} == set(jobs.JOBS)


def test_a_partial_run_replaces_its_rows_whole_and_no_others(tmp_path):
    path = tmp_path / "results.json"
    shutil.copy(results.FILE, path)
    job = jobs.JOBS["get 4 KiB"]._replace(systems=(PYTHON, "System calls"))
    results.save(path, "stores", "get 4 KiB", jobs.measure(job, None, rounds=1))
    before, after = (results.load(each) for each in (results.FILE, path))
    del before["stores"]["get 4 KiB"]
    figures = after["stores"].pop("get 4 KiB")["figures"]
    assert after == before
    assert {name: tuple(times) for name, times in figures.items()} == {
        "get": job.systems,
        "copy": job.systems,
    }


def test_a_ratio_is_of_middle_rounds_and_to_the_best_peer_at_its_best(tmp_path):
    rounds = {
        C: [9e-6, 2e-6, 3e-6],
        PYTHON: [5e-6] * 3,
        "Plasma": [8e-6] * 3,
        "Plasma; threads": [1e-6, 4e-6, 7e-6],
        "Vineyard": [6e-6] * 3,
    }
    results.save(path := tmp_path / "results.json", "stores", "put 1 MiB", {"put": rounds})
    report = tables.report_of(path)
    assert "| put 1 MiB | 3 µs | 5 µs | 4 µs | 6 µs | 0.75x |" in report.blocks["services"]
    assert report.verdicts == [
        "MISSED: put 1 MiB: 0.75x Plasma, at most 0.7",
        "met: put 1 MiB: 0.75x Plasma, at most 0.8",
    ]


def test_the_modules_import_each_other_in_no_cycle():
    imports = {}
    for path in ROOT.glob("benchmarks/*.py"):
        imports[path.stem] = {
            node.module or alias.name
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.ImportFrom) and node.level
            for alias in node.names
        }
    assert {"jobs", "results"} <= imports["__main__"]
    graphlib.TopologicalSorter(imports).prepare()
