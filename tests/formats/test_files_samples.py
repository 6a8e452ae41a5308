"""Files that other projects wrote. $TESTS_SAMPLES names their folder."""

import json
import os
import warnings
from pathlib import Path

import numpy as np
import pytest
from support import comparable, need
from support.files import Reader
from support.tables import kinds, same_table
from test_files_tables import read_by_pyarrow

from tensorlib._core.dtype import KINDS

if "TESTS_SAMPLES" not in os.environ:
    pytest.skip("TESTS_SAMPLES is not set", allow_module_level=True)

FOLDER = Path(os.environ["TESTS_SAMPLES"])
FILES = {p.name: p for p in sorted(FOLDER.glob("*/*")) if not p.name.startswith("LICENSE")}
REFUSED = {
    "py2-objarr.npy": ("pickle", None),
    "py3-objarr.npz": ("pickle", None),
    "generated_duplicate_fieldnames.arrow_file": ("two columns are named", None),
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
    elif path.suffix in (".arrow", ".arrow_file", ".stream", ".parquet"):
        # The upload is compared by its rows, and Python has no date for some of these.
        bundle = store.attach(store.load("t", path)) if "datetime" in name else read(data)
        table = read_by_pyarrow(data)
        same_table(bundle.table(), table)
        store.save("t", tmp_path / "again.arrows")
        again = store.attach(store.load("again", tmp_path / "again.arrows"))
        same_table(again.table(), table)
        assert kinds(again) == kinds(bundle)
    elif name == "structured.npy":
        np.testing.assert_array_equal(read(data).numpy(), np.load(path), strict=True)
    else:
        with warnings.catch_warnings(action="ignore"):  # of a header from Python 2
            theirs = np.load(path)
        arrays = dict(theirs) if path.suffix == ".npz" else {"": theirs}
        found = read(data) if path.suffix == ".npz" else {"": read(data)}
        native = {key: array.astype(array.dtype.name) for key, array in arrays.items()}
        assert comparable(found) == comparable(native)
