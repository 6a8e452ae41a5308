"""Files that other projects wrote. $TESTS_SAMPLES names their folder."""

import json
import os
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import comparable, need
from support.files import Reader

import tensorlib as tl
from tensorlib._core.dtype import KINDS

if "TESTS_SAMPLES" not in os.environ:
    pytest.skip("TESTS_SAMPLES is not set", allow_module_level=True)

FOLDER = Path(os.environ["TESTS_SAMPLES"])
FILES = {p.name: p for p in sorted(FOLDER.glob("*/*")) if not p.name.startswith("LICENSE")}
REFUSED = {
    "py2-objarr.npy": ("pickle", None),
    "py3-objarr.npz": ("pickle", None),
    "structured.npy": ("structured", None),
    "generated_nested.arrow_file": ("nulls", ["fixedsizelist_nullable"]),
    "generated_nested.stream": ("nulls", ["fixedsizelist_nullable"]),
    "fixed-size-list-struct.parquet": ("not a tensor", None),
}


@pytest.mark.parametrize("name", FILES)
def test_a_sample_has_the_right_values_or_the_right_refusal(store, http, tmp_path, name):
    read, path = Reader(store, http, tmp_path), FILES[name]
    data = path.read_bytes()
    if name in REFUSED:
        read.refuses(data, *REFUSED[name])
    elif path.suffix == ".safetensors":
        bundle, theirs = read(data), dict(need("safetensors").deserialize(data))
        assert bundle.keys() == theirs.keys()
        for key, array in bundle.numpy().items():
            found = KINDS[array.dtype.name].safetensors, [*array.shape], array.tobytes()
            assert found == (theirs[key]["dtype"], theirs[key]["shape"], theirs[key]["data"])
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        assert bundle.metadata == header.get("__metadata__", {})
    elif path.suffix == ".arrow":
        read.refuses(data, "choose among")
        table = pa.ipc.open_file(path).read_all()
        (column,) = [f.name for f in table.schema if pa.types.is_fixed_size_list(f.type)]
        assert read(data, [column])[column].tolist() == table[column].to_pylist()
    elif path.suffix in (".arrow_file", ".parquet"):
        is_arrow = path.suffix == ".arrow_file"
        table = pa.ipc.open_file(path).read_all() if is_arrow else pq.ParquetFile(path).read()
        for key, column in zip(table.column_names, table.columns, strict=True):
            try:
                store.put("theirs", column)
            except tl.TensorlibError:
                read.refuses(data, "not a tensor|nulls|differ in length|two columns", [key])
            else:
                if table.column_names.count(key) == 1:
                    assert comparable(read(data, [key])[key]) == comparable(store.get("theirs"))
    else:
        with warnings.catch_warnings(action="ignore"):  # of a header from Python 2
            theirs = np.load(path)
        arrays = dict(theirs) if path.suffix == ".npz" else {"": theirs}
        found = read(data) if path.suffix == ".npz" else {"": read(data)}
        native = {key: array.astype(array.dtype.name) for key, array in arrays.items()}
        assert comparable(found) == comparable(native)
