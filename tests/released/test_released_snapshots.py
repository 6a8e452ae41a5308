"""A snapshot as it was first written. Only add to it."""

import struct
import subprocess
from zlib import crc32

import msgspec
import numpy as np
import pyarrow as pa
import pytest
from support import ROOT, address

GRID = np.arange(12).reshape(3, 4).tolist()


@pytest.fixture
def frozen(tmp_path):
    archive = ROOT / "tests/data/snapshot-1/snapshot.tar.gz"
    subprocess.run(["tar", "-xzof", archive, "-C", tmp_path], check=True)
    return tmp_path


def test_it_is_restored_whole(serve, frozen):
    store = serve("--restore", frozen).connect()
    plain = {
        "z/first": GRID,
        "fortran": GRID,
        "empty": [],
        "counter": [1, 2],
        "counter/second": [2],
        "expiring é": [3],
        "column": ["a", None, "c"],
        "draft": [[7, 7], [7, 7]],
        "new name": [4],
    }
    others = "tied", "large", "table", "object", "views", "rows", "pieces"
    assert store.list() == sorted([*plain, *others])
    assert {name: store.get(name).tolist() for name in plain} == plain
    first, tied, views = store.info("z/first"), store.get("tied"), store.get("views")
    assert (first.version, first.metadata) == (1, {"id": 1766000000123456789})
    assert store.get("fortran").numpy().flags.f_contiguous and store.info("fortran").evictable
    assert list(tied) == ["b", 3, "a"] and address(tied["a"].numpy()) == address(tied["b"].numpy())
    expiring = store.info("expiring é")
    assert expiring.expires - expiring.created == pytest.approx(9e9, abs=1)
    assert store.get("object").unpickle()["array"].tolist() == GRID
    words = pa.table({"n": [0, 1, 2], "word": ["zero", None, "two"]}, metadata={"k": "v"})
    assert store.get("table").table().equals(words, check_metadata=True)
    assert store.get("rows").table().equals(words[1:], check_metadata=True)
    assert views["strided"].tolist() == [[9, 11], [1, 3]]
    assert views["words"].tolist() == ["two", "zero"]
    assert views["end"].tolist() == store.get("large")[-9:].tolist()
    assert np.array_equal(store.get("pieces"), np.repeat(np.arange(5), 1 << 20))
    store.get("counter", writable=True)[1] = 5
    assert store.get("counter/second").tolist() == [5]


@pytest.mark.filterwarnings("ignore:a snapshot has only names")
def test_old_and_new_ones_are_as_the_format_page_says(store, frozen):
    store.restore(frozen)
    store.snapshot(frozen / "new")
    for folder in (frozen, frozen / "new"):
        raw = (folder / "snapshot.index").read_bytes()
        assert raw == (folder / "snapshot.index-copy").read_bytes()
        lead = b"\x89TLSNP\r\n", 1, crc32(raw[:12] + raw[24:]), len(raw) - 24
        assert struct.unpack_from("<8sIIQ", raw) == lead
        _, prefix, files, objects = msgspec.msgpack.decode(raw[24:])[:4]
        assert (prefix, set(files)) == ("", {path.name for path in folder.glob("*.tldata")})
        assert (len(objects), sum(each[2] for each in objects)) == (20, 16)
        for _, name, *_, manifest_size, data_size, _, file, offset, checksums in objects:
            start = 80 + len(name.encode())
            size = (start + manifest_size + 63) // 64 * 64 + data_size - start
            body = (folder / file).read_bytes()[offset : offset + size]
            assert checksums == [crc32(body[i : i + 2**20]) for i in range(0, size, 2**20)]
    assert len(bytes.fromhex(msgspec.msgpack.decode(raw[24:])[4])) == 16  # its lineage
