"""The real service, which kills itself before its Nth change to a file once it is armed.

Armed by a file ``arm`` beside the store, which holds N.
"""

import importlib
import os
import signal
import socket
import sys
from pathlib import Path

from forking import fork_on_request

from tensorlib_service.cli import main

ARM = None
steps = 0


def fatal(function):
    def counted(*args, **options):
        global steps
        if ARM and ARM.exists():
            steps += 1
            if steps == int(ARM.read_text()):
                ARM.with_name("died").write_text(function.__name__)
                os.kill(os.getpid(), signal.SIGKILL)
        return function(*args, **options)

    return counted


for name in (
    "link",
    "unlink",
    "rename",
    "pwrite",
    "pwritev",
    "fchmod",
    "chmod",
    "ftruncate",
    "posix_fallocate",
    "fsync",
):
    setattr(os, name, fatal(getattr(os, name)))
for name in ("send", "sendmsg"):
    setattr(socket.socket, name, fatal(getattr(socket.socket, name)))
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # as `main` would, before NumPy is imported
importlib.import_module("tensorlib_service.main")
fork_on_request()
ARM = Path(sys.argv[sys.argv.index("--store") + 1]).with_name("arm")
main()
