"""What compose.yaml runs: `demo.py produce` fills a tensor, and `demo.py work` reads it."""

import os
import sys
from pathlib import Path

import numpy as np

import tensorlib as tl

MIB = 1 << 20
SHAPE = (262_144, 1024)  # 1 GiB of float32


def own_memory() -> int:
    """The bytes that this process shares with no other."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) * 1024


def produce(store: tl.Store) -> None:
    with store.create("embeddings", SHAPE, "float32") as tensor:
        array = tensor.numpy()
        array[:] = np.arange(SHAPE[0], dtype=np.float32)[:, None]
    print(f"wrote {array.nbytes // MIB} MiB as user {os.getuid()}")


def work(store: tl.Store) -> None:
    array = store.get("embeddings", timeout=120).numpy()
    mean = array.mean(dtype=np.float64)
    print(
        f"read {array.nbytes // MIB} MiB as user {os.getuid()}, with a mean of {mean}, "
        f"using {own_memory() // MIB} MiB of its own"
    )


if __name__ == "__main__":
    {"produce": produce, "work": work}[sys.argv[1]](tl.connect())
