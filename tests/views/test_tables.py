"""Arrow tables in memory, and bundles as tables."""

import pickle
import sys

import numpy as np
import pyarrow as pa
import pytest
from support import need
from support.tables import ROWS, every_type, frames, is_shared, kinds, same_frame, same_table

import tensorlib as tl
from tensorlib._core.tables import select
from tensorlib._ingest import plan
from tensorlib._stored import to_arrays


def test_every_type_comes_back_from_any_rows_and_chunks(store):
    table = every_type()
    pieces = pa.concat_tables([table[:0], table[:3], table[3:20], table[20:]])
    for rows in (table, table[3:], table[:0], pieces):
        same_table(store.share(rows).table(), rows)
    same_table(store.share(table.to_batches()[0]).table(), table)
    same_table(store.share(pieces.to_reader()).table(), table)


def test_the_values_are_in_shared_memory(store):
    bundle = store.share(every_type())
    for (key, member), column in zip(bundle.items(), bundle.table().columns, strict=True):
        buffers = [b for chunk in column.chunks for b in chunk.buffers() if b and b.size]
        if isinstance(member, tl.Tensor):
            is_rebuilt = member.dtype == bool or getattr(column.type, "permutation", None)
            buffers = [] if is_rebuilt else buffers[-1:]
        assert all(is_shared(bundle, buffer) for buffer in buffers), key
    assert not is_shared(bundle, pa.py_buffer(b"elsewhere"))


def test_a_table_keeps_its_schema_wherever_it_goes(store):
    table = every_type()
    store.put("t", {"splits": [{"train": table}], "step": 1})
    inner = store.get("t")["splits"][0]["train"]
    queue = store.queue("q")
    queue.put(inner)
    for found in (inner, pickle.loads(pickle.dumps(inner)), store.share(inner), queue.get()):
        same_table(found.table(), table)
    same_table(store.share(store.get("t"))["splits"][0]["train"].table(), table)


def test_some_rows_or_columns_keep_the_schema_and_the_index(store):
    table = every_type()
    value = to_arrays(store.share(table))
    same_table(store.share(select(value, range(2, 9))).table(), table[2:9])
    same_table(store.share(select(value, None, ["c5", "c0"])).table(), table.select(["c5", "c0"]))
    frame = frames()["levels"]
    part = store.share(select(to_arrays(store.share(frame)), np.array([2, 0]), ["t"]))
    same_frame(part.pandas(), frame.iloc[[2, 0]][["t"]])
    assert part.table().column_names == ["t"]
    with pytest.raises(tl.NotFound, match="no column 'y'"):
        select(value, None, ["y"])


def test_the_manifest_does_not_grow_with_the_rows_or_the_metadata():
    def manifest(rows):
        batch = pa.record_batch({"text": ["a" * 1000] * 1000, "x": np.arange(1000)})
        table = pa.Table.from_batches([batch] * rows).replace_schema_metadata({"k": "v" * rows**3})
        return len(plan(table).manifest)

    assert manifest(100) < manifest(1) + 32


def test_nan_that_pandas_wrote_as_null_is_a_tensor_unless_there_is_nan_too(store):
    pd = need("pandas")
    frame = pd.DataFrame({"x": [1, np.nan], "na": pd.array([1, None], "Float64"), "both": np.nan})
    table = pa.Table.from_pandas(frame).set_column(2, "both", [[np.nan, None]])
    bundle = store.share(table)
    assert kinds(bundle) == [("x", tl.Tensor), ("na", tl.Column), ("both", tl.Column)]
    assert np.isnan(bundle["x"].numpy()).tolist() == [False, True]
    same_table(bundle.table(), table)


def test_large_tensors_in_chunks_and_bits(store):
    values = np.arange(1 << 18)
    columns = {"x": values, "flag": np.tile(values % 3 == 0, (40, 1)).T.tolist()[:1] * len(values)}
    table = pa.table(columns)
    table = pa.concat_tables([table[:5], table[5:]])
    bundle = store.share(table)
    assert bundle["flag"].shape == (len(values), 40) and bundle.table().equals(table)


def test_a_few_rows_do_not_bring_what_they_were_cut_from(store):
    count = 20_000
    texts = pa.array([None, *(f"{i:>20}" for i in range(1, count))], pa.string_view())
    positions = pa.array(np.arange(count + 1, dtype="i4"))
    lists = pa.ListArray.from_arrays(positions, texts)
    columns = [
        texts,
        lists,
        pa.StructArray.from_arrays([lists, positions[1:]], ["l", "n"]),
        pa.array([None, *([i] for i in range(1, count))], pa.list_view(pa.int64())),
        pa.UnionArray.from_dense(pa.array([0] * count, pa.int8()), positions[:-1], [positions]),
    ]
    for column in columns:
        for rows in (column[:ROWS], column[9001:9009]):
            assert plan(rows).data_size < 4096, column.type
            assert store.share(rows).arrow().equals(pa.chunked_array([rows]))


def test_unsound_arrays_are_refused_before_anyone_reads_them(store):
    def buffer(*numbers):
        return pa.py_buffer(np.array(numbers, "i4"))

    text = pa.Array.from_buffers(pa.string(), 2, [None, buffer(0, 99, 2), pa.py_buffer(b"ab")])
    numbers, offsets = pa.array([1, 2]), buffer(0, 99, 2)
    for array in [
        text,
        pa.StructArray.from_arrays([text], ["t"]),
        pa.Array.from_buffers(pa.list_(pa.int64()), 2, [None, offsets], children=[numbers]),
        pa.array([b"\xff"]).view(pa.string()),
        pa.DictionaryArray.from_arrays([5], ["a"], safe=False),
        pa.DictionaryArray.from_arrays([0], text),
        pa.Array.from_buffers(pa.date32(), 2, [buffer(0), buffer(1, 2)], null_count=1),
    ]:
        for value in (array, pa.table({"c": array})):
            with pytest.raises(tl.InvalidInput, match="Arrow data is damaged"):
                store.share(value)


def test_a_dict_of_columns_is_a_table_and_a_frame(store):
    pd, images = need("pandas"), np.arange(8).reshape(2, 2, 2)
    days = np.array(["2024-01-01", "NaT"], "M8[s]")
    members = {"text": tl.column(["a", None]), 7: np.array([True, False]), "day": days}
    bundle = store.share(members | {"image": images, "tags": tl.column([{"a": 1}, [2.5]])})
    table = bundle.table()
    assert table.column_names == ["text", "7", "day", "image", "tags"]
    assert table["image"].chunk(0).to_numpy_ndarray().tolist() == images.tolist()
    expected = {"text": ["a", None], 7: [True, False], "day": days, "image": list(images)}
    same_frame(bundle.pandas(), pd.DataFrame(expected | {"tags": [{"a": 1}, [2.5]]}))
    assert store.share(table).pandas()["tags"].tolist() == [{"a": 1}, [2.5]]
    assert store.share({"z": np.array([1j])}).pandas()["z"].tolist() == [1j]


def test_what_is_not_a_table_says_why(store):
    for value, reason in [
        ({"a": np.ones(2), "b": np.ones(3)}, "'a' has 2 rows and 'b' has 3"),
        ({"a": np.ones(2), "step": 1}, "'step' is neither"),
        ({"a": np.ones(())}, "'a' is neither"),
        ({"names": ["a"]}, "tl.column"),
        ({"train": pa.table({"a": [1]})}, "take an inner dict"),
        ({"p": tl.pickled(1)}, "pickled"),
    ]:
        for method in (tl.Bundle.table, tl.Bundle.pandas):
            with pytest.raises(tl.UnsupportedType, match=reason):
                method(store.share(value))


def test_a_frame_without_pandas_says_what_to_install(store, monkeypatch):
    bundle = store.share({"a": np.ones(2)})
    monkeypatch.setitem(sys.modules, "pandas", None)
    monkeypatch.delitem(sys.modules, "tensorlib._interop.frames", raising=False)
    with pytest.raises(ModuleNotFoundError, match=r"needs pandas.*install it, or use \.table"):
        bundle.pandas()
