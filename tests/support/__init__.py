"""Real services and real processes for the tests."""

import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
import pytest

import tensorlib as tl
from tensorlib._core.control import is_served

from .forking import Forks

ROOT = Path(__file__).parents[2]
KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
COMMAND = [sys.executable, "-P", "-m", "tensorlib_service"]
CRASHING = Forks(ROOT / "tests/support/crashing_service.py")


def unavailable(reason):
    """Skip; but where everything is meant to be installed, as in CI, fail."""
    if os.environ.get("TESTS_REQUIRE_ALL"):
        pytest.fail(f"required here, but {reason}")
    pytest.skip(reason, allow_module_level=True)


def need(module):
    try:
        return importlib.import_module(module)
    except ImportError:
        unavailable(f"{module} is not installed")


def need_root():
    if os.geteuid() != 0:
        pytest.skip("needs root")


def eventually(condition, seconds=15):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"not true after {seconds} s"
        time.sleep(0.01)
    return value


def address(array):
    return array.__array_interface__["data"][0]


def is_in_store(pointer, store):
    """Whether an address is in a mapping of one of a store's files."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(each, 16) for each in line.split()[0].split("-"))
        if start <= pointer < end:
            return store.path in line
    return False


def pattern(nbytes, seed=0):
    """Bytes that differ by seed and by position."""
    return np.random.default_rng(seed).integers(1, 256, nbytes, dtype=np.uint8)


def comparable(node):
    """Equal only if order, types and bits are."""
    if isinstance(node, (dict, tl.Bundle)):
        return "dict", [(key, comparable(item)) for key, item in node.items()]
    if isinstance(node, (list, tuple)):
        return "list", [comparable(item) for item in node]
    if isinstance(node, (np.ndarray, tl.Tensor)):
        return node.dtype.name, node.shape, np.asarray(node).tobytes()
    if isinstance(node, tl.Column):
        return node.type, [comparable(row) for row in node]
    if isinstance(node, tl.Pickled):
        return node.type, comparable(node.unpickle())
    return repr(node)


def memory_of(pid, field, file="status"):
    """A figure from /proc/PID/status or smaps_rollup, in bytes."""
    for line in Path(f"/proc/{pid}/{file}").read_text().splitlines():
        if line.startswith(f"{field}:"):
            return int(line.split()[1]) * KIB
    raise KeyError(field)


def python(code, *args, **options):
    """Start an unrelated Python process, with np, tl, os, sys and time imported."""
    source = "import os, sys, time, numpy as np, tensorlib as tl\n" + textwrap.dedent(code)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", source, *map(str, args)], **pipes | options)


def run_python(code, *args, **options):
    """What such a process prints. It must exit with 0."""
    with python(code, *args, stderr=subprocess.PIPE, **options) as process:
        try:
            output, errors = process.communicate(timeout=150)
        finally:
            process.kill()
    assert process.returncode == 0, f"exit status {process.returncode}\n{errors}"
    return output.strip()


class Service:
    """`tensorlib serve` on a store of its own. HTTP is on a free loopback port, if asked for."""

    def __init__(self, *options, http=False, path=None, command=COMMAND, **popen):
        self._folder = None if path else tempfile.mkdtemp(prefix="tensorlib-test-", dir="/dev/shm")
        self.path = str(path or Path(self._folder, "store"))
        self.options = [*map(str, options), *(["--port", "0"] if http else ["--no-http"])]
        self.has_http = http
        self.command = command
        self.popen = popen
        self.process = None
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115

    def spawn(self):
        arguments, log = ["serve", "--store", self.path, *self.options], self._log
        log.truncate(0)
        if isinstance(self.command, Forks):
            self.process = self.command.start(arguments, log)
        else:
            command = [*self.command, *arguments]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, **self.popen)

    def start(self):
        self.spawn()

        def ready():
            assert self.process.poll() is None, self.log
            return "serving" in self.log and is_served(self.path)

        eventually(ready, 60)
        return self

    @property
    def pid(self):
        return self.process.pid

    @property
    def log(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode(errors="replace")

    @property
    def url(self):
        return json.loads(Path(self.path, "store.json").read_text())["url"]

    @property
    def token(self):
        return Path(self.path, "token").read_text()

    def connect(self, **options):
        return tl.connect(self.path, **options)

    def http(self, **options):
        """An httpx client that sends the token."""
        headers = {"Authorization": f"Bearer {self.token}"}
        defaults = {"base_url": self.url, "headers": headers, "timeout": 60, "trust_env": False}
        return httpx.Client(**defaults | options)

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.process.wait(30)

    def kill(self):
        self.stop(signal.SIGKILL)

    def restart(self):
        """kill -9, then start again."""
        self.kill()
        return self.start()

    def object_bytes(self):
        """The memory that object files take, by the file system's own count."""
        total = 0
        for folder in ("objects", "stubs"):
            for entry in os.scandir(Path(self.path, folder)):
                try:
                    total += entry.stat().st_blocks * 512
                except FileNotFoundError:
                    continue
        return total

    def channel_files(self):
        return list(Path(self.path, "channels").iterdir())

    def channel_bytes(self):
        return sum(path.stat().st_blocks * 512 for path in self.channel_files())

    def close(self):
        if self.process and self.process.poll() is None:
            self.kill()
        self._log.close()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *exception):
        self.close()


def children(service):
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            if int(stat.read_text().rpartition(") ")[2].split()[1]) == service.pid:
                found.append(int(stat.parent.name))
    return found
