"""Columns in .npy, .npz and JSON, and the files that are refused with a line of code."""

import base64
import datetime as dt
import gzip
import io
import json
import tracemalloc
import uuid
import warnings
from decimal import Decimal

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest
from support import MIB, need
from support.columns import ARROW, NUMPY, exactly
from support.files import FOUR, npy, zipped

import tensorlib as tl
from tensorlib._formats import files, rendering

MANY = pa.Array.from_buffers(pa.null(), 2**27, [None])


def saved(store, value, path, **options):
    store.put("source", value)
    store.save("source", path, **options)
    return path.read_bytes()


def as_json(store, value):
    text = b"".join(files.encode(store.share(value), {}, "json").chunks)
    return json.loads(text, parse_constant=pytest.fail)


@pytest.mark.parametrize("kind", NUMPY)
def test_npy_of_strings_times_and_records_loads_and_saves(store, http, read, tmp_path, kind):
    array = NUMPY[kind]
    with warnings.catch_warnings(action="ignore"):  # of version 3 of the format
        original = npy(array)
    expected = exactly(np.load(io.BytesIO(original)))
    assert exactly(read(original).numpy(copy=False)) == expected
    store.save("t", path := tmp_path / "t.npy")
    assert exactly(np.load(path)) == expected
    assert http.get("/v1/data/t?format=npy").content == path.read_bytes()
    assert exactly(read(path.read_bytes()).numpy()) == expected


def test_npz_mixes_them_with_tensors(store, read, tmp_path):
    # Longer than a chunk, whose size its rows do not divide.
    arrays = NUMPY | {"x": np.arange(3), "long": np.arange(17_000).astype("U70")}
    with warnings.catch_warnings(action="ignore"):
        np.savez_compressed(path := tmp_path / "t.npz", **arrays)
    expected = {key: exactly(array) for key, array in np.load(path).items()}
    bundle = read(path.read_bytes())
    assert {key: exactly(array) for key, array in bundle.numpy().items()} == expected
    store.save("t", path)
    assert {key: exactly(array) for key, array in np.load(path).items()} == expected
    assert read(path.read_bytes(), ["text"])["text"] == NUMPY["text"].tolist()
    files.save_file(bundle["long"][::-1], path := tmp_path / "part.npy", None)
    assert exactly(np.load(path)) == exactly(arrays["long"][::-1])


@pytest.mark.parametrize(
    "descr",
    [
        "'M8[s/0]'",
        "[('a', 'M8[s' '\\x2f0]')]",
        "('u8', 'M8[s/0]')",
        "[('a', 'm8[0s]', (1,))]",
        "[('a', 'S2000000000'), ('b', 'S2000000000'), ('c', 'S294967304')]",  # 2**32 + 8
        "[('a', 'U-1'), ('b', 'S12')]",
        "[((1e999, 'a'), 'u8')]",
        "[('a',)]",
        "{'a': 'u8'}",
    ],
)
def test_a_dtype_that_would_harm_numpy_is_refused(read, descr):
    text = f"{{'descr': {descr}, 'fortran_order': False, 'shape': (1,)}}".encode()
    read.refuses(b"\x93NUMPY\1\0" + bytes([len(text), 0]) + text + bytes(8), "no known dtype")


def test_such_a_dtype_is_refused_by_name_too(read, http):
    read.refuses(b'{"dtype": "M8[s/0]", "data": [1]}', "not a dtype")
    assert "not a dtype" in http.put("/v1/tensors/t?dtype=M8[s/0]", content=bytes(8)).text


@pytest.mark.parametrize("format", ["npy", "npz"])
def test_text_is_loaded_and_saved_in_pieces(store, tmp_path, format):
    array, path = np.zeros(48 * MIB // 120, "U30"), tmp_path / f"t.{format}"
    path.write_bytes(npy(array) if format == "npy" else zipped({"a.npy": npy(array)}, 0))
    tracemalloc.start()
    try:
        store.load("t", path)
        column = store.get("t") if format == "npy" else store.get("t")["a"]
        files.save_file(column[::-1], path, None)
        store.put("strided", array[::-1])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 24 * MIB and len(column) == len(array)


@pytest.mark.parametrize(
    ("value", "formats"),
    [
        (["a", None], ["npy", "npz", "safetensors", "safetensors.index.json", "raw"]),
        (np.array(["a"]), ["safetensors", "raw"]),
        ({"x": np.zeros(1), "s": tl.column(["a"])}, ["npy", "npz", "safetensors", "raw"]),
        (np.zeros(1, [(f"field{i}", "u1") for i in range(600)]), ["npy", "npz"]),
    ],
)
def test_a_format_that_cannot_hold_a_column_names_one_that_can(store, tmp_path, value, formats):
    for format in formats:
        with pytest.raises(tl.TensorlibError, match="arrow or parquet"):
            saved(store, value, tmp_path / f"t.{format}")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "value",
    [
        *(ARROW[kind] for kind in ("string", "large_string", "string_view", "binary")),
        *(NUMPY[kind] for kind in ("text", "fortran", "alone", "empty", "big-endian text")),
    ],
    ids=lambda value: str(getattr(value, "type", None) or (value.dtype, value.shape)),
)
def test_the_json_of_text_loads_again(store, read, tmp_path, value):
    found, original = read(saved(store, value, tmp_path / "t.json")), store.get("source")
    assert (found.type, found.tolist()) == (original.type, original.tolist())
    assert found.numpy().shape == original.numpy().shape


def test_other_json_of_columns_is_refused(store, read, tmp_path):
    read.refuses(saved(store, ARROW["date"], tmp_path / "t.json"), "for display.*Arrow or Parquet")
    for dtype, data, reason in [
        ("string", [1], "not a string"),
        ("string", [["a"]], "flat list"),
        ("string", ["\ud800"], "surrogates"),
        ("binary", ["*"], "base64"),
        ("<U1", ["ab"], "too long"),
        ("<U99999999", ["a"], "too large"),
    ]:
        read.refuses(json.dumps({"dtype": f"column<{dtype}>", "data": data}).encode(), reason)


def rendered(value):
    """The documented form of what pyarrow gives."""
    if isinstance(value, dict):
        return {key: rendered(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(rendered, value))
    if isinstance(value, dt.datetime):
        return value.astimezone(dt.UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return str(value) if isinstance(value, (dt.date, Decimal, uuid.UUID)) else value


def test_every_arrow_type_is_json(store):
    columns = {kind: pa.chunked_array([array, array[1:]]) for kind, array in ARROW.items()}
    for kind, found in as_json(store, columns).items():
        assert found["data"] == rendered(columns[kind].to_pylist()), kind
        assert (found["dtype"], found["shape"]) == (f"column<{columns[kind].type}>", [9])
    part = store.share(columns["map"])[3:7]
    assert as_json(store, part)["data"] == rendered(columns["map"].to_pylist()[3:7])


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (pa.array([np.nan, None, -np.inf]), ["NaN", None, "-Infinity"]),
        (pa.array([np.float16(0.5), None], pa.float16()), [0.5, None]),
        (pa.array([1], pa.timestamp("ns")), ["1970-01-01T00:00:00.000000001"]),
        (pa.array([2**38], pa.timestamp("s", "+02:00")), ["10680-07-14T06:09:04Z"]),
        (pa.array([-86_400_000], pa.date64()), ["1969-12-31"]),
        (pa.array([61_001], pa.time32("ms")), ["00:01:01.001"]),
        (pa.array([-5], pa.duration("ms")), ["-5 milliseconds"]),
        (pa.array([(1, 2, 3)], pa.month_day_nano_interval()), [[1, 2, 3]]),
        (
            [{1: b"\xff", None: [np.nan], b"k": {"a": True}}, None],
            [{"1": "/w==", "null": ["NaN"], "aw==": {"a": True}}, None],
        ),
        (
            [{1: b"\xff", 0.5: [2]}, {b"k": 1}, {(1,): 1}, {True: 1}],
            [{"1": "/w==", "0.5": [2]}, {"aw==": 1}, {"[1]": 1}, {"true": 1}],
        ),
        ([np.array([1 + 2j]), None], [[[1, 2]], None]),
        ([np.ones((1, 2), ml_dtypes.bfloat16)], [[[1, 1]]]),
        (np.array(["2024-02", "NaT"], "M8[M]"), ["2024-02", None]),
        (np.array(["\ud800"]), ["\ud800"]),
        (np.array([(1, b"a", [0.5])], "i2,S2,(1,)f4"), [{"f0": 1, "f1": "YQ==", "f2": [0.5]}]),
        (["é" * 70_000 + '"'], ["é" * 70_000 + '"']),
        ([b"ab" * 70_000], [base64.b64encode(b"ab" * 70_000).decode()]),
    ],
    ids=lambda _: "",
)
def test_what_json_has_no_type_for(store, value, expected):
    assert as_json(store, tl.column(value))["data"] == expected


def test_json_takes_no_memory_for_values_that_rows_share(store):
    repeated = pa.DictionaryArray.from_arrays(np.zeros(40, "i1"), ["x" * MIB])
    column = store.share(pa.ListArray.from_arrays([0, 40], repeated))
    tracemalloc.start()
    try:
        size = sum(map(len, files.encode(column, {}, "json").chunks))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size > 40 * MIB and peak < MIB


def test_json_counts_the_values_within_rows_before_it_begins(store):
    views = pa.LargeListViewArray.from_arrays([0] * 2000, [1000] * 2000, pa.nulls(1000))
    for value in (MANY, pa.LargeListArray.from_arrays([0, len(MANY)], MANY), views):
        with pytest.raises(tl.LimitExceeded, match="take a slice, or use Arrow"):
            files.encode(store.share(value), {}, "json")
    assert as_json(store, store.share(views)[:2])["data"] == [[None] * 1000] * 2


def test_a_cell_is_short_and_has_the_digits_of_its_type():
    rows = pa.LargeListArray.from_arrays([0, len(MANY)], MANY)
    assert rendering.cell(tl.column(rows).__tensorlib_data__(), 0, 14) == "[null,null,..."
    row = [np.float32(0.1), 1 / 3, "0.10000000149011612"]
    assert rendering.cell([row], 0) == '[0.1,0.3333333333333333,"0.10000000149011612"]'


def run_the_advice(store, path):
    with pytest.raises(tl.UnsupportedType) as caught:
        store.load("t", path)
    assert str(caught.value).isprintable()
    with warnings.catch_warnings(action="ignore", category=ResourceWarning):
        exec(str(caught.value).rpartition("this loads it: ")[2], {"store": store, "name": "t"})
    return store.get("t")


ODD = "it's \"a\"\\ \n\x1b[2J{x}'); raise SystemExit #" + "é" * 80


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("t.csv", b"id,word\n1,a\n2,b\n"),
        (f"{ODD}.CSV", b"\xef\xbb\xbfid;word\r\n1;a\r\n2;b\r\n"),
        ("\udcff.csv", "id\tword\n1\ta\n2\tb\n".encode("utf-16")),
        ("t.tsv", b"id\tword\n1\ta\n2\tb\n"),
        ("t.csv", b"[id],[word]\n1,a\n2,b\n"),
        ("t.csv.gz", b"id,word\n1,a\n2,b\n"),
        ("t.csv", gzip.compress(b"id,word\n1,a\n2,b\n")),
        (f"{ODD}.tsv.gz", gzip.compress(b"id\tword\n1\ta\n2\tb\n")),
    ],
    ids=lambda _: "",
)
def test_the_line_for_csv_loads_it(store, tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    found = run_the_advice(store, tmp_path / name)
    assert [member.tolist() for member in found.values()] == [[1, 2], ["a", "b"]]


def test_the_line_for_gzip_loads_it_and_content_outranks_a_name(store, http, tmp_path):
    (path := tmp_path / ODD).write_bytes(gzip.compress(FOUR))
    assert run_the_advice(store, path).tolist() == [0, 1, 2, 3]
    assert "gzip.open(path)" in http.put("/v1/tensors/t", content=path.read_bytes()).text
    for data in (FOUR, b"[0, 1, 2, 3]", "[0,1,2,3]".encode("utf-16")):
        (path := tmp_path / "t.csv").write_bytes(data)
        assert store.attach(store.load("t", path)).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(("name", "skip"), [(ODD, 0), ("t.h5", 512), ("t.hdf5.gz", 0)], ids="abc")
def test_the_line_for_hdf5_loads_it(store, tmp_path, name, skip):
    with need("h5py").File(path := tmp_path / name, "w", userblock_size=skip) as file:
        file["group/x"], file["words"], file["fixed"] = np.eye(2), ["a", "é"], np.array([b"ab"])
    if name.endswith(".gz"):
        path.write_bytes(gzip.compress(path.read_bytes()))
    found = {key: member.tolist() for key, member in run_the_advice(store, path).items()}
    assert found == {"group/x": [[1, 0], [0, 1]], "words": [b"a", "é".encode()], "fixed": [b"ab"]}
