"""Every format through load, save and HTTP, with its own library as the oracle."""

import io
import json
import pickle
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import comparable, need, pattern
from support.files import (
    FOUR,
    NESTED,
    ONE,
    entry,
    flipped,
    in_pieces,
    npy,
    safetensors,
    zipped,
)

import tensorlib as tl
from tensorlib._core.dtype import KINDS, numpy_dtype

TABLES = ["arrow", "arrows", "feather", "parquet"]


def holds(format, dtype):
    kind = KINDS[dtype]
    if format == "safetensors":
        return dtype not in ("complex128", "float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz")
    if format == "json":
        return "complex" not in dtype
    return not kind.extended and (format in ("npy", "npz") or "complex" not in dtype)


@pytest.mark.parametrize("format", ["npy", "npz", "safetensors", "json", *TABLES])
def test_every_dtype_comes_back_or_is_refused_by_name(store, http, read, tmp_path, format):
    path, asked = tmp_path / f"t.{format}", {"format": format.replace("feather", "arrow")}
    for dtype in KINDS:
        array = (2 ** (np.arange(24) % 3)).astype(numpy_dtype(dtype)).reshape(2, 3, 4)
        store.put("source", array)
        reply = http.get("/v1/data/source", params=asked)
        if holds(format, dtype):
            store.save("source", path)
            assert comparable(read(path.read_bytes())) == comparable(array)
            assert reply.content == path.read_bytes() or format == "npz"  # a zip has dates
        else:
            before = path.read_bytes()
            with pytest.raises(tl.UnsupportedType, match=dtype):
                store.save("source", path)
            assert path.read_bytes() == before
            assert reply.status_code in (400, 422) and dtype in reply.json()["detail"]


@pytest.mark.parametrize("format", ["npy", "npz", "safetensors", "json", "arrow", "parquet"])
def test_odd_shapes_and_orders_come_back(store, read, tmp_path, format):
    big = np.arange(700_000).reshape(700, 1000)  # more than one chunk
    cases = [np.ones((0,)), np.ones((0, 3)), np.arange(6).reshape(2, 3).T, big, big.T]
    if format not in TABLES:
        cases += [np.array(5), np.ones((3, 0))]
    for array in cases[:3] + cases[5:] if format == "json" else cases:
        store.put("source", array)
        store.save("source", tmp_path / "t", format=format)
        assert comparable(read((tmp_path / "t").read_bytes())) == comparable(array)


@pytest.mark.parametrize("format", ["npz", "safetensors", *TABLES])
def test_a_bundle_keeps_its_nesting_order_and_metadata(store, read, tmp_path, format):
    metadata = {"note": "é", "tags": [1, None]}
    store.put("source", NESTED, metadata=metadata)
    store.save("source", path := tmp_path / f"b.{format}")
    bundle = read(path.read_bytes())
    assert comparable(bundle) == comparable(NESTED) and bundle.metadata == metadata
    chosen = read(path.read_bytes(), columns=["a.b", "layers.0.w"])
    assert comparable(chosen) == comparable(
        {"a.b": NESTED["a.b"], "layers.0.w": NESTED["layers"][0]["w"]}
    )
    read.refuses(path.read_bytes(), "no column 'y'.*'z'", columns=["y"])


def test_other_libraries_read_what_is_saved(store, tmp_path):
    value = {"id": np.arange(3), "image": np.arange(12, dtype="f4").reshape(3, 2, 2).copy("F")}
    store.put("b", value)
    store.put("t", value["image"])
    store.save("t", tmp_path / "t.npy")
    store.save("t", tmp_path / "t.raw")
    assert comparable(np.load(tmp_path / "t.npy")) == comparable(value["image"])
    assert (tmp_path / "t.raw").read_bytes() == value["image"].tobytes()
    store.save("b", tmp_path / "b.npz")
    assert comparable(dict(np.load(tmp_path / "b.npz"))) == comparable(value)
    readers = {"arrow": pa.ipc.open_file, "arrows": pa.ipc.open_stream, "parquet": pq.ParquetFile}
    for format, reader in readers.items():
        store.save("b", path := tmp_path / f"b.{format}")
        table = reader(path).read() if format == "parquet" else reader(path).read_all()
        images = table["image"].combine_chunks().to_numpy_ndarray()
        assert comparable({"id": table["id"].to_numpy(), "image": images}) == comparable(value)


def test_safetensors_agree_with_the_reference_library(store, read, tmp_path):
    library = need("safetensors")
    value = {
        name: pattern(48, i).view(numpy_dtype(name)).reshape(3, -1).copy("F")
        for i, name in enumerate(KINDS)
        if holds("safetensors", name) and name != "bool"
    }
    store.put("b", value)
    store.save("b", tmp_path / "b.safetensors")
    theirs = dict(library.deserialize((tmp_path / "b.safetensors").read_bytes()))
    assert theirs["float8_e4m3fn"]["dtype"] == "F8_E4M3" and theirs["bfloat16"]["dtype"] == "BF16"
    for name, array in value.items():
        assert (theirs[name]["shape"], theirs[name]["data"]) == ([*array.shape], array.tobytes())
    plain = {"a": np.arange(3, dtype="u1"), "b": np.ones((2, 2)), "c": np.ones(0, "f2")}
    bundle = read(need("safetensors.numpy").save(plain, metadata={"format": "np"}))
    assert comparable({name: bundle[name] for name in plain}) == comparable(plain)
    assert bundle.metadata == {"format": "np"}


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("dtype", ["<f4", ">f8", ">c8", ">i2"])
def test_npy_in_any_version_byte_order_and_memory_order(read, version, dtype):
    array = np.asfortranarray(np.arange(24).reshape(2, 3, 4), dtype)
    tensor = read(npy(array, version=version))
    assert tensor.tolist() == array.tolist() and tensor.layout.order == "column-major"
    assert read(zipped({"a.npy": npy(array)}))["a"].tolist() == array.tolist()


def test_unusual_safetensors_that_are_valid(read):
    header = {"": entry("F32", [], 1, 5), "e": entry("U8", [0, 2], 1, 1), "__metadata__": None}
    header["a"] = entry("U8", [1], 0, 1) | {"extra": 1}
    bundle = read(safetensors(header, b"\7" + np.float32(1.5).tobytes()))
    assert [bundle[key].tolist() for key in bundle] == [1.5, [], [7]]
    assert len(read(safetensors({}))) == 0


def test_members_that_cannot_be_tensors_can_be_left_out(read):
    labels = {"wide.npy": npy(np.zeros(1, "V4")), "objects.npy": npy(np.array([None]))}
    packed = safetensors({"p": entry("F4", [4], 0, 2), "a": entry("U8", [4], 2, 6)}, b"ab\0\1\2\3")
    for data in (zipped(labels | {"a.npy": FOUR}), packed, zipped({"m.safetensors": packed})):
        read.refuses(data, r"not supported.*choose among \['a'\] with columns=")
        assert comparable(read(data, ["a"])) == comparable({"a": np.arange(4, dtype="u1")})


def test_a_note_that_no_longer_fits_the_file_is_ignored(read):
    for note in ['{"tree": {"dict": [["x", {"tensor": "gone"}]]}}', "[", '{"tree": {"dict": []}}']:
        header = {"__metadata__": {"tensorlib": note}, "a": entry("U8", [1], 0, 1)}
        assert read(safetensors(header, b"\7"))["a"].tolist() == [7]


def lose_last_member(data):
    """The first directory entry claims the second as its comment."""
    at = data.index(b"PK\1\2") + 32
    return data[:at] + b"\x33" + data[at + 1 :]


REFUSED = {
    "empty": (b"", "empty"),
    "text": (b"1,2\n3,4\n", "not .npy.*begins with b'1,2"),
    "git lfs": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "gzip": (b"\x1f\x8b\x08", "decompress"),
    "pickle": (pickle.dumps([1]), "pickle.*safetensors"),
    "torch checkpoint": (zipped({"model/data.pkl": b"x"}), "pickle.*safetensors"),
    "object npy": (npy(np.array([None])), "pickle"),
    "object field": (npy(np.zeros(1, "i4,O")), "pickle"),
    "npy escape": (FOUR.replace(b"'|u1', ", b"'\\|u1',"), "malformed"),
    "endless text": (
        npy(np.zeros(0, "U9")).replace(b"(0,), }" + b" " * 19, b"(0,%d), }" % 2**62),
        "address",
    ),
    "bfloat16 npy": (npy(np.ones(2, numpy_dtype("bfloat16"))), "bfloat16"),
    "npy with more": (FOUR + b"x", "inconsistent"),
    "npy version": (FOUR[:6] + b"\x09" + FOUR[7:], "version 9"),
    "npy negative": (FOUR.replace(b"(4,), ", b"(-4,),"), "negative"),
    "float8 npy": (FOUR.replace(b"|u1", b"<f1"), "'<f1'.*float8"),
    "npy dtype": (FOUR.replace(b"|u1", b"<z9"), "<z9.*use one of"),
    "npy unclosed": (FOUR.replace(b"}", b" "), "malformed"),
    "npy true": (FOUR.replace(b"(4,), }   ", b"(True,), }"), "malformed"),
    "npy code": (FOUR.replace(b"False", b"id(1)"), "malformed"),
    "npz checksum": (flipped(zipped({"a.npy": FOUR}, 0), 35 + len(FOUR) - 1), "CRC"),
    "npz lost member": (lose_last_member(zipped({"a.npy": FOUR, "b.npy": FOUR})), "directory"),
    "npz short member": (zipped({"a.npy": FOUR[:-1]}), "'a.npy'.*truncated"),
    "npz other member": (zipped({"a.npy": FOUR, "b.txt": b"hi"}), "'b.txt'.*not a .npy"),
    "npz bzip2": (zipped({"a.npy": FOUR}, zipfile.ZIP_BZIP2), "deflated"),
    "hole": (safetensors({"a": entry("U8", [1], 1, 2)}, b"xx"), "hole"),
    "overlap": (safetensors({"a": ONE, "b": ONE}, b"x"), "overlaps"),
    "trailing": (safetensors({"a": ONE}, b"xx"), "inconsistent"),
    "size": (safetensors({"a": entry("F32", [2], 0, 4)}, b"xxxx"), "needs 8 bytes"),
    "float shape": (safetensors({"a": entry("U8", [1.0], 0, 1)}, b"x"), "malformed"),
    "true shape": (safetensors({"a": entry("U8", [True], 0, 1)}, b"x"), "malformed"),
    "overflow": (safetensors({"a": entry("U8", [2**62, 4], 0, 0)}), "address"),
    "float4": (safetensors({"a": entry("F4", [2], 0, 1)}, b"x"), "'F4'"),
    "repeated": (safetensors(b'{"a": {}, "a": {}}'), "repeated"),
    "metadata": (safetensors({"__metadata__": {"a": 1}}), "malformed"),
    "huge header": ((1 << 31).to_bytes(8, "little") + b"{", "limit"),
    "ragged": (b'{"data": [[1, 2], [3]]}', "ragged"),
    "ragged depth": (b"[[1], 2]", "ragged"),
    "null": (b"[1, null]", "null"),
    "string": (b'["1"]', "not a number"),
    "out of range": (b'{"data": [256], "dtype": "uint8"}', "256 does not fit"),
    "fraction": (b'{"data": [1.5], "dtype": "int32"}', "1.5 does not fit"),
    "nan as integer": (b'{"data": [NaN], "dtype": "int32"}', "nan does not fit"),
    "overflowing float": (b'{"data": [1e10], "dtype": "float16"}', "does not fit float16"),
    "rounded": (b"[9007199254740993, 0.5]", "rounded"),
    "over 64 bits": (b"[18446744073709551616]", "does not fit"),
    "wrong shape": (b'{"data": [1, 2], "shape": [3]}', "reshape"),
    "turned shape": (b'{"data": [[1, 2, 3], [4, 5, 6]], "shape": [3, 2]}', "nested as"),
    "unknown key": (b'{"data": [1], "type": "int8"}', "'type'"),
    "repeated key": (b'{"data": [1], "data": [2]}', "repeated"),
    "deep": (b"[" * 100_000, "malformed"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_file_is_refused_with_its_cause(read, case):
    read.refuses(*REFUSED[case])


@pytest.mark.parametrize("format", ["npy", "npz", "safetensors", "json", *TABLES])
def test_a_truncated_file_is_refused_wherever_it_is_cut(store, read, tmp_path, format):
    store.put("source", np.arange(300).reshape(100, 3))
    store.save("source", path := tmp_path / f"t.{format}")
    data = path.read_bytes()
    for size in [3, 9, 20, len(data) // 2, len(data) - 9, len(data) - 8, len(data) - 1]:
        read.refuses(data[:size], "truncated|cut off")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_json_in_any_encoding_keeps_nan_and_64_bit_integers(read, encoding):
    def tensor(text):
        return read(text.encode(encoding))

    special = tensor('\r\n {"data": [NaN, "NaN", -Infinity, "Infinity"], "dtype": "float32"}')
    assert str(special.tolist()) == "[nan, nan, -inf, inf]"
    for numbers, dtype in [([2**63 - 1, -(2**63)], "int64"), ([2**64 - 1, 0], "uint64")]:
        found = tensor(json.dumps(numbers))
        assert (found.tolist(), found.dtype) == (numbers, dtype)
    full = tensor('{"data": [1, 2.0], "dtype": "i1", "shape": [2, 1], "metadata": {"é": 1}}')
    assert (full.tolist(), full.dtype, full.metadata) == ([[1], [2]], "int8", {"é": 1})


def test_json_that_is_written_is_strict(store, http):
    store.put("b", {"x": np.array([np.nan, -np.inf, 0.1]), "n": np.array(2**64 - 1, "u8")})
    text = http.get("/v1/data/b?format=json").text
    assert json.loads(text, parse_constant=pytest.fail) == {
        "x": {"dtype": "float64", "shape": [3], "data": ["NaN", "-Infinity", 0.1]},
        "n": {"dtype": "uint64", "shape": [], "data": 2**64 - 1},
    }


def test_raw_bytes_need_a_dtype_and_are_never_a_file_by_mistake(store, http):
    def put(query, body, **options):
        return http.put(f"/v1/tensors/t?{query}", content=body, **options)

    put("dtype=>u2&shape=2,1", in_pieces(b"\0\1\0\2", 3)).raise_for_status()
    assert store.get("t").tolist() == [[1], [2]]
    put("dtype=int8", b"[1,2]", headers={"Content-Type": "application/json"}).raise_for_status()
    for query, body, reason in [
        ("dtype=f4&shape=2", bytes(7), "truncated"),
        ("dtype=f4&shape=2", in_pieces(bytes(9), 2), "inconsistent"),
        ("shape=2", bytes(8), "need dtype="),
        ("dtype=u1", FOUR, "leave it out"),
        ("dtype=u1", safetensors({"a": ONE}, b"x"), "leave it out"),
        ("dtype=u1", zipped({"a.npy": FOUR}), "leave it out"),
        ("dtype=u1", b"[1, 2, 3]", "application/json"),
    ]:
        assert reason in put(query, body).json()["detail"]
    assert store.get("t").tolist() == [1, 2]
    put("dtype=u1&shape=3", b"[1]").raise_for_status()
    put("dtype=i4", b"\xff" * 8).raise_for_status()
    assert store.get("t").tolist() == [-1, -1]


def test_members_and_slices_are_downloaded(store, http, read):
    store.put("b", NESTED)
    reply = http.get("/v1/data/b", params={"member": "layers.0.w", "slice": "::-1, 1"})
    assert np.load(io.BytesIO(reply.content)).tolist() == [5, 3, 1]
    part = read(http.get("/v1/data/b", params={"member": "layers.0"}).content)
    assert comparable(part) == comparable(NESTED["layers"][0])
    assert comparable(read(http.get("/v1/data/b").content)) == comparable(NESTED)
    assert "choose a member" in http.get("/v1/data/b?format=npy").json()["detail"]
