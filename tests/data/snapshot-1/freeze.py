"""Made the archive beside it: run with tests/ on PYTHONPATH, and only once."""

import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from support import Service
from support.snapshots import fill

ARCHIVE = Path(__file__).resolve().with_name("snapshot.tar.gz")

with Service() as service, tempfile.TemporaryDirectory() as folder:
    store = service.connect()
    fill(store, 100)
    store.put("pieces", np.repeat(np.arange(5, dtype="uint8"), 1 << 20))
    store.snapshot(folder)
    owner = ("--owner=0", "--group=0", "--numeric-owner")
    subprocess.run(["tar", "-czf", ARCHIVE, "-C", folder, *owner, *os.listdir(folder)], check=True)
