"""The commands on columns, tables and pickled objects. They run in this process, for speed."""

import io
import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from rich.cells import cell_len
from support import need
from support.columns import ARROW, NUMPY, exactly

import tensorlib as tl
from tensorlib_service.cli import app

TABLE = pa.table(
    {
        "id": np.arange(50),
        "word": [None if i == 3 else f"w{i}" for i in range(50)],
        "tokens": [list(range(i % 3)) for i in range(50)],
        "score": np.full(50, 0.1, "f4"),
    },
    metadata={"from": "a test"},
)


@pytest.fixture
def run(store, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def command(*args):
        app([*map(str, args), "--store", store.path], standalone_mode=False)
        return capsys.readouterr().out

    return command


def cells(text):
    return [re.split(r" {2,}", line.strip()) for line in text.splitlines()]


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


def test_ls_and_info_tell_each_kind(store, run):
    store.put("column", ["a", "b"])
    store.put("mixed", {"c": tl.column(["a"]), "p": tl.pickled(Trap()), "step": 1})
    store.put("pickled", tl.pickled(Trap()))
    store.put("table", TABLE)
    trap = f"pickled<{Trap.__module__}.Trap>"
    assert [row[:3] for row in cells(run("ls"))[1:]] == [
        ["column", "[2]", "column<large_string>"],
        ["mixed", "2 members", "bundle"],
        ["pickled", "-", trap],
        ["table", "50 rows, 4 columns", "table"],
    ]
    listed = json.loads(run("ls", "--json"))
    kinds = [("column", 2), ("bundle", None), ("pickled", None), ("bundle", 50)]
    assert [(each["kind"], each["rows"]) for each in listed] == kinds
    for each in listed:
        found = json.loads(run("info", each["name"], "--json"))
        assert [member["name"] for member in found["members"] or ()] == (each["members"] or [])
        assert (found["dtype"], found["shape"]) == (each["dtype"], each["shape"])
    assert ["dtype", trap] in cells(run("info", "pickled"))
    assert ["word", "[50]", "column<string>"] in [row[:3] for row in cells(run("info", "table"))]
    assert ["p", "-", trap] in [row[:3] for row in cells(run("show", "mixed"))]


def test_a_pickled_object_is_never_opened(store, run, tmp_path):
    store.put("p", tl.pickled(Trap()))
    store.put("b", {"p": tl.pickled(Trap()), "x": np.arange(2)})
    assert ".unpickle()" in run("show", "p") and ".unpickle()" in run("show", "b", "--member", "p")
    for args in (
        ("show", "p", "--json"),
        ("show", "b", "--json"),
        ("get", "p", tmp_path / "p.npz"),
    ):
        with pytest.raises(tl.UnsupportedType, match="pickled object, which only Python can read"):
            run(*args)
    store.put("t", {"c": tl.column(["a"]), "list": [tl.pickled(Trap())]})
    assert cells(run("show", "t"))[2] == ["0", '"a"', f"pickled<{Trap.__module__}.Trap>"]
    for option in ("--slice", "--take"):
        with pytest.raises(tl.InvalidInput, match="pickled object"):
            run("show", "p", option, 0)
    assert json.loads(run("show", "b", "--member", "x", "--json"))["data"] == [0, 1]


def test_rows_are_a_grid(store, run):
    version = store.put("t", TABLE).version
    title, header, *rows = cells(run("show", "t"))
    assert title == [f"50 rows, 4 columns, version {version}"]
    assert header == ["ROW", *TABLE.column_names]
    assert [row[0] for row in rows] == [*map(str, range(10)), "...", *map(str, range(40, 50))]
    assert cells(run("show", "t", "--take", "-1,3"))[2:] == [
        ["49", "49", '"w49"', "[0]", "0.1"],
        ["3", "3", "null", "[]", "0.1"],
    ]
    assert len(cells(run("show", "t", "--slice", "5:45"))) == 42
    assert cells(run("show", "t", "--slice", "0:0"))[1:] == [header]
    assert cells(run("show", "t", "--slice", 2))[1:4] == [
        ["ROW", "2"],
        ["id", "2"],
        ["word", '"w2"'],
    ]
    word = ("show", "t", "--member", "word", "--slice", "::-10", "--take", "1")
    assert cells(run(*word))[1:] == [["ROW", "word"], ["39", '"w39"']]
    assert json.loads(run(*word, "--json")) == {
        "dtype": "column<string>",
        "shape": [1],
        "data": ["w39"],
    }
    assert run("show", "t", "--member", "id", "--take", "7,0").endswith("\n[7 0]\n")
    with pytest.raises(tl.InvalidInput, match="no row 50 among 50"):
        run("show", "t", "--take", 50)


def test_every_type_is_shown_and_fits_the_terminal(store, run):
    store.put("t", ARROW)
    *grid, remark = run("show", "t").splitlines()
    assert max(map(cell_len, grid)) <= 80
    assert remark.startswith(f"and {len(ARROW) + 1 - len(grid[1].split())} more columns")
    for row in range(5):
        assert [line[0] for line in cells(run("show", "t", "--slice", row))[2:]] == list(ARROW)
    for array in NUMPY.values():
        store.put("t", array)
        assert len(run("show", "t").splitlines()) == 2 + len(np.atleast_1d(array))


def test_a_frames_index_is_shown(store, run):
    store.put("t", need("pandas").DataFrame({"x": [1, 2]}, index=["a", "b"]))
    assert cells(run("show", "t"))[1:3] == [["ROW", "(index)", "x"], ["0", '"a"', "1"]]


def test_get_says_when_it_leaves_the_index_out(store, run, tmp_path, monkeypatch):
    store.put("t", need("pandas").DataFrame({"x": [1, 2]}, index=["a", "b"]))
    monkeypatch.setattr("sys.stderr", said := io.StringIO())
    run("get", "t", tmp_path / "t.npz")
    assert said.getvalue().startswith("warning: the index of the table is not saved")


def test_rows_cannot_drive_the_terminal(store, run):
    text = "\x1b[2J\x9b\n\u202e\x7f" + "模" * 10_000
    typed = pa.array([{text: 1}] * 2)
    store.put("t", {text: tl.column([text, text]), "typed": typed, "list": [text, {text: 1}]})
    store.put("typed", typed)
    for args in (("t",), ("t", "--slice", 0), ("t", "--member", text)):
        lines = run("show", *args).splitlines()
        assert all(line.isprintable() and cell_len(line) <= 80 for line in lines), lines
        assert r"\u001b[2J\x9b" in lines[2]
    for args in (("ls",), ("info", "t"), ("info", "typed"), ("show", "typed")):
        assert all(map(str.isprintable, run(*args).split("\n")))


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ((), range(50)),
        (("--slice", 4), [4]),
        (("--slice", "9:2:-3"), [9, 6, 3]),
        (("--take", "7,0,3,7"), [7, 0, 3, 7]),
    ],
)
def test_get_saves_rows_with_their_schema(store, run, tmp_path, options, rows):
    store.put("t", TABLE)
    said = json.loads(run("get", "t", path := tmp_path / "t.arrow", *options, "--json"))
    found = pa.ipc.open_file(path).read_all()
    assert found.equals(TABLE.take(list(rows))) and found.schema.metadata[b"from"] == b"a test"
    assert 12 * len(rows) < said["nbytes"] <= store.info("t").nbytes
    store.put("t", array := np.arange(50).astype("U2"))
    run("get", "t", path := tmp_path / "t.npy", *options)
    assert exactly(np.load(path)) == exactly(array[list(rows)])


def test_put_reports_its_way_through_a_folder_of_shards(store, run, tmp_path, monkeypatch):
    table = pa.table({"id": np.arange(60_000), "word": np.arange(60_000).astype(str)})
    for i in range(3):
        pq.write_table(table.slice(20_000 * i, 20_000), tmp_path / f"part-{i}.parquet")
    steps = []
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setattr("rich.progress.Progress.update", lambda *_, **step: steps.append(step))
    run("put", "t", tmp_path)
    assert store.get("t").table().equals(table)
    done = [step["completed"] for step in steps]
    assert done == sorted(done) and done[0] < done[-1] == steps[-1]["total"]
