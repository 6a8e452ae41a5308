"""A process of its own for a system: another Python, or tensorlib without its C extension."""

import json
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).parent.parent


class Worker(subprocess.Popen):
    def __init__(self, python=sys.executable, pure=False):
        ignored = ("TENSORLIB_", "VINEYARD_")  # which could name the user's own store, or a host
        settings = {key: os.environ[key] for key in os.environ if not key.startswith(ignored)}
        super().__init__(
            [python, "-W", "ignore", "-c", f"import {__name__} as worker; worker.serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=ROOT,
            env=settings | ({"TENSORLIB_PURE": "1"} if pure else {}),
        )

    def call(self, function, *arguments):
        """The arguments and the result travel as JSON."""
        module = sys.modules[function.__module__].__spec__.name
        print(json.dumps([module, function.__name__, arguments]), file=self.stdin, flush=True)
        if not (reply := self.stdout.readline()):
            raise ChildProcessError(f"{function.__name__}{arguments} failed, as shown above")
        return json.loads(reply)


def serve():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints is no reply
    for line in sys.stdin:
        module, name, arguments = json.loads(line)
        result = getattr(import_module(module), name)(*arguments)
        print(json.dumps(result), file=replies, flush=True)


def require_extension():
    """Without it, the figures of the Python path would be given as those of the C path."""
    from tensorlib._core import native

    if not native.native:
        sys.exit(f"The benchmarks measure the C path too, but {native.absence}.")
