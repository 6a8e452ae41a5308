"""Made the archive beside it: run with tests/ on PYTHONPATH, and only once."""

import os
import pickle
import subprocess
import tempfile
from fractions import Fraction
from pathlib import Path

import ml_dtypes
import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from support import Service, released

import tensorlib as tl

ARCHIVE = Path(__file__).resolve().with_name("store.tar.gz")
GRID = np.arange(6, dtype="int32").reshape(3, 2)


def values(store):
    labels = [pa.array(chunk).dictionary_encode() for chunk in (["x", "y"], ["z"])]
    columns = {
        "text": tl.column(["a", None, "é"]),
        "bytes": tl.column([b"\0", b"", None]),
        "ragged": tl.column([GRID, None, GRID[:1]]),
        "halves": tl.column(np.ones(n, ml_dtypes.bfloat16) for n in (2, 0, 1)),
        "records": tl.column([{"k": [1, 2.0]}, "text", None]),
        "chunks": pa.chunked_array(labels),
        "times": np.array(["2020-01-01", "NaT", "2021-02-03"], "M8[D]"),
        "fields": np.array([(1, b"a"), (2, b"bc"), (3, b"")], [("n", ">i2"), ("s", "S2")]),
        "by column": np.asfortranarray(GRID.astype("U1")),
        "numbers": GRID,
    }
    store.put("columns", columns, metadata={"k": 1})
    store.put("words", ["zero", "one", "two"])
    index = pd.Index(["r", "s"], dtype=object, name="row")
    store.put("frame", pd.DataFrame({"x": [0.5, np.nan], "n": [1, 2]}, index))
    field = pa.field("n", pa.int8(), False, {"unit": "m"})
    schema = pa.schema([field, ("t", pa.timestamp("ms", "UTC"))], {"made by": "hand"})
    store.put("table", pa.table({"n": [1, 2], "t": [1000, None]}, schema))
    store.put("object", {"in": tl.pickled({"third": Fraction(1, 3), "arrays": (GRID, GRID.T)})})
    weight = torch.arange(4.0)
    store.put("torch", tl.pickled([weight, weight[2:]]))
    store.put("gone", ["lost"])
    lost = pickle.dumps(store.get("gone"))
    store.delete("gone")
    data, inner = store.get("columns"), store.get("object")["in"]
    return {
        "stored": (store.get("words")[::-2], data["text"], data.rows, data.rows[1:], inner),
        "handles": [str(each.handle) for each in (data["text"][1:], inner)],
        "local": (tl.column([{"a": 1}, None]), data["times"].take([2]), tl.pickled([GRID])),
        "unattachable": pickle.loads(lost),
    }


with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
    os.chdir(folder)
    with Service("--capacity", "8MiB", path=released.PICKLED_STORE) as service:
        for name, value in values(service.connect()).items():
            Path(f"{name}.pickle").write_bytes(pickle.dumps(value, 4))
        service.stop()
    owner = ("--owner=0", "--group=0", "--numeric-owner")
    subprocess.run(["tar", "-czf", ARCHIVE, *owner, *sorted(os.listdir())], check=True)
