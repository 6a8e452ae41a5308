"""Compiling C against tensorlib.h, and making its calls in a process that has the sanitizers."""

import ast
import json
import re
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import tensorlib as tl
from support import ROOT, address, need, unavailable
from tensorlib._core.dtype import KINDS, numpy_dtype

HEADER = Path(tl.get_include(), "tensorlib.h").read_text()
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror", "-pthread", f"-I{tl.get_include()}"]
SANITIZED = ["-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
LOSSLESS, LOSSY, NEWEST = range(3)


def _enumeration(first):
    body = re.sub(r"/\*.*?\*/", "", HEADER[HEADER.index(first) :].partition("}")[0])
    return re.findall(r"TL_(\w+)", body)


DTYPES = {name.lower(): number for number, name in enumerate(_enumeration("TL_BOOL = 1"), 1)}
# Each code but the first and the last is the Python error of the same name.
ERRORS = [getattr(tl, name.title().replace("_", ""), OSError) for name in _enumeration("  TL_OK,")]


def build(compiler, *arguments):
    if not shutil.which(compiler):
        unavailable(f"{compiler} is not installed")
    done = subprocess.run([compiler, *STRICT, *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    path, source = tmp_path_factory.mktemp("c") / "driver", ROOT / "tests/c/driver.c"
    with_dlpack = need("pyarrow").get_include()
    build("cc", "-std=c11", *SANITIZED, "-isystem", with_dlpack, source, "-o", path)
    return path


@pytest.fixture
def c(driver, store):
    """A C process that has the shared store open. It must end with nothing leaked."""
    with C(driver, store.path) as process:
        yield process


class Shown(NamedTuple):
    """A value as C sees it. A member that C refuses is the class of its error."""

    value: object
    version: int
    metadata: bytes
    strides: tuple = ()
    is_writable: bool = False
    address: int = 0


def _words_of(array, key):
    size = array.itemsize
    ends = [(n - 1) * step for n, step in zip(array.shape, array.strides, strict=True)]
    low = sum(end for end in ends if end < 0) * bool(array.size)
    high = (sum(end for end in ends if end > 0) + size) * bool(array.size)
    first = {"data": (address(array) + low, True), "shape": (high - low,), "typestr": "u1"}
    memory = np.asarray(type("Span", (), {"__array_interface__": first})).tobytes()
    shape, strides = np.array([array.shape, [step // size for step in array.strides]], "i8")
    dtype = DTYPES[array.dtype.name]
    return [key, dtype, array.ndim, shape.tobytes(), strides.tobytes(), memory, -low]


def tensors(value):
    """An array or a dict of them, each with just the memory that its strides reach."""
    if isinstance(value, list):  # words already
        return value
    items = value.items() if isinstance(value, dict) else [(None, value)]
    return [word for key, array in items for word in _words_of(array, key)]


def _decoded(node):
    if isinstance(node, int):
        return ERRORS[node]
    kind, *rest = node
    if kind == 0:
        name, (code, bits, shape, _, _, _, data) = rest
        assert (code, bits) == (KINDS[name].dlpack, 8 * KINDS[name].itemsize)
        flat = np.frombuffer(bytes.fromhex(data), numpy_dtype(name))
        return flat.reshape(shape) if max(shape, default=0) < 1e7 else flat
    if kind == 1:
        return dict(zip(map(_text, rest[::2]), map(_decoded, rest[1::2]), strict=True))
    return None if kind == 6 else (int, float.fromhex, bool, _text)[kind - 2](*rest)


def _text(digits):
    return bytes.fromhex(digits).decode(errors="surrogateescape")


def as_c_sees(value):
    """Lists are bundles, all keys are text, and columns and pickled objects are refused."""
    if isinstance(value, (dict, tl.Bundle)):
        return {str(key): as_c_sees(member) for key, member in value.items()}
    is_too_large = isinstance(value, int) and not -(2**63) <= value < 2**63
    if is_too_large or isinstance(value, (tl.Column, tl.Pickled)):
        return tl.UnsupportedType
    return as_c_sees(dict(enumerate(value))) if isinstance(value, (list, tuple)) else value


class C:
    """`c.get("a", 0)` is `tl_get`. It gives the pointer in `out`, or raises the code's error."""

    def __init__(self, driver, path, timeout=30, map_read_only=False):
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen([driver], stdin=-1, stdout=-1, stderr=self._errors)
        if path:
            self.open(path, timeout, map_read_only)

    def begin(self, *words):
        request = [struct.pack("q", len(words))]
        for word in words:
            if word is not None and not isinstance(word, bytes):
                word = str(int(word) if isinstance(word, bool) else word).encode()
            request += [struct.pack("q", -1 if word is None else len(word)), word or b""]
        self.process.stdin.write(b"".join(request))
        self.process.stdin.flush()

    def end(self):
        status, _, reply = self.process.stdout.readline().decode().partition(" ")
        assert status, self.errors
        if int(status):
            assert int(status) > 0 and reply.strip() and min(reply.strip()) >= " "
            raise ERRORS[int(status)](reply.strip())
        return ast.literal_eval(reply)

    def call(self, *words):
        self.begin(*words)
        return self.end()

    def __getattr__(self, command):
        return lambda *words: self.call(command, *words)

    def write(self, how, name, value, metadata=None, **options):
        if isinstance(metadata, dict):
            metadata = json.dumps(metadata)
        given = [options.get(key, 0) for key in ("if_absent", "if_version", "ttl", "evictable")]
        return self.call(how, name, metadata, *given, *tensors(value))

    def put(self, *arguments, **options):
        return self.write("put", *arguments, **options)

    def create(self, *arguments, **options):
        return self.write("create", *arguments, **options)

    def send(self, channel, value, metadata=None, timeout=0):
        self.call("send", channel, metadata, timeout, *tensors(value))

    def loan(self, channel, like, timeout=0):
        return self.call("loan", channel, timeout, *tensors(like))

    def fill(self, blank, value):
        if isinstance(value, np.ndarray):
            return self.call("fill", blank, value.tobytes())
        for key, array in value.items():
            self.fill(member := self.member(blank, key), array)
            self.release(member)

    def look(self, value):
        version, metadata, node = self.show(value)
        place = node[2][3:6] if node[0] == 0 else ()
        return Shown(_decoded(node), version, bytes.fromhex(metadata), *place)

    def take(self, value):
        """Look at a value and release it."""
        try:
            return self.look(value)
        finally:
            self.release(value)

    def read(self, name):
        return self.take(self.get(name, 0)).value

    @property
    def errors(self):
        self._errors.seek(0)
        return self._errors.read().decode(errors="replace")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, kind, *exception):
        with self._errors, self.process:
            if kind or self.process.returncode:
                return self.kill()
            self.process.stdin.close()
            assert (self.process.wait(60), self.errors) == (0, "")
