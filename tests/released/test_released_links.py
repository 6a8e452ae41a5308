"""Links as they were first written. Only add to it."""

import contextlib
import pickle
import subprocess
import tempfile
from pathlib import Path

import pyarrow as pa
import pytest
from support import ROOT, Service, eventually
from support.released import PICKLED_STORE

import tensorlib as tl
from tensorlib._client.connection import forget


@pytest.fixture(scope="module")
def frozen():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, contextlib.chdir(folder):
        subprocess.run(["tar", "-xzof", ROOT / "tests/data/links/store.tar.gz"], check=True)
        with Service("--grace", 0, path=Path(folder, "store")) as service:
            yield service.connect()
        forget(PICKLED_STORE)


def test_the_names_with_a_rename_that_was_cut(frozen):
    assert frozen.list() == ["counter", "new name", "rows", "views"]
    assert all(frozen.info(name).link for name in frozen.list())
    assert frozen.get("new name").tolist() == [3]
    eventually(lambda: frozen.stats().linked == 5 * 4096)


def test_views_of_every_kind(frozen):
    views = frozen.get("views")
    assert {key: views[key].tolist() for key in ("strided", "turned", "words", "new")} == {
        "strided": [[9, 11], [1, 3]],
        "turned": [[0, 4, 8], [1, 5, 9], [2, 6, 10], [3, 7, 11]],
        "words": ["three", None],
        "new": [1, 1],
    }
    assert views["object"].unpickle()[0].tolist() == [0, 1, 2, 3]
    assert (views["plain"], views.metadata, views["strided"].dtype) == (7, {"a": 1}, "int16")
    view, handle = pickle.loads(Path("views.pickle").read_bytes())
    assert view.tolist() == tl.attach(handle).tolist() == [1, 3]


def test_some_rows_of_a_table(frozen):
    expected = pa.table({"n": [1, 2], "word": [None, "two"]}, metadata={"k": "v"})
    assert frozen.get("rows").table().equals(expected, check_metadata=True)


def test_a_mutable_one(frozen):
    frozen.get("counter", writable=True)[0] = 5
    assert (frozen.get("counter").tolist(), frozen.info("counter").metadata) == ([5, 2], {"b": 2})
