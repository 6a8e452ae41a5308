"""The service describes pickled objects, and never opens, serves or makes one."""

import io
import json
import pickle
from pathlib import Path

import numpy as np
import pyarrow as pa
from test_http import npy, problem
from test_http_tables import READERS, array_from, file_of, got

import tensorlib as tl


class Leaves:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickled_object_is_described_and_never_opened_or_served(http, store, tmp_path):
    value = tl.pickled(Leaves(mark := tmp_path / "unpickled"))
    store.put("a", value)
    store.put("b", {"x": np.ones(1), "state": value})
    store.put("c", {"x": np.ones(1), "states": [value]})
    found = got(http, "tensors")
    assert (found["kind"], found["type"], found["nbytes"]) == ("pickled", value.type, value.nbytes)
    assert found["byte_offset"] is found["storage"] is found["shape"] is None
    listed = {"name": "state", "position": 1, "type": value.type, "nbytes": value.nbytes}
    assert got(http, "tensors", "b")["pickled"] == [listed]
    for target in ("a?", "b?", "b?member=state&", "c?take=0&"):
        for format in ("", "npy", "raw", "safetensors", "npz", "json", "arrow", "parquet"):
            reply = http.get(f"/v1/data/{target}{'format=' * bool(format)}{format}")
            assert "pickled object" in problem(reply, 422)
    for target in ("preview/a", "preview/b?member=state", "data/a?slice=0", "data/a?take=0"):
        assert "pickled object" in problem(http.get(f"/v1/{target}"), 400)
    assert got(http, "preview", "c")["grid"]["columns"][1]["cells"] == [f"pickled<{value.type}>"]
    assert array_from(http, name="b", member="x") == 1 and not mark.exists()
    tl.attach(found).unpickle()
    assert mark.exists()


def test_no_upload_makes_a_pickled_object(http, store, tmp_path):
    value = Leaves(mark := tmp_path / "unpickled")
    store.put("real", {"state": tl.pickled(value)})
    real, text = got(http, "tensors", "real"), pickle.dumps(value)
    archive, objects = io.BytesIO(), np.array([value], object)
    np.savez(archive, state=objects)
    refused = [
        text,
        npy(objects),
        archive.getvalue(),
        Path(real["store"], real["file"]).read_bytes(),
        http.get("/v1/objects?name=real").raise_for_status().content,
        json.dumps({"dtype": "pickled<builtins.set>", "shape": [1], "data": [text.hex()]}),
    ]
    for body in refused:
        assert http.put("/v1/tensors/a", content=body).status_code in (400, 422)
    assert http.put("/v1/tensors/a?dtype=pickled<set>", content=text).status_code in (400, 422)
    # A file's note chooses the tree of its bundle, and an extension type may name any class.
    tree = {"dict": [["state", {"pickled": "x"}], ["other", {"value": [3, "builtins.set", 0, 0]}]]}
    marks = {"ARROW:extension:name": "arrow.py_extension_type", "ARROW:extension:metadata": text}
    fields = [pa.field("x", pa.binary(), metadata=marks)]
    table = pa.table([[text]], pa.schema(fields, {"tensorlib": json.dumps({"tree": tree})}))
    for format in READERS:
        if http.put("/v1/tensors/a", content=file_of(table, format)).is_success:
            assert got(http, "tensors")["pickled"] == []
            for target in ("preview/a", "data/a", "data/a?format=json"):
                assert http.get(f"/v1/{target}").status_code < 500
    assert http.put("/v1/tensors/a?dtype=uint8", content=text).json()["kind"] == "tensor"
    assert not mark.exists()
