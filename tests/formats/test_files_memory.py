"""Loading takes under 128 MiB beyond the stored copy. $TESTS_FILE_MIB sets the tensor's size.

The files are the hardest of their kind: one member, one batch or one row group. A compressed Arrow
batch is decompressed whole, so it takes its own size besides.
"""

import os
import zipfile
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import MIB, children, memory_of, run_python
from support.files import tensors

from tensorlib._formats import files

SIZE = int(os.environ.get("TESTS_FILE_MIB", "160")) * MIB
BATCHES = {"arrow small batches": 2048, "feather": 1, "arrows": 2}


def write(path, kind, array):
    if kind == "npy":
        np.save(path, array.byteswap().view(array.dtype.newbyteorder()))
    elif kind in ("safetensors", "sharded"):
        with path.open("wb") as file:
            file.writelines(files.encode({"x": array}, {}, "safetensors").chunks)
        if kind == "sharded":
            shard = path.rename(path.with_name("shard"))
            with zipfile.ZipFile(path, "w") as archive:
                archive.writestr("m.safetensors.index.json", '{"weight_map": {"x": "shard"}}')
                archive.write(shard, "shard")
            shard.unlink()
    elif kind == "npz":
        with (
            zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
            archive.open("x.npy", "w", force_zip64=True) as member,
        ):
            np.save(member, array)
    elif kind.startswith("parquet"):
        table = pa.table({"x": tensors(array) if kind == "parquet tensors" else array.reshape(-1)})
        pq.write_table(table, path, row_group_size=len(table))
    else:
        column = tensors(array[None] if kind == "arrow one row" else array)
        table = pa.table({"unread": pa.nulls(len(column), pa.int8()), "x": column})
        options = pa.ipc.IpcWriteOptions(compression={"feather": "lz4", "arrows": "zstd"}.get(kind))
        new = pa.ipc.new_stream if kind == "arrows" else pa.ipc.new_file
        with new(path, table.schema, options=options) as writer:
            writer.write_table(table, len(table) // BATCHES.get(kind, 1))


LOAD = """
    def peak():
        return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) << 10

    store, before = tl.connect(sys.argv[1]), peak()
    store.load("t", sys.argv[2], columns=sys.argv[3:] or None)
    print(peak() - before)
"""
KINDS = [
    "npy",
    "npz",
    "safetensors",
    "sharded",
    "arrow one row",
    "arrow small batches",
    "arrows",
    "feather",
]


def measured(service, path, columns, check):
    """The memory that it takes to load a file, and to upload it."""

    def private_memory():
        return sum(memory_of(pid, "RssAnon") for pid in (service.pid, *children(service)))

    try:
        by_load = int(run_python(LOAD, service.path, path, *columns))
        check()
        with service.http(timeout=800) as http, path.open("rb") as file:
            http.get("/v1/stats")
            # Sampled, as the service's own peak includes its mapping of the stored copy.
            private = [private_memory()]
            with ThreadPoolExecutor(1) as pool:
                body = iter(lambda: file.read(MIB), b"")
                upload = pool.submit(
                    http.put, "/v1/tensors/t", content=body, params={"columns": columns}
                )
                while not wait([upload], 0.002).done:
                    private.append(private_memory())
            upload.result().raise_for_status()
        by_http = max(private) - private[0]
        check()
    finally:
        path.unlink()
    return by_load, by_http


@pytest.mark.timeout(900)
@pytest.mark.parametrize("kind", [*KINDS, "parquet", "parquet tensors"])
def test_a_large_file_is_streamed(serve, tmp_path, kind):
    array = np.empty((SIZE // 8192, 1024), np.int64)
    array[:] = np.arange(len(array))[:, None]
    write(path := tmp_path / "t.npy", kind, array)
    service = serve("--capacity", SIZE + 8 * MIB, http=True)  # no room for a second copy
    store, columns = service.connect(), ["x"] if kind.startswith(("arrow", "feather")) else []
    most = 128 * MIB + (SIZE // BATCHES[kind] if kind in BATCHES else 0)

    def check():
        found = store.get("t").numpy()
        found = found["x"] if isinstance(found, dict) else found
        assert np.array_equal(found.reshape(array.shape), array)
        store.delete("t")

    by_load, by_http = measured(service, path, columns, check)
    by_load -= SIZE if kind in ("npy", "safetensors") else 0  # these map the stored copy
    print(f"{kind}: {by_load / MIB:.0f} MiB by load, {by_http / MIB:.0f} MiB by HTTP")
    assert -4 * MIB < by_load < most and by_http < most


def ordinary_rows(number, count=1 << 15):
    """About 1 KiB each: text that does not repeat, ragged tokens, and numbers."""
    random = np.random.default_rng(number)
    ends = np.cumsum([0, *random.integers(64, 192, count)], dtype="i4")
    letters = random.integers(97, 101, 4 * ends[-1], "u1")
    return pa.table(
        {
            "text": pa.StringArray.from_buffers(count, *map(pa.py_buffer, (4 * ends, letters))),
            "tokens": pa.ListArray.from_arrays(ends, random.integers(0, 50_000, ends[-1], "i4")),
            "id": np.arange(count) + number * count,
            "score": pa.array(random.random(count), mask=random.random(count) < 0.1),
        }
    )


@pytest.mark.timeout(900)
@pytest.mark.parametrize("kind", ["parquet", "feather"])
def test_a_large_table_of_text_and_ragged_rows_is_streamed(serve, tmp_path, kind):
    size = max(SIZE, 288 * MIB)  # well over the 170 MiB that decompressing can take
    path, groups, last = tmp_path / "t", size // (32 * MIB), ordinary_rows(0)
    if kind == "parquet":
        writer = pq.ParquetWriter(path, last.schema)
    else:
        writer = pa.ipc.new_file(
            path, last.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")
        )
    with writer:
        for number in range(groups):
            writer.write_table(last := ordinary_rows(number))
    service = serve("--capacity", size + size // 8, http=True)
    store = service.connect()

    def check():
        table = store.get("t").table()
        assert table.nbytes > size and table[len(last) * (groups - 1) :].equals(last)
        del table
        store.delete("t")

    by_load, by_http = measured(service, path, [], check)
    print(f"{kind} table: {by_load / MIB:.0f} MiB by load, {by_http / MIB:.0f} MiB by HTTP")
    most = min(256 * MIB, size - 16 * MIB)  # which a second copy would be over
    assert 0 < by_load < most and by_http < most
