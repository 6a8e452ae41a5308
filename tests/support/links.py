"""What the tests of links share."""

from collections import OrderedDict
from pathlib import Path

import numpy as np
import pyarrow as pa

import tensorlib as tl
from tensorlib._core import protocol
from tensorlib._core.links import needs_of


def variety(store, rows=50, strided=True):
    """Puts "base", and gives a dict with every kind of view of it, and with new values."""
    state = OrderedDict(weight=np.arange(6, dtype="float32"))
    state._metadata = {"": {"version": 2}}
    words = [None if i == 3 else f"word {i}" for i in range(rows)]
    table = pa.table({"n": range(rows), "word": words}, metadata={"note": "kept"})
    grid = np.arange(rows * 40).reshape(rows, 40)
    pickled = tl.pickled({"array": np.arange(5)})
    store.put("base", {"grid": grid, "table": table, "state": state, "pickled": pickled})
    base = store.get("base")
    grid, words = base["grid"], base["table"]["word"]
    views = {"strided": grid[::-2, 1::3], "broadcast": grid[1].broadcast_to((30, 40))}
    return {
        **(views if strided else {}),
        "whole": grid,
        "tied": grid,
        "turned": grid[3:].T,
        "number": grid[2, 2],
        "empty": grid[:0],
        "table": base["table"],
        "rows": words[2 : rows // 2],
        "stepped": words[::-3],
        "state": base["state"],
        "pickled": base["pickled"],
        "list": [grid[0], 7, "text", None],
        "new": np.ones(3, "int8"),
        "labels": tl.column(["a", "b"]),
    }


def bases_of(store, name):
    return [base.id for base in needs_of(store._link.directory.current(name).manifest)[0]]


def link_part(store, name, source, member=None, index=None):
    """As the command and HTTP do."""
    return store._link_part(protocol.Target(name), source, member, index)


def mapped_from(store, described):
    """A tensor, as a program reads it that has only its HTTP descriptor."""
    raw = Path(store.path, described["file"]).read_bytes()
    place = described["byte_offset"], described["byte_strides"]
    return np.ndarray(described["shape"], described["dtype"], raw, *place)
