"""Data frames, whose own conversion to an array would lose names, nulls and digits."""

import numpy as np
import pyarrow as pa
import pytest
from support import comparable, need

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
        (pd.Series([2**60 + 1, None], dtype="Int64"), "missing values"),
        (pd.Series([2**60 + 1, None], dtype="category"), "missing values"),
        (pd.DataFrame({"text": ["a"]}), "member 'text'.*not supported"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "two columns"),
        (pd.DataFrame(COLUMNS).groupby("id"), "not an array"),
        ({"inner": pd.DataFrame(COLUMNS)}, "member 'inner'.*not one array"),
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
    with pytest.raises(tl.InvalidInput, match="differ in length"):
        store.share(column)


def test_other_frames_come_through_their_arrow_stream(store):
    table = pa.table(COLUMNS)
    assert comparable(store.share(Exporter(table))) == comparable(COLUMNS)
    assert comparable(store.share({"id": Exporter(table["id"])})["id"]) == comparable(COLUMNS["id"])
    assert comparable(store.share(table.to_reader())) == comparable(COLUMNS)
    with_nulls = Exporter(pa.chunked_array([[1, None]]))
    for value in (with_nulls, [with_nulls]):
        with pytest.raises(tl.InvalidInput, match="nulls"):
            store.share(value)
