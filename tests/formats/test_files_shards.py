"""Models in several safetensors files, with an index."""

import json
import zipfile

import numpy as np
import pytest
from support import comparable
from support.files import (
    INDEX,
    ONE,
    safetensors,
    zipped,
)

import tensorlib as tl

MODEL = {f"layer.{i}": np.full(100, i, "f4" if i % 2 else "u1") for i in (9, 10, 3, 2, 1, 0)}


def folder_of(store, folder, value):
    store.put("source", value, metadata={"format": "pt"})
    (folder := folder / "model").mkdir(exist_ok=True)
    store.save("source", folder / INDEX, shard_size=600)
    return folder, {f"model/{path.name}": path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("value", [MODEL, {"nested": MODEL, "step": 1}], ids=["flat", "nested"])
def test_a_sharded_model_loads_from_its_index_its_folder_or_a_zip(store, read, tmp_path, value):
    folder, files = folder_of(store, tmp_path, value)
    assert len(files) == 4
    for path in (folder, folder / INDEX):
        store.load("m", path)
        assert comparable(store.get("m")) == comparable(value)
    bundle = read(zipped(files | {"model/config.json": b"{}", "model/training_args.pkl": b""}))
    assert comparable(bundle) == comparable(value) and bundle.metadata == {"format": "pt"}
    assert folder_of(store, tmp_path, {"a": np.ones(1)})[1].keys() & files.keys() == {
        f"model/{INDEX}"
    }


def test_a_zipped_shard_is_inflated_once_whatever_the_order(store, tmp_path, monkeypatch):
    store.put("source", MODEL)
    store.save("source", tmp_path / INDEX)
    data = zipped({path.name: path.read_bytes() for path in tmp_path.iterdir()})
    (tmp_path / "m.zip").write_bytes(data)
    opened, real = [], zipfile.ZipFile.open
    monkeypatch.setattr(zipfile.ZipFile, "open", lambda *a: opened.append(a) or real(*a))
    store.load("m", tmp_path / "m.zip")
    assert len(opened) == 3  # the index, the shard's header and its data


def test_a_zipped_model_of_one_file_needs_no_index(read):
    files = {"m/config.json": b"{}", "m/model.safetensors": safetensors({"a": ONE}, b"\7")}
    assert read(zipped(files))["a"].tolist() == [7]


def test_a_sharded_model_that_is_not_whole_is_refused(store, read, http, tmp_path):
    folder, files = folder_of(store, tmp_path, MODEL)
    index = json.loads(files[f"model/{INDEX}"])["weight_map"]
    assert "zip" in http.put("/v1/tensors/t", content=files[f"model/{INDEX}"]).json()["detail"]
    (folder / "short").write_bytes(files[f"model/{index['layer.0']}"][:-1])
    files["model/short"] = (folder / "short").read_bytes()
    for change, reason in [
        ({"extra": "absent"}, "'absent' is missing"),
        ({"extra": "short"}, "short.*truncated"),
        ({"extra": index["layer.0"]}, "lacks 'extra'"),
        ({"layer.9": index["layer.0"]}, "inconsistent"),
        ({"extra": "../outside"}, "not a file beside it"),
    ]:
        text = json.dumps({"weight_map": index | change})
        (folder / INDEX).write_text(text)
        with pytest.raises(tl.InvalidInput, match=reason):
            store.load("m", folder)
        read.refuses(zipped(files | {f"model/{INDEX}": text}), reason)
