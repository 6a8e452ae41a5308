"""Data frames, whose own conversion to an array would lose names, nulls and digits."""

import numpy as np
import pyarrow as pa
import pytest
from support import comparable, need
from support.tables import frames, kinds, same_frame, same_table, subtest

import tensorlib as tl

COLUMNS = {"id": np.array([1, 2**60 + 1]), "score": np.array([0.5, np.nan], "f4")}


def test_a_pandas_frame_is_a_bundle_of_its_columns(store):
    pd = need("pandas")
    frame = pd.DataFrame(COLUMNS)
    for value in (frame, dict(frame), frame.astype({"id": "Int64"})):
        assert comparable(store.share(value)) == comparable(COLUMNS)
    assert comparable(store.share(frame["id"])) == comparable(COLUMNS["id"])
    assert list(store.share(pd.DataFrame(np.eye(2)))) == [0, 1]
    sparse = pd.arrays.SparseArray(COLUMNS["id"].astype("u8"))
    assert store.share(pd.Series(sparse)).tolist() == COLUMNS["id"].tolist()
    rows = np.array([[1, np.nan], [2, 3]], "f4")
    assert comparable(store.share(pd.DataFrame({"e": list(rows)}))) == comparable({"e": rows})


def test_what_pandas_would_change_is_refused(store):
    pd = need("pandas")
    for value, reason in [
        (pd.DataFrame({"sets": [{1}, {2}]}), "column 'sets': row 0.*tl.pickled"),
        (pd.DataFrame([[1, 2]], columns=[1.5, "1.5"]), "both have the key"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "two columns"),
        (pd.DataFrame(COLUMNS).groupby("id"), "not an array"),
        ([pd.DataFrame(COLUMNS)], "not one array"),
        (pa.array(pd.cut([1, 5], 2)), "put the frame itself"),
        ([pd.Series(column) for column in COLUMNS.values()], "rounded"),
    ]:
        with pytest.raises(tl.TensorlibError, match=reason):
            store.put("a", value)


class Exporter:
    """All that we know of a library such as Polars."""

    def __init__(self, value):
        self.__arrow_c_stream__ = value.__arrow_c_stream__


def test_plain_lists_are_rows_if_they_have_one_length(store):
    column = pa.chunked_array([[[0, 0, 0], [1, 2]], [], [[3, 4]]], pa.list_(pa.int8()))
    assert store.share(column[1:]).tolist() == [[1, 2], [3, 4]]
    assert store.share(column).arrow().equals(column)


def test_other_frames_come_through_their_arrow_stream(store):
    table = pa.table(COLUMNS)
    assert comparable(store.share(Exporter(table))) == comparable(COLUMNS)
    assert comparable(store.share({"id": Exporter(table["id"])})["id"]) == comparable(COLUMNS["id"])
    assert comparable(store.share(table.to_reader())) == comparable(COLUMNS)
    with_nulls = Exporter(pa.chunked_array([[1, None]]))
    assert store.share(with_nulls).tolist() == [1, None]
    with pytest.raises(tl.InvalidInput, match="nulls"):
        store.share([with_nulls])
    structs = pa.chunked_array([[{"a": 1}, {"a": 2}, None]])
    assert store.share(Exporter(structs)).tolist() == structs.to_pylist()
    assert store.share(Exporter(structs[1:2]))["a"].tolist() == [2]
    noted = table.replace_schema_metadata({"k": "v"})
    same_table(store.share(Exporter(noted)).table(), noted)


def test_every_frame_comes_back_as_it_was(store):
    pd = need("pandas")
    unlike_arrow = {
        "complex": pd.DataFrame({"z": [1j, np.nan], "t": ["a", "b"]}, [2j, 3j]),
        "no columns": pd.DataFrame(index=["a", "b"]),
        "only rows": pd.DataFrame({"x": [1, 2]})[[]],
        "nothing": pd.DataFrame(),
        "gaps": pd.DataFrame({"b": [True, np.nan, False], "i": [np.nan, 1, 2]}, dtype=object),
        "alike labels": pd.DataFrame([[1, 2]], columns=[1, "1"]),
        "mixed index": pd.DataFrame({"x": [1, 2]}, [1, "a"]),
        "tuples": pd.DataFrame({"x": [1]}, pd.Index([(1, "a")], tupleize_cols=False, name=(1, 2))),
        "mixed categories": pd.DataFrame({"m": pd.Categorical([1, "a"])}),
        "unused": pd.DataFrame({"c": pd.Categorical([], ["a", "b"])}),
    }
    for name, frame in (frames() | unlike_arrow).items():
        with subtest(name):
            bundle = store.share(frame)
            assert len(bundle) == frame.shape[1]
            same_frame(bundle.pandas(), frame)
            same_frame(store.share({"again": [bundle]})["again"][0].pandas(), frame)
    with pytest.raises(tl.UnsupportedType, match=r"column 'z'.*complex128"):
        store.share(unlike_arrow["complex"]).table()
    mixed = store.share(
        pd.DataFrame({"a": [True, 2], "b": [[True], [2]], "c": [2**63, 1]}, dtype=object)
    )
    assert [member.tolist() for member in mixed.values()] == [[1, 2], [[1], [2]], [2**63, 1]]


@pytest.mark.filterwarnings("ignore:The DataFrame has")
def test_the_table_of_a_frame_is_the_one_that_pyarrow_makes(store):
    for name, frame in frames().items():
        unlike = ["sparse", "bins", "mixed", "dicts", "pairs", "images", "boxes"]
        frame = (
            frame.drop(columns=unlike, errors="ignore") if name in ("dtypes", "objects") else frame
        )
        with subtest(name):
            same_table(store.share(frame).table(), pa.Table.from_pandas(frame))


def test_what_was_a_tensor_still_is_and_the_index_adds_no_key(store):
    made = frames()
    found = store.share(made["dtypes"].assign(**made["objects"]))
    assert [key for key, kind in kinds(found) if kind is tl.Tensor] == [
        *("whole", "half", "flag", "arrow lists", "sparse", "codes"),
        *("numbers", "square", "vectors", "images"),
    ]
    assert found["codes"].tolist() == [20, 10, 20]
    assert found["dicts"].tolist() == [{"a": 1}, {"b": [1.5, 2]}, None]
    assert kinds(store.share(made["levels"])) == [("x", tl.Tensor), ("t", tl.Column)]
    assert list(store.share(made["mixed labels"])) == [7, "a", "1.5"]


def test_a_frame_can_be_changed_and_the_store_does_not(store):
    bundle = store.share(frame := frames()["dtypes"])
    mine = bundle.pandas()
    for label in mine.columns.drop("sparse"):
        mine.loc[0:0, label] = mine[label].array[2:]
    assert mine["whole"][0] == 2**60 + 1
    same_frame(bundle.pandas(), frame)


def test_an_index_that_is_not_kept_gives_a_warning(store, tmp_path):
    pd, made = need("pandas"), frames()
    with pytest.warns(RuntimeWarning, match="without its index"):
        assert store.share(pd.DataFrame({"x": [1]}, [object()])).pandas().index.tolist() == [0]
    made["attributes"].attrs["seen"] = {1}
    with pytest.warns(RuntimeWarning, match="without its attrs"):
        assert store.share(made["attributes"]).pandas().attrs == {}
    with pytest.warns(RuntimeWarning, match="to_frame"):
        assert store.share(made["named"]["t"]).tolist() == ["a", None, "c"]
    for value, name in [
        (made["frequency"], "a.safetensors"),
        (made["range"][["x"]], "a.npz"),
        ({"inner": made["named"]}, "a.parquet"),
    ]:
        store.put("t", value)
        with pytest.warns(RuntimeWarning, match="index of .* is not saved"):
            store.save("t", tmp_path / name)


def test_a_series_that_is_not_numbers_is_a_column(store):
    pd = need("pandas")
    for dtype in ("Int64", "category", object):
        assert store.share(pd.Series([2**60 + 1, None], dtype=dtype)).tolist() == [2**60 + 1, None]


def test_polars_frames_go_in_and_come_out(store, tmp_path):
    pl = need("polars")
    frame = pl.DataFrame(
        {
            "id": [1, 2, 3],
            "text": ["longer than the twelve bytes of a view", None, ""],
            "words": [["a"], [], None],
            "kind": pl.Series(["a", "b", None], dtype=pl.Categorical),
            "size": pl.Series(["s", "l", "s"], dtype=pl.Enum(["s", "m", "l"])),
            "vector": np.ones((3, 2), "f4"),
            "record": [{"a": 1.5}, None, {"a": None}],
            "nothing": [None] * 3,
        }
    )
    bundle = store.share({"train": frame, "text": frame["text"]})
    back = pl.DataFrame(bundle["train"].table())
    assert back.equals(frame) and back.schema == frame.schema
    assert bundle["text"].tolist() == frame["text"].to_list()
    assert bundle["train"]["vector"].shape == (3, 2)
    assert store.share(frame[["words"]]).pandas()["words"][0].tolist() == ["a"]
    store.save(store.put("frame", frame).name, tmp_path / "t.parquet")
    back = pl.DataFrame(store.attach(store.load("back", tmp_path / "t.parquet")).table())
    assert back.equals(frame) and back.schema == frame.schema
    with pytest.raises(tl.UnsupportedType, match="Python objects"):
        store.share(pl.DataFrame({"o": (objects := pl.Series([object()], dtype=pl.Object))}))
    with pytest.raises(tl.UnsupportedType, match="Python objects"):
        tl.column(objects)


def test_datasets_go_in_from_memory_and_from_disk(store, tmp_path):
    datasets = need("datasets")
    rows = {"text": [*"abcdefg"], "ids": [[1] * n for n in range(7)], "label": [0, 1] * 3 + [0]}
    rows["grid"] = np.arange(28).reshape(7, 2, 2).tolist()
    whole = datasets.Dataset.from_dict(rows).cast_column(
        "label", datasets.ClassLabel(names=[*"ny"])
    )
    whole = whole.cast_column("grid", datasets.Array2D((2, 2), "int32"))
    splits = {"train": whole, "test": whole.shuffle(0).select([4, 0, 4]), "no": whole.select([])}
    splits = datasets.DatasetDict(splits)
    bundle = store.share(splits)
    for name, split in splits.items():
        assert bundle[name].table().to_pylist() == split.to_list()
        assert datasets.Dataset(bundle[name].table()).features == split.features
    same_table(bundle["train"].table(), whole.data.table)
    assert bundle["test"]["grid"].shape == (3, 2, 2)
    del splits["no"]
    splits.save_to_disk(tmp_path, num_shards={"train": 3, "test": 1})
    saved = datasets.load_from_disk(tmp_path)
    saved["train"].map(lambda row: {"label": 1})
    assert list(tmp_path.glob("train/cache-*.arrow"))
    bundle = store.attach(store.load("d", tmp_path))
    assert list(bundle) == ["train", "test"]
    for name, split in saved.items():
        same_table(bundle[name].table(), split.data.table)
    assert store.attach(store.load("d", tmp_path / "train", columns="text"))["text"] == rows["text"]
