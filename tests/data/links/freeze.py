"""Made the archive beside it: run with tests/ on PYTHONPATH, and only once."""

import os
import pickle
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
from support import Service, released
from support.links import link_part

import tensorlib as tl

ARCHIVE = Path(__file__).resolve().with_name("store.tar.gz")


def fill(store):
    words = pa.table(
        {"n": [0, 1, 2, 3], "word": ["zero", None, "two", "three"]}, metadata={"k": "v"}
    )
    grid = np.arange(12, dtype="int16").reshape(3, 4)
    store.put("base", {"grid": grid, "table": words, "object": tl.pickled([grid[0]])})
    base = store.get("base")
    views = {"strided": base["grid"][::-2, 1::2], "turned": base["grid"].T}
    others = {"words": base["table"]["word"][::-2], "object": base["object"], "plain": 7}
    store.link("views", {**views, **others, "new": np.ones(2, "uint8")}, metadata={"a": 1})
    link_part(store, "rows", "base", "table", "1:3")
    store.delete("base")
    store.put("counter", [1, 2], mutable=True)
    store.update("counter", metadata={"b": 2})
    first = store.put("old name", [3])
    store.rename("old name", "new name")
    return first, store.get("views")["strided"][1]


with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
    os.chdir(folder)
    with Service("--capacity", "8MiB", path=released.PICKLED_STORE) as service:
        first, view = fill(service.connect())
        Path("views.pickle").write_bytes(pickle.dumps((view, str(view.handle)), 4))
        service.stop()
    os.link(f"store/objects/{first.id}", "store/names/old name")  # as if the rename had been cut
    owner = ("--owner=0", "--group=0", "--numeric-owner")
    subprocess.run(["tar", "-czf", ARCHIVE, *owner, *sorted(os.listdir())], check=True)
