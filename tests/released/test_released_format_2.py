"""Objects in format 2, and pickles of their classes, as they were first written. Only add to it."""

import contextlib
import pickle
import subprocess
import tempfile
from datetime import UTC, date, datetime
from fractions import Fraction
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from support import ROOT, Service, address, is_in_store, need
from support.released import PICKLED_STORE, needs_its_numpy

import tensorlib as tl
from tensorlib._client.connection import forget

GRID = [[0, 1], [2, 3], [4, 5]]


@pytest.fixture(scope="module")
def frozen():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, contextlib.chdir(folder):
        subprocess.run(["tar", "-xzof", ROOT / "tests/data/format-2/store.tar.gz"], check=True)
        with Service(path=Path(folder, "store")) as service:
            yield service.connect()
        forget(PICKLED_STORE)


def load(name):
    return pickle.loads(pickle.dumps(pickle.loads(Path(f"{name}.pickle").read_bytes())))


def test_columns(frozen):
    assert frozen.list() == ["columns", "frame", "object", "table", "torch", "words"]
    assert frozen.get("words", kind=tl.Column).tolist() == ["zero", "one", "two"]
    data = frozen.get("columns")
    assert {key: member.tolist() for key, member in data.items()} == {
        "text": ["a", None, "é"],
        "bytes": [b"\0", b"", None],
        "ragged": [GRID, None, GRID[:1]],
        "halves": [[1, 1], [], [1]],
        "records": [{"k": [1, 2.0]}, "text", None],
        "chunks": ["x", "y", "z"],
        "times": [date(2020, 1, 1), None, date(2021, 2, 3)],
        "fields": [(1, b"a"), (2, b"bc"), (3, b"")],
        "by column": [["0", "1"], ["2", "3"], ["4", "5"]],
        "numbers": GRID,
    }
    row = data.rows[0]
    assert (row["ragged"].dtype.name, row["halves"].dtype.name) == ("int32", "bfloat16")
    assert data["fields"].numpy().dtype == np.dtype([("n", ">i2"), ("s", "S2")])
    assert (data.metadata, data["chunks"].arrow().num_chunks) == ({"k": 1}, 2)


def test_a_table(frozen):
    field = pa.field("n", pa.int8(), False, {"unit": "m"})
    schema = pa.schema([field, ("t", pa.timestamp("ms", "UTC"))], {"made by": "hand"})
    times = [datetime.fromtimestamp(1, UTC), None]
    expected = pa.table({"n": [1, 2], "t": times}, schema)
    assert frozen.get("table").table().equals(expected, check_metadata=True)


def test_a_frame_with_its_index(frozen):
    data = frozen.get("frame")
    assert (list(data), type(data["x"])) == (["x", "n"], tl.Tensor)
    assert data.table().to_pydict() == {"x": [0.5, None], "n": [1, 2], "row": ["r", "s"]}
    need("pandas")
    frame = data.pandas()
    assert (frame.index.name, frame["n"].to_dict()) == ("row", {"r": 1, "s": 2})
    assert np.array_equal(frame["x"], [0.5, np.nan], equal_nan=True)


def test_a_pickled_object(frozen):
    stored = frozen.get("object")["in"]
    found = stored.unpickle()
    assert (stored.type, found["third"]) == ("builtins.dict", Fraction(1, 3))
    assert [found["arrays"][0].tolist(), found["arrays"][1].T.tolist()] == [GRID, GRID]
    assert all(is_in_store(address(array), frozen) for array in found["arrays"])


@pytest.mark.slow
def test_pickled_torch_tensors(frozen):
    need("torch")
    whole, half = frozen.get("torch").unpickle()
    assert (whole.tolist(), half.data_ptr()) == ([0, 1, 2, 3], whole.data_ptr() + 8)
    assert is_in_store(whole.data_ptr(), frozen)


def test_pickles_and_handles_of_stored_values(frozen):
    words, text, rows, tail, stored = load("stored")
    assert (words.name, words.tolist(), text.tolist()) == (
        "words",
        ["two", "zero"],
        ["a", None, "é"],
    )
    assert (type(rows), len(rows), rows[2]["chunks"]) == (tl.Rows, 3, "z")
    assert (tail["bytes"].tolist(), tail["numbers"].tolist()) == ([b"", None], GRID[1:])
    column, attached = map(tl.attach, load("handles"))
    assert column.tolist() == [None, "é"]
    assert stored.unpickle()["third"] == attached.unpickle()["third"] == Fraction(1, 3)

    lost = load("unattachable")
    assert (type(lost), lost.name, len(lost)) == (tl.Column, "gone", 1)
    with pytest.raises(tl.NotFound, match="is gone"):
        lost[0]


@needs_its_numpy  # whose own pickles of arrays these hold
def test_pickles_of_values_in_no_store(frozen):
    records, times, local = load("local")
    assert (records.tolist(), times.tolist()) == ([{"a": 1}, None], [date(2021, 2, 3)])
    assert local.unpickle()[0].tolist() == GRID
