"""Made the files beside it: run with the released code and tests/ on PYTHONPATH, and only once."""

import json
import os
import pickle
import subprocess
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
from support import Service, released

import tensorlib as tl
from tensorlib._errors import BadIndexText
from tensorlib._shm.objectfile import NewerFormat
from tensorlib_service.cli import app


def without_prose(node):
    if isinstance(node, list):
        return [without_prose(item) for item in node]
    if not isinstance(node, dict):
        return node
    prose = [key for key in ("description", "summary", "title") if isinstance(node.get(key), str)]
    return {key: without_prose(item) for key, item in node.items() if key not in prose}


def write(name, tree):
    """One line for each entry at the top."""
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in tree.items())
    (released.DATA / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def values(store):
    grid = np.arange(24, dtype="int32").reshape(4, 6)
    handle = store.put("grid", grid, metadata={"epoch": 3})
    store.put("model", {"encoder": {"w": grid / 2, 7: "text"}, "layers": [np.ones(2, "uint8")]})
    store.put("counter", np.zeros(2, "int64"), mutable=True)
    store.put("gone", {"w": grid})
    tensor, model, gone = store.get("grid"), store.get("model"), store.get("gone")
    lost = pickle.dumps((gone["w"][1:3], gone))
    del gone
    store.delete("gone")
    store.put("gone", {"w": -grid})
    queue = store.queue("jobs", maxsize=2)
    queue.put(np.arange(3))
    errors = [getattr(tl, name) for name in tl.__all__] + [BadIndexText, NewerFormat]
    errors = [kind for kind in errors if isinstance(kind, type) and issubclass(kind, Exception)]
    plain = pickle.dumps({kind.__name__: kind("the cause; the remedy") for kind in errors}, 4)
    Path("errors.pickle").write_bytes(plain)
    from tensorlib.dask import NodeStore  # only now, as Dask changes how errors are pickled

    return {
        "tensor": tensor,
        "views": (tensor[::-2, 1::2], tensor.T, tensor[1, 2], model["encoder"]["w"][0]),
        "writable": store.get("counter", writable=True),
        "shared": store.share(grid + 100),
        "local": (tl.from_dlpack(grid)[:, ::3], tl.from_dlpack(np.ones(2, ml_dtypes.bfloat16))),
        "unattachable": pickle.loads(lost),
        "bundles": (model, model["encoder"]),
        "store": store,
        "queue": queue,
        "handles": (handle, tensor[1:, 0].handle, model["encoder"].handle),
        "layout": tl.Layout((10, 10))[1::2, ::-3],
        "infos": (store.info("grid"), store.info("model")),
        "stats": store.stats(),
        "events": (tl.Event("put", "grid", 1), tl.Event("missed")),
        "node-store": NodeStore(path=released.PICKLED_STORE, capacity="8MiB"),
        "node-store-peers": NodeStore(["127.0.0.1/32"], token="s" * 32, port=8471),
    }


with Service(http=True) as service:
    write("openapi.json", without_prose(service.http().get("/openapi.json").json()))
    write("python.json", released.python_interface(service.connect()))
write("cli.json", released.cli_interface(app))

with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
    os.chdir(folder)
    with Service("--capacity", "8MiB", path=released.PICKLED_STORE) as service:
        held = values(service.connect(timeout=7))
        for name, value in held.items():
            Path(f"{name}.pickle").write_bytes(pickle.dumps(value, 4))
        service.stop()
    archive = released.DATA / "pickles.tar.gz"
    owner = ("--owner=0", "--group=0", "--numeric-owner")
    subprocess.run(["tar", "-czf", archive, *owner, *sorted(os.listdir())], check=True)
write("dask.json", released.dask_interface())
