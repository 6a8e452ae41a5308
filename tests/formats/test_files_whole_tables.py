"""Whole tables through files and folders, with pyarrow and pandas as the judges."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import comparable, need
from support.tables import every_type, frames, kinds, same_frame, same_table, subtest
from test_files_tables import read_by_pyarrow, written

import tensorlib as tl
from tensorlib._formats import table_writing, tables

SUFFIXES = ["arrow", "arrows", "parquet"]


def load(store, path, **options):
    return store.attach(store.load("loaded", path, **options))


def saved_and_loaded(store, value, path, **options):
    original = store.attach(store.put("saved", value, **options))
    store.save("saved", path)
    return original, load(store, path)


@pytest.mark.parametrize("kind", ["file", "stream"])
def test_every_type_is_read_as_pyarrow_reads_it(read, kind):
    (batch,) = every_type().to_batches()
    data = written([batch[:3], batch[:0], batch[3:]], kind, "zstd")
    same_table(read(data).table(), read_by_pyarrow(data))
    names = ["c15", "c2", "c12"]
    same_table(read(data, names).table(), read_by_pyarrow(data).select(names))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_type_is_saved_and_comes_back(store, tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(table_writing, "CHUNK", 4000)  # in several batches
    table, path = every_type(), tmp_path / f"t.{suffix}"
    for field in table.schema if suffix == "parquet" else ():
        try:
            store.save(store.put("one", table.select([field.name])).name, path)
        except tl.UnsupportedType as error:
            assert f"column {field.name!r}: Parquet cannot hold" in str(error)
            table = table.drop_columns(field.name)
    assert table.num_columns > 25
    original, loaded = saved_and_loaded(store, table, path, metadata={"note": "a", "n": 1})
    same_table(loaded.table(), table)
    assert (kinds(loaded), loaded.metadata) == (kinds(original), {"note": "a", "n": 1})


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_file_has_no_note_unless_it_needs_one(store, tmp_path, suffix):
    path, table = tmp_path / f"t.{suffix}", pa.table({"t": ["a", None]}, metadata={"k": "v"})
    for value in (table, frames()["ordinary"]):
        original, _ = saved_and_loaded(store, value, path)
        same_table(read_by_pyarrow(path.read_bytes()), original.table())


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_columns_and_dicts_of_them_come_back(store, tmp_path, suffix):
    record = np.dtype([("n", ">i2"), ("v", "f4", (2,)), ("s", "S3")])
    columns = {
        "text": tl.column(["a", None]),
        "whole": tl.column([1, 2]),
        "square": tl.column([np.ones(2, "f4")] * 2),
        "boxes": tl.column([np.ones((n, 4), "u1") for n in (0, 2)]),
        "complex": tl.column([np.array([1j]), None]),
        "records": tl.column([{"a": 1}, {"b": [2.5]}]),
        "names": np.array([["a", "b\0c"], ["", "é"]], "U9"),
        "days": np.array(["2024-01-01", "NaT"], "M8[s]"),
        "fields": np.array([(1, [np.nan, 2], b"x")] * 2, record),
    }
    nested = {"inner": {7: columns["text"], "x": np.ones((2, 2, 2))}, "step": 3}
    for value in (columns, nested, columns["square"], columns["names"], np.array("one")):
        original, loaded = saved_and_loaded(store, value, tmp_path / f"t.{suffix}")
        assert comparable(loaded) == comparable(original)


@pytest.mark.parametrize("suffix", ["arrow", "parquet"])
def test_frames_are_saved_and_come_back(store, tmp_path, suffix):
    for name, frame in frames().items():
        if (name, suffix) == ("dtypes", "parquet"):  # which pandas cannot write either
            frame = frame.drop(columns="bins")
        with subtest(name):
            original, loaded = saved_and_loaded(store, frame, tmp_path / f"t.{suffix}")
            same_frame(loaded.pandas(), frame)
            same_table(loaded.table(), original.table())
            assert kinds(loaded) == kinds(original)
    frame = frames()["levels"]
    saved_and_loaded(store, frame, path := tmp_path / f"t.{suffix}")
    same_frame(load(store, path, columns=["t"]).pandas(), frame[["t"]])


@pytest.mark.filterwarnings("ignore:The DataFrame has")
@pytest.mark.parametrize("format", ["parquet", "feather"])
def test_files_of_pandas_are_read_as_pandas_reads_them(store, tmp_path, format):
    theirs, path = getattr(need("pandas"), f"read_{format}"), tmp_path / "t"
    unlike = [
        "sparse",
        "bins",
        "arrow lists",
        "mixed",
        "dicts",
        "alike",
        "pairs",
        "images",
        "boxes",
    ]
    for name, frame in frames().items():
        if name in ("dtypes", "objects", "no rows"):
            frame = frame.drop(columns=unlike, errors="ignore")
        if name != "level labels":  # which pandas cannot read back
            with subtest(name):
                getattr(frame, f"to_{format}")(path)
                same_frame(load(store, path).pandas(), theirs(path))
                same_table(load(store, path).table(), read_by_pyarrow(path.read_bytes()))
    getattr(frames()["levels"], f"to_{format}")(path)
    # An index of numbers was a member in the first release.
    assert kinds(load(store, path))[::2] == [("x", tl.Tensor), ("__index_level_1__", tl.Tensor)]
    same_frame(load(store, path, columns=["t"]).pandas(), theirs(path, columns=["t"]))
    chosen = load(store, path, columns=["k", "x"])
    assert list(chosen) == chosen.table().column_names == ["k", "x"]


@pytest.mark.parametrize("kind", ["file", "stream"])
def test_nested_fields_keep_their_names_beside_a_dictionary_that_is_left_out(read, kind):
    words = pa.array(["a"]).dictionary_encode()
    batch = pa.record_batch({"w": words, "s": [{"a": 1, "b": ["x"]}]})
    assert read(written([batch], kind), ["s"])["s"].tolist() == batch["s"].to_pylist()


@pytest.mark.parametrize("kind", ["file", "parquet"])
def test_numbers_are_decoded_once_unless_a_late_row_differs(store, tmp_path, monkeypatch, kind):
    path, reads, read = tmp_path / "t", [], tables.read
    monkeypatch.setattr(tables, "read", lambda *given: reads.append(given) or read(*given))
    cases = [(1, None), ([1], [1, 2]), ([1], [None]), ([1], None), ([[1]], [[]])]
    for usual, last in [*cases, ([1], [1]), (1, 1)]:
        table = pa.table({"n": range(1000), "x": [usual] * 999 + [last]})
        path.write_bytes(written(table.to_batches(300), kind))
        reads.clear()
        bundle = load(store, path, columns=iter("nx"))
        assert bundle.table().to_pydict() == table.to_pydict()
        assert (type(bundle["x"]), len(reads)) == ((tl.Tensor, 1), (tl.Column, 2))[usual != last]
    table = pa.table({"x": [[]] * 999 + [[1]]})  # taken for a tensor of no bytes
    path.write_bytes(written(table.to_batches(300), kind))
    assert load(store, path)["x"].tolist() == table["x"].to_pylist()


def test_a_map_keeps_the_name_that_parquet_gives_its_entries(read, store, tmp_path):
    maps = pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8()))
    table = read_by_pyarrow(data := written([pa.record_batch({"m": maps})], "parquet"))
    same_table(read(data).table(), table)
    same_table(saved_and_loaded(store, table, tmp_path / "t.arrow")[1].table(), table)
    table = pa.table({"m": pa.array([[(1, 2)]], pa.map_(pa.int8(), pa.int8())), "l": [["a"]]})
    pq.write_table(table, path := tmp_path / "old.parquet", use_compliant_nested_type=False)
    same_table(load(store, path).table(), pq.read_table(path))


def test_a_note_does_not_outlive_a_change_by_another_program(store, tmp_path):
    path = tmp_path / "t.parquet"
    saved_and_loaded(store, {"s": np.array(["ab"]), "t": np.array([1], "M8[s]")}, path)
    table = pq.read_table(path)
    longer = pa.array(["longer"], table["s"].type)
    for changed in (table.set_column(0, "s", longer), table.set_column(1, "t", [["text"]])):
        pq.write_table(changed, path)
        assert load(store, path).table().to_pylist() == changed.to_pylist()


def test_dictionaries_that_differ_or_grow(read, store, tmp_path):
    parts = [pa.array(words).dictionary_encode() for words in (["a", "b"], ["a", "b", "c"], ["z"])]
    batches = [pa.record_batch({"n": range(len(part)), "w": part}) for part in parts]
    for kind, options in [("stream", {"emit_dictionary_deltas": True}), ("parquet", {})]:
        data = written(batches, kind, **options)
        same_table(read(data).table(), read_by_pyarrow(data))
    _, loaded = saved_and_loaded(store, pa.Table.from_batches(batches), tmp_path / "t.arrow")
    assert loaded["w"].tolist() == [*"ababcz"]


def shard(folder, name, **columns):
    path, batch = folder / name, pa.record_batch(columns)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(written([batch], "file" if name.endswith(".arrow") else "parquet"))


@pytest.mark.parametrize("suffix", [".parquet", ".arrow", ""])
def test_a_folder_is_one_table_in_numeric_order(store, tmp_path, suffix):
    for i in range(12):
        words = pa.array([f"w{i}"]).dictionary_encode()
        shard(tmp_path, f"part-{i}{suffix}", n=[i], w=words, ids=[[1] * (1 + i // 11)])
    for stray in ("_SUCCESS", "README.md", "LICENSE", ".part-0.parquet.crc", "state.json"):
        (tmp_path / stray).write_text("{}")
    shard(tmp_path, "_temporary/part-0.parquet", other=[1])
    bundle = load(store, tmp_path)
    assert kinds(bundle) == [("n", tl.Tensor), ("w", tl.Column), ("ids", tl.Column)]
    assert bundle["n"].tolist() == list(range(12))
    assert bundle["w"].tolist() == [f"w{i}" for i in range(12)]


def test_shards_may_differ_in_ways_that_change_no_value(store, tmp_path):
    def codes(count, kind):
        return pa.DictionaryArray.from_arrays(
            pa.array([count - 1], kind), [*map(str, range(count))]
        )

    shard(tmp_path, "0.arrow", t=[None], c=codes(2, pa.int8()), odd=[1])
    shard(tmp_path, "1.arrow", c=codes(200, pa.int16()), t=["a"], odd=["a"], more=[1])
    found = load(store, tmp_path, columns=["t", "c"]).table()
    assert found.to_pydict() == {"t": [None, "a"], "c": ["1", "199"]}
    with pytest.raises(tl.InvalidInput, match=r"'1.arrow' has the column 'more', and '0.arrow'"):
        load(store, tmp_path)
    with pytest.raises(tl.InvalidInput, match=r"'odd' is 'int64' in '0.arrow' and 'string' in"):
        load(store, tmp_path, columns=["odd"])


def test_shards_of_bytes_that_mean_different_things_are_not_mixed(store, tmp_path):
    def folder(*shards):
        for i, rows in enumerate(shards):
            store.save(store.put("shard", {"x": tl.column(rows)}).name, tmp_path / f"{i}.arrow")
        return load(store, tmp_path)["x"].tolist()

    assert folder([None], [{"a": 1}]) == [None, {"a": 1}]
    assert folder([{"a": 1}], [None]) == [{"a": 1}, None]
    for shards in ([b"a"], [{"a": 1}]), ([np.ones(2, "c8")], [np.ones(1, "c16")]):
        with pytest.raises(tl.InvalidInput, match=r"the shards differ.*(records|complex128)"):
            folder(*shards)


def test_shards_of_dicts_lose_no_plain_value(store, tmp_path):
    for i in range(2):
        store.put("shard", {"x": np.arange(2), "step": i})
        store.save("shard", tmp_path / f"{i}.parquet")
    with pytest.raises(tl.InvalidInput, match="other plain values"):
        store.load("all", tmp_path)
    assert store.attach(store.load("all", tmp_path, columns=["x"]))["x"].tolist() == [0, 1, 0, 1]


def test_a_folder_that_is_not_one_table_says_why(store, tmp_path):
    listing = {"_data_files": [{"filename": "../a.arrow"}]}
    for i, (names, texts, reason) in enumerate(
        [
            ([], {"README.md": ""}, "without Parquet or Arrow files"),
            (["year=2024/a.parquet"], {}, "partitioned.*'year=2024'.*read_table"),
            (["a.parquet", "data/a.parquet"], {}, "in the folder 'data'"),
            (["train-0-of-1.parquet", "test-0-of-1.parquet"], {}, "several sets of shards"),
            (["a.parquet"], {"b.parquet": "PAR1 and no more"}, "shard 'b.parquet'.*damaged"),
            (["a.parquet"], {"b.parquet": "version https://git-lfs"}, "shard 'b.parquet'.*LFS"),
            (["a.arrow"], {"state.json": json.dumps(listing)}, "not a name in the folder"),
            ([], {"state.json": json.dumps(listing).replace("../", "")}, "'a.arrow'.*missing"),
            (["a.arrow"], {"state.json": '{"_data_files": ['}, "state.json is truncated"),
            ([], {"dataset_dict.json": '{"splits": ["train"]}'}, "split 'train'"),
        ]
    ):
        (folder := tmp_path / str(i)).mkdir()
        for name in names:
            shard(folder, name, x=[1])
        for name, text in texts.items():
            (folder / name).write_text(text)
        with pytest.raises((tl.InvalidInput, tl.UnsupportedType), match=reason):
            load(store, folder)
    shard(tmp_path / "some", "train-00001-of-00003.parquet", x=[1])
    with pytest.warns(RuntimeWarning, match="only 1 of its 3 shards"):
        load(store, tmp_path / "some")
