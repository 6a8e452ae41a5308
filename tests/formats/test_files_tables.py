"""Arrow IPC, Feather and Parquet as pyarrow writes them."""

import io
import itertools
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import MIB, comparable, need, pattern
from support.files import flipped, tensors
from support.tables import ROWS, others, same_table

import tensorlib as tl
from tensorlib._formats import ipc, parquet, tables
from tensorlib._interop import dense


def written(batches, kind, compression=None, **options):
    file = io.BytesIO()
    if kind == "parquet":
        writer = pq.ParquetWriter(file, batches[0].schema, compression=compression)
    else:
        new = pa.ipc.new_file if kind == "file" else pa.ipc.new_stream
        options = pa.ipc.IpcWriteOptions(compression=compression, **options)
        writer = new(file, batches[0].schema, options=options)
    with writer:
        for batch in batches:
            writer.write_batch(batch)
    return file.getvalue()


def read_by_pyarrow(data):
    if data.startswith(b"PAR1"):
        return pq.ParquetFile(pa.BufferReader(data)).read()
    return (pa.ipc.open_file if data.startswith(b"ARROW1") else pa.ipc.open_stream)(data).read_all()


def cut(columns):
    """Batches of uneven length, some empty, that start in the middle of a byte of bits."""
    batch = pa.record_batch(columns)
    return [batch[a:b] for a, b in itertools.pairwise([0, 0, 3, 3, 20, ROWS, ROWS])]


def numeric():
    """Each column, and the array that it stands for."""
    random = np.random.default_rng(0)
    for dtype in ("?", "i1", "u2", "i4", "u8", "f2", "f4", "f8"):
        array = random.integers(0, 2 if dtype == "?" else 100, (ROWS, 3, 2)).astype(dtype)
        pairs = pa.FixedSizeListArray.from_arrays(pa.array(array.reshape(-1)), 2)
        yield pa.array(array[:, 0, 0]), array[:, 0, 0]
        yield pa.FixedSizeListArray.from_arrays(pairs, 3), array
        yield tensors(array), array
        for plain in (pa.list_, pa.large_list):
            yield pa.array(list(array[:, 0]), plain(pa.from_numpy_dtype(array.dtype))), array[:, 0]
    physical = np.arange(ROWS * 24).reshape(ROWS, 2, 3, 4)
    for order in itertools.permutations(range(3)):
        yield tensors(physical, order), physical.transpose(0, *(axis + 1 for axis in order))


WRITERS = [
    *itertools.product(["file", "stream"], [None, "lz4", "zstd"]),
    ("parquet", None),
    ("parquet", "zstd"),
]


@pytest.mark.parametrize(("kind", "compression"), WRITERS)
def test_numeric_columns_are_read_among_all_others(read, kind, compression):
    beside = itertools.cycle(others()[:1] + others()[4:6] if kind == "parquet" else others())
    columns, expected = {}, {}
    for i, (column, array) in enumerate(numeric()):
        columns |= {f"other {i}": next(beside), f"c.{i}": column}
        expected[f"c.{i}"] = array
    data = written(cut(columns), kind, compression)
    assert comparable(read(data, columns=list(expected))) == comparable(expected)
    same_table(read.store.attach(read.store.load("t", read.path)).table(), read_by_pyarrow(data))


@pytest.mark.parametrize(("kind", "compression"), WRITERS)
def test_columns_are_read_in_pieces_smaller_than_a_row(
    store, tmp_path, monkeypatch, kind, compression
):
    monkeypatch.setattr(dense, "_STEP", 3)
    monkeypatch.setattr(ipc, "CHUNK", 8)
    monkeypatch.setattr(parquet, "CHUNK", 8)
    monkeypatch.setattr(tables, "_GROUP_BYTES", 400)  # some columns in groups, and some alone
    pairs = {str(i): pair for i, pair in enumerate(numeric())}
    data = written(cut({name: pair[0] for name, pair in pairs.items()}), kind, compression)
    (tmp_path / "t").write_bytes(data)
    store.load("t", tmp_path / "t")
    assert comparable(store.get("t")) == comparable({name: pair[1] for name, pair in pairs.items()})


@pytest.mark.parametrize("kind", ["file", "stream"])
def test_files_in_the_format_from_before_arrow_1(read, kind):
    codes = pa.array([0] * ROWS, pa.int8())
    columns = {"u": pa.UnionArray.from_sparse(codes, [codes]), "a": np.arange(ROWS)}
    options = {"metadata_version": pa.ipc.MetadataVersion.V4, "use_legacy_format": kind == "file"}
    assert read(written(cut(columns), kind, **options), ["a"])["a"].tolist() == list(range(ROWS))


@pytest.mark.parametrize("kind", ["file", "stream", "parquet"])
def test_a_late_null_or_a_list_of_another_length_makes_a_column(read, kind):
    columns = [
        pa.array([1, 2, None]),
        pa.array([1.0, 2, None]),  # which pandas did not write
        pa.array([[1, 2], [3, 4], [5, None]], pa.list_(pa.int8(), 2)),
        tensors(np.empty((3, 1)), values=pa.array([1.0, 2, None])),
        pa.array([[1], [3], None]),
        pa.array([[1, 2], [3, 4], [5, None]]),
        pa.array([[[1], [2]], [[3], [4]], [[5, 6], []]]),
        *([[0.5] * n for n in sizes] for sizes in [(2, 1, 3), (2, 2, 1), (0, 0, 3), (1, 0, 1)]),
        *([pa.array([[1], [3], None], pa.list_(pa.int8(), 1))] if kind != "parquet" else []),
    ]
    nested = [[[1, 2]], [[3, 4]], [[5, 6]]]
    batch = pa.record_batch({"good": nested} | {str(i): c for i, c in enumerate(columns)})
    bundle = read(data := written([batch[:2], batch[2:]], kind))
    assert [type(member) for member in bundle.values()] == [tl.Tensor] + [tl.Column] * len(columns)
    assert bundle["good"].tolist() == nested
    same_table(bundle.table(), read_by_pyarrow(data))


@pytest.mark.parametrize("method", ["to_parquet", "to_feather"])
def test_embeddings_as_pandas_writes_them(read, tmp_path, method):
    rows = np.arange(12, dtype="f4").reshape(3, 4)
    getattr(need("pandas").DataFrame({"id": [7, 8, 9], "e": list(rows)}), method)(tmp_path / "t")
    found = read((tmp_path / "t").read_bytes())
    assert comparable(found) == comparable({"id": np.arange(7, 10), "e": rows})


@pytest.mark.parametrize("kind", ["file", "stream", "parquet"])
def test_a_table_with_no_rows_keeps_its_shapes(read, kind):
    batch = pa.record_batch({"a": pa.array([True]), "b": tensors(np.ones((1, 2, 3)))})
    bundle = read(written([batch[:0]], kind))
    assert comparable(bundle) == comparable({"a": np.ones(0, bool), "b": np.ones((0, 2, 3))})


@pytest.mark.parametrize("kind", ["file", "stream", "parquet"])
def test_a_table_with_no_batches_is_read(read, kind):
    new = {"file": pa.ipc.new_file, "stream": pa.ipc.new_stream, "parquet": pq.ParquetWriter}[kind]
    new(file := io.BytesIO(), pa.schema({"a": pa.int8(), "b": pa.list_(pa.int8())})).close()
    expected = {"a": np.ones(0, "i1"), "b": np.ones((0, 0), "i1")}
    assert comparable(read(file.getvalue())) == comparable(expected)


@pytest.mark.parametrize("kind", ["file", "parquet"])
def test_columns_whose_names_clash(read, kind):
    data = written([pa.record_batch([[1], [2], [3]], names=["a", "a", "b"])], kind)
    read.refuses(data, "two columns are named 'a'")
    assert read(data, ["b"])["b"].tolist() == [3]
    dotted = written([pa.record_batch({"a": [{"b": 1}], "a.b": [2]})], kind)
    assert read(dotted, ["a.b"])["a.b"].tolist() == [2]


def test_a_stream_without_its_end_mark_is_taken_as_cut_short(read):
    read.refuses(written(cut({"a": np.arange(ROWS)}), "stream")[:-8], "truncated.*end mark")


def test_a_changed_value_in_our_parquet_fails_its_checksum(store, http, read):
    store.put("source", values := pattern(1000).view("u8"))
    data = http.get("/v1/data/source?format=parquet").content
    read.refuses(flipped(data, data.index(values[50:52].tobytes())), "checksum")


def test_columns_of_unequal_length_are_not_a_table(store, http):
    store.put("b", {"a": np.ones(2), "b": np.ones(3)})
    assert "one length" in http.get("/v1/data/b?format=parquet").json()["detail"]


@pytest.mark.parametrize("kind", ["file", "stream", "parquet"])
@pytest.mark.parametrize("rows", [np.arange(5), np.arange(15).reshape(5, 3)], ids=["flat", "lists"])
def test_a_zeroed_byte_never_loses_rows_that_pyarrow_would_find(store, tmp_path, kind, rows):
    batch, path, refusals = pa.record_batch({"c": rows.tolist()}), tmp_path / "t", 0
    data = written([batch], kind, "none" if kind == "parquet" else None)
    for at in np.flatnonzero(np.frombuffer(data, "u1")):
        path.write_bytes(data[:at] + b"\0" + data[at + 1 :])
        try:
            found = store.attach(store.load("t", path, columns=["c"]))["c"]
        except tl.TensorlibError:
            refusals += 1
            continue
        if getattr(found, "shape", None) != rows.shape:  # a sound file of other contents
            assert found.tolist() == read_by_pyarrow(path.read_bytes())["c"].to_pylist(), at
    assert refusals > 20


def test_damaged_row_boundaries_in_parquet_lose_no_values(read):
    rows = np.arange(15).reshape(5, 3).tolist()
    data = written([pa.record_batch({"c": rows})], "parquet", "none")
    levels = bytes([0b10110110, 0b01101101])  # a bit for each value: 0 begins a row
    assert data.count(levels) == 1
    read.refuses(data.replace(levels, b"\0" + levels[1:]), "5 values, and the file says 15")


def test_a_big_endian_stream_is_refused(read):
    data = bytearray(written([pa.record_batch({"a": [1]})], "stream"))
    # pyarrow leaves the field out. It is made to point at the count of columns, as 1 means big.
    layout = data.index(bytes([8, 0, 8, 0, 0, 0, 4, 0]))
    assert data[layout + 16] == 1
    data[layout + 4] = 8
    assert pa.ipc.open_stream(data).read_all()["a"].to_pylist() == [1 << 56]
    read.refuses(bytes(data), "big-endian")


def claiming(size, column, kind):
    """A compressed file in which the one buffer of 8,000 bytes says that it has ``size``."""
    data = written([pa.record_batch({"a": column, "b": np.ones(len(column), "i1")})], kind, "zstd")
    prefix, magic = (8000).to_bytes(8, "little"), b"\x28\xb5\x2f\xfd"
    assert data.count(prefix + magic) == 1
    return data.replace(prefix + magic, size.to_bytes(8, "little") + magic)


@pytest.mark.parametrize("kind", ["file", "stream"])
@pytest.mark.parametrize("column", [np.zeros(1000), [[0.0] * 1000]], ids=["flat", "list"])
def test_a_compressed_batch_larger_than_memory_is_refused(read, kind, column):
    read.refuses(claiming(1 << 50, column, kind), "decompressing one batch.*smaller batches")


@pytest.mark.parametrize("kind", ["file", "stream"])
def test_a_dictionary_that_is_not_wanted_is_never_decompressed(read, kind):
    column = pa.DictionaryArray.from_arrays([0], np.zeros(1000))
    assert read(claiming(1 << 50, column, kind), ["b"])["b"].tolist() == [1]
    read.refuses(claiming(1 << 50, column, kind), "decompressing one batch")


def test_compression_that_is_named_as_in_arrow_0_17_is_bounded_too(read):
    batch, file = pa.record_batch({"a": [1 << 50, 0]}), io.BytesIO()
    options = pa.ipc.IpcWriteOptions(metadata_version=pa.ipc.MetadataVersion.V4)
    with pa.ipc.new_stream(file, batch.schema, options=options) as writer:
        writer.write_batch(batch, {"ARROW:experimental_compression": "zstd"})
    read.refuses(file.getvalue(), "decompressing one batch")


def test_a_false_count_of_buffers_in_a_column_that_is_left_out_is_refused(read):
    views = pa.concat_arrays([pa.array(["longer than a view"], pa.string_view())] * 77)
    data = written([pa.record_batch({"v": views, "a": np.zeros(77)})], "stream")
    counts = struct.pack("<Iq", 1, 77)
    assert data.count(counts) == 1
    read.refuses(data.replace(counts, struct.pack("<Iq", 1, 2**31 - 1)), "fewer buffers", ["a"])


def test_a_service_decompresses_no_batch_far_larger_than_its_store(serve):
    with serve("--capacity", "16MiB", http=True).http() as http:
        reply = http.put("/v1/tensors/t", content=claiming(257 * MIB, np.zeros(1000), "file"))
    assert reply.status_code == 413 and "256.0 MiB is available" in reply.json()["detail"]


def test_memory_is_checked_again_once_the_stored_copy_has_its_own(store, tmp_path, monkeypatch):
    path = tmp_path / "t"
    path.write_bytes(written([pa.record_batch({"a": np.zeros(20 * MIB, "u1")})], "file", "lz4"))
    monkeypatch.setattr(ipc, "_available_memory", lambda: 30 * MIB - store.stats().used)
    with pytest.raises(tl.LimitExceeded, match=r"needs 20\.0 MiB"):
        store.load("t", path)
    assert store.stats().drafts == 0


def test_the_narrow_columns_of_a_wide_table_are_read_together(store, tmp_path, monkeypatch):
    columns = {f"c{i}": np.arange(ROWS) + i for i in range(500)}
    lists = {f"l{i}": np.full((ROWS, 2), i) for i in range(500)}
    batches = cut(columns | {name: list(array) for name, array in lists.items()})
    (tmp_path / "t").write_bytes(written(batches, "file"))
    passes, open_stream = [], pa.ipc.open_stream
    monkeypatch.setattr(
        pa.ipc, "open_stream", lambda *args, **kw: passes.append(1) or open_stream(*args, **kw)
    )
    store.load("t", tmp_path / "t")
    assert comparable(store.get("t")) == comparable(columns | lists)
    assert len(passes) == 2  # one to find that they are tensors
