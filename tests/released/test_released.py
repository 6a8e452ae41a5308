"""What earlier releases wrote and sent still works. Add to this file, and never change it."""

import socket
import subprocess

import numpy as np
import pytest
from support import ROOT

import tensorlib as tl

HANDLE_1 = (
    "tl1.mKovZWxzZXdoZXJl2SBjN2EwZmI1ZDgxOTE3ZTAyNTg0NGRjMTcxYWVlYzU4OKltb2RlbHMvw6kDwJAAk5ECkf0E"
)
DELETE_1 = bytes.fromhex("019405c410000102030405060708090a0b0c0d0e0fa7636f6c756d6e73c0")


def test_format_1(serve, shm_path):
    subprocess.run(["tar", "-xzof", ROOT / "tests/data/store-1.tar.gz"], cwd=shm_path, check=True)
    service = serve("--spill-dir", shm_path / "disk", path=shm_path / "store")
    store = service.connect()
    assert store.list() == ["columns", "models/é", "spilled"]
    assert store.info("spilled").spilled
    assert np.array_equal(store.get("spilled"), np.arange(40000) % 256)

    model = store.get("models/é")
    arrays = model.numpy()
    assert (model.metadata, arrays[7], arrays["lr"]) == ({"epoch": 3}, -(2**70), 0.5)
    assert arrays["w"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert np.shares_memory(arrays["w"], arrays["tied"])
    assert (arrays["layers"][0]["b"].dtype.name, arrays["layers"][1]) == ("bfloat16", None)
    assert tl.attach(HANDLE_1).tolist() == [4, 1]

    columns, info = store.get("columns", writable=True), store.info("columns")
    assert (columns.tolist(), columns.layout.order) == ([[0, 1, 2], [3, 4, 5]], "column-major")
    assert info.evictable
    assert info.expires - info.created == pytest.approx(1e10)

    queue = store.queue("q")
    with pytest.raises(tl.QueueFull):
        queue.put(3, timeout=0)
    assert [queue.get().item(), queue.get().item()] == [1, 2]
    assert store.put("new", 1).version == 8

    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as control:
        control.connect(f"{service.path}/control.sock")
        control.send(DELETE_1)
        assert control.recv(100) == b"\x00\xc0"
    assert "columns" not in store
