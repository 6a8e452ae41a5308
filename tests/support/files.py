"""Files made by hand, and a reader that takes them in by every route."""

import io
import json
import re
import zipfile

import numpy as np
import pyarrow as pa
import pytest

import tensorlib as tl
from support import comparable
from tensorlib._formats import files

INDEX = "model.safetensors.index.json"


def npy(array, **options):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, **options)
    return file.getvalue()


def zipped(members, method=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def safetensors(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(dtype, shape, *offsets):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def flipped(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


FOUR = npy(np.arange(4, dtype="u1"))


ONE = entry("U8", [1], 0, 1)


NESTED = {
    "z": np.arange(3, dtype="u1"),
    "layers": [{"w": np.arange(6.0).reshape(3, 2)}, "relu"],
    "a.b": np.array([True, False, True]),
    7: {"step": 2**70, "none": None, "empty": {}},
}


def written(value, format, metadata=None):
    return b"".join(files.encode(value, metadata or {}, format).chunks)


_WIDE = {
    "a": np.arange(900.0),
    "none": np.zeros(0),
    "b": np.arange(900, dtype="i2"),
    "c": np.eye(3),
}
_TABLE = {"x": np.arange(900.0), "y": np.arange(900)}
# A file of each kind, with the columns to take from it.
SAMPLES = {
    "npy": (npy(np.arange(999, dtype=">i4").reshape(3, -1).T), None),
    "npy scalar": (npy(np.array(1.5)), None),
    "npy empty": (npy(np.zeros((0, 3))), None),
    "npy of text": (npy(np.array(["a", "bcd"] * 50)), None),
    "safetensors": (written(NESTED, "safetensors", {"step": 1}), None),
    "safetensors, some": (written(_WIDE, "safetensors"), ["c", "a"]),
    "safetensors, an empty one": (written(_WIDE, "safetensors"), ["none"]),
    "safetensors, tiny": (safetensors({"a": ONE}, b"x"), None),
    "npz": (written(NESTED, "npz", {"step": 1}), None),
    "arrow": (written(_TABLE, "arrow"), ["y"]),
    "arrows": (written(_TABLE, "arrows"), None),
    "parquet": (written(_TABLE, "parquet"), None),
    "json": (json.dumps({"data": [[1, 2]] * 99, "dtype": "int8"}).encode(), None),
}


def in_pieces(data, size):
    """A body of unknown length, cut where elements and headers are not."""
    return (data[i : i + size] for i in range(0, len(data), size))


class Reader:
    """Reads bytes by every route, and checks that the routes agree."""

    def __init__(self, store, http, folder):
        self.store, self.http, self.path = store, http, folder / "no-suffix"

    def _uploads(self, data, columns):
        for body in (data, in_pieces(data, max(7, len(data) // 5 | 1))):
            yield self.http.put("/v1/tensors/t", content=body, params={"columns": columns or []})

    def __call__(self, data, columns=None):
        self.path.write_bytes(data)
        self.store.load("t", self.path, columns=columns)
        loaded = self.store.get("t")
        for reply in self._uploads(data, columns):
            assert reply.status_code == 200, reply.text
            sent = self.store.get("t")
            assert sent.version > loaded.version and sent.metadata == loaded.metadata
            assert comparable(sent) == comparable(loaded)
        return loaded

    def refuses(self, data, reason, columns=None):
        """With the reason, and leaving the stored version as it was."""
        version = self.store.put("t", [1]).version
        self.path.write_bytes(data)
        with pytest.raises(tl.TensorlibError, match=reason):
            self.store.load("t", self.path, columns=columns)
        for reply in self._uploads(data, columns):
            assert reply.status_code in (400, 404, 413, 422), reply.text
            assert re.search(reason, reply.json()["detail"]), reply.text
        assert self.store.get("t").version == version and self.store.stats().drafts == 0


@pytest.fixture
def read(store, http, tmp_path):
    return Reader(store, http, tmp_path)


def tensors(physical, permutation=None, values=None):
    """A tensor column, built from its storage as the specification lays it out."""
    values = pa.array(physical.reshape(-1)) if values is None else values
    kind = pa.fixed_shape_tensor(values.type, physical.shape[1:], permutation=permutation)
    rows = pa.FixedSizeListArray.from_arrays(values, physical[0].size)
    return pa.ExtensionArray.from_storage(kind, rows)
