"""Loading from open files. What a path gives is the judge."""

import gzip
import io
import os
import subprocess
import tarfile
import tempfile
import zipfile

import numpy as np
import pytest
from support import MIB, comparable, pattern
from support.files import FOUR, SAMPLES, entry, flipped, npy, safetensors, zipped

import tensorlib as tl


class Pipe:
    """Only `read`, which gives less than it is asked for."""

    def __init__(self, data, most=1001):
        self._file, self._most = io.BytesIO(data), most

    def read(self, size):
        return self._file.read(min(size, self._most))


def at_a_position(file, data):
    file.write(b"other" + data)
    file.seek(5)
    return file


def in_a_file(data):
    file = tempfile.TemporaryFile()  # noqa: SIM115
    file.write(data)
    file.seek(0)
    return file


def in_a_tar(data):
    member, file = tarfile.TarInfo("x"), in_a_file(b"")
    member.size = len(data)
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(member, io.BytesIO(data))
    file.seek(0)
    return tarfile.open(fileobj=file).extractfile("x")


OPENERS = {
    "file": in_a_file,
    "file at a position": lambda data: at_a_position(in_a_file(b""), data),
    "BytesIO at a position": lambda data: at_a_position(io.BytesIO(), data),
    "pipe": Pipe,
    "zip member": lambda data: zipfile.ZipFile(io.BytesIO(zipped({"x": data}))).open("x"),  # noqa: SIM115
    "tar member": in_a_tar,
    "gzip": lambda data: gzip.GzipFile(fileobj=in_a_file(gzip.compress(data))),
}


@pytest.mark.parametrize("opener", OPENERS)
def test_an_open_file_gives_what_its_path_does(store, tmp_path, opener):
    for kind, (data, columns) in SAMPLES.items():
        (path := tmp_path / "file").write_bytes(data)
        store.load("expected", path, columns=columns)
        store.load("t", file := OPENERS[opener](data), columns=columns)
        found, expected = store.get("t"), store.get("expected")
        assert comparable(found) == comparable(expected), kind
        assert found.metadata == expected.metadata
        assert file.read(1) == b""  # at its end, and still open


@pytest.mark.parametrize("kind", SAMPLES)
def test_a_short_or_a_long_stream_stores_nothing(store, kind):
    data, columns = SAMPLES[kind]
    version = store.put("t", [1]).version
    streamed = kind.startswith(("npy", "safetensors"))
    for bad in (data[:9], data[: len(data) // 2], data[:-1], *[data + b"x"] * streamed):
        with pytest.raises(tl.TensorlibError, match="cannot load the open file"):
            store.load("t", Pipe(bad), columns=columns)
    assert store.get("t").version == version and store.stats().drafts == 0


def test_a_checksum_at_the_end_is_heard_before_the_seal(store):
    data = safetensors({"a": entry("U8", [99], 0, 99), "b": entry("U8", [1], 99, 100)}, bytes(100))
    packed = gzip.compress(data)
    with (
        gzip.open(io.BytesIO(flipped(packed, len(packed) - 5))) as file,
        pytest.raises(OSError, match="CRC"),
    ):
        store.load("t", file, columns=["a"])
    assert "t" not in store


def test_files_that_cannot_be_read_are_explained(store, tmp_path):
    (path := tmp_path / "t.npy").write_bytes(FOUR)
    closed, ended, (reading, writing) = io.BytesIO(), io.BytesIO(), os.pipe2(os.O_NONBLOCK)
    closed.close()
    ended.write(FOUR)
    with (
        path.open() as text,
        path.open("ab") as appending,
        open(reading, "rb") as pipe,
        open(writing, "wb"),
        tempfile.NamedTemporaryFile("w+") as wrapped,
    ):
        for file, reason in [
            (text, r"t\.npy.*as text.*'rb'"),
            (io.StringIO("[1]"), "as text"),
            (wrapped, "as text"),
            (appending, "not open for reading"),
            (closed, "not open for reading"),
            (ended, r"seek\(0\)"),
            (io.BytesIO(), "empty"),
            (pipe, "non-blocking"),
            (FOUR, "BytesIO"),
            (io.BytesIO(b'{"weight_map": {"a": "b"}}'), "its path or URL"),
        ]:
            with pytest.raises(tl.TensorlibError, match=reason):
                store.load("t", file)
    with pytest.raises(tl.InvalidInput, match="only for a URL"):
        store.load("t", path, storage_options={"anon": True})


def test_only_the_formats_that_need_it_use_a_temporary_file(store, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    for kind in ("npy", "safetensors", "json"):
        store.load("t", Pipe(SAMPLES[kind][0]))
    (path := tmp_path / "t").write_bytes(SAMPLES["parquet"][0])
    with path.open("rb") as file:
        store.load("t", file)
    with pytest.raises(FileNotFoundError, match="absent"):
        store.load("t", Pipe(path.read_bytes()))


def test_a_full_temporary_folder_is_named(store, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: open("/dev/full", "wb"))  # noqa: SIM115
    with pytest.raises(tl.LimitExceeded, match="set TMPDIR"):
        store.load("t", Pipe(SAMPLES["npz"][0]))


def test_a_restart_half_way_reads_the_file_again_if_it_can(serve):
    service, array = serve(), pattern(5 * MIB)
    store, restarts = service.connect(), []

    def restart(done, total):
        if not restarts:
            restarts.append(service.restart())

    store.load("t", at_a_position(io.BytesIO(), npy(array)), progress=restart)
    restarts.clear()
    with pytest.raises(tl.ServiceUnavailable, match="cannot be read twice"):
        store.load("t", Pipe(npy(array[::-1]), MIB), progress=restart)
    assert np.array_equal(store.get("t"), array) and store.stats().drafts == 0


def test_a_real_pipe(store, tmp_path):
    (path := tmp_path / "t").write_bytes(npy(array := pattern(MIB)))
    with subprocess.Popen(["cat", path], stdout=subprocess.PIPE) as process:
        store.load("t", process.stdout)
    assert np.array_equal(store.get("t"), array)
