"""Damaged files: only tensorlib's own errors may come out. $TESTS_FUZZ multiplies the rounds."""

import base64
import json
import os
import random
import re

import numpy as np
import pyarrow as pa
import pytest
from support import MIB, comparable
from support.files import NESTED, npy, safetensors, zipped
from support.tables import others
from test_files_tables import cut, numeric, read_by_pyarrow, written

import tensorlib as tl
from tensorlib._core.columns import ArrowData, NumpyData, column_data
from tensorlib._core.fill import fill
from tensorlib._core.manifest import decode_manifest
from tensorlib._core.nodes import ColumnNode, root
from tensorlib._core.objectfile import data_start
from tensorlib._formats import files, table_note, tables
from tensorlib._ingest import plan

ROUNDS = 600 * int(os.environ.get("TESTS_FUZZ", "1"))
COLUMNS = ["c0", "c9", "c18", "c27", "c36"]  # one of each layout
NUMBERS = [0, 1, -1, 255, 2**31 - 1, 2**31, 2**62, 2**63 - 1, -(2**63)]
WORDS = [*map(str, NUMBERS), "1e999", "9" * 30, "NaN", "null", "true", "[]", "{}", "[[]]", "()"]
WORDS += ['""', '"\\ud800"', '"data"', '"U8"', '"i4,i4"', '"(2,)f4"', "'>f2'", "'T'", '"tensor"']


def encoded(format):
    return b"".join(files.encode(NESTED, {"k": [1]}, format).chunks)


def table(*how, beside=None):
    columns = {f"c{i}": column for i, (column, _) in enumerate(numeric()) if i % 9 == 0}
    beside = beside or [others()[4 if "parquet" in how else 2]]
    return written(cut({f"o{i}": other for i, other in enumerate(beside)} | columns)[2:4], *how)


def whole(kind, columns):
    """With every column wanted."""
    return written(cut({f"o{i}": column for i, column in enumerate(columns)})[2:4], kind)


def noted():
    codes = ArrowData.of(pa.field("", CODES.type), [CODES])
    value = {"codes": codes, "days": NumpyData(np.array([[1], [2]], "M8[s]"))}
    return read_by_pyarrow(b"".join(files.encode(value, {}, "parquet").chunks))


def with_note(note):
    table = NOTED.replace_schema_metadata({table_note.KEY: base64.b64encode(note)})
    return written(table.to_batches(), "stream")


CODES = pa.DictionaryArray.from_arrays([1, 0], [10, 20, 30])
NOTED = noted()
INDEX = json.dumps({"weight_map": dict.fromkeys(["z", "layers.0.w", "a.b"], "s")}).encode()
JSON = b'{"data": [[1, 2.5], [NaN, 4]], "dtype": "float32", "shape": [2, 2], "metadata": {"a": 1}}'
HEADER = b'{"a": {"dtype": "U8", "shape": [1, 2], "data_offsets": [0, 2]}, "__metadata__": {}}'
EMPTY = b"{'descr': '<f8', 'fortran_order': False, 'shape': (0, 3, 1), }"


def sharded(index=INDEX):
    return zipped({"m.safetensors.index.json": index, "s": encoded("safetensors")})


# What is damaged, and what is wrapped round it afterwards so that the damage is reached.
SEEDS = {
    "npy": (npy(np.arange(6.0).reshape(2, 3)), bytes),
    "npy header": (EMPTY, lambda text: b"\x93NUMPY\1\0" + len(text).to_bytes(2, "little") + text),
    "npy records": (npy(np.zeros(2, [("a", "U2", (2,)), ("t", "M8[5s]")])), bytes),
    "json text": (b'{"dtype": "column<|S2>", "shape": [2], "data": ["YQ==", ""]}', bytes),
    "npz": (encoded("npz"), bytes),
    "npz member": (npy(np.arange(6.0)), lambda data: zipped({"a.npy": data})),
    "deflated": (zipped({"a.npy": npy(np.arange(99)), "é.npy": npy(np.ones(0))}), bytes),
    "safetensors": (encoded("safetensors"), bytes),
    "safetensors header": (HEADER, lambda text: safetensors(text, b"ab")),
    "note": (
        b'{"metadata": {"k": 1}, '
        b'"tree": {"dict": [["x", {"list": [{"tensor": "a"}, {"value": 1}]}]]}}',
        lambda note: safetensors(
            json.loads(HEADER) | {"__metadata__": {"tensorlib": note.decode("latin-1")}}, b"ab"
        ),
    ),
    "sharded": (sharded(), bytes),
    "index": (INDEX, sharded),
    "bare index": (INDEX, bytes),
    "json": (JSON, bytes),
    "arrow file": (table("file"), bytes),
    "arrow stream": (table("stream"), bytes),
    "arrow of every layout": (table("stream", beside=others()), bytes),
    "arrow lz4": (table("file", "lz4"), bytes),
    "arrow zstd": (table("stream", "zstd"), bytes),
    "parquet": (table("parquet"), bytes),
    "parquet zstd": (table("parquet", "zstd"), bytes),
    "whole arrow file": (whole("file", others()), bytes),
    "whole arrow stream": (whole("stream", others()), bytes),
    "whole parquet": (whole("parquet", [others()[i] for i in (0, 4, 7, 12, 16, 20)]), bytes),
    "table note": (base64.b64decode(NOTED.schema.metadata[table_note.KEY]), with_note),
}


def damaged(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 4])):
        at, how = chance.randrange(len(data)), chance.random()
        words = list(re.finditer(rb"""[0-9]+|"[^"]*"|'[^']*'|\[[^][]*\]""", data[:300]))
        if how < 0.6 and data.isascii() and words:
            data[slice(*chance.choice(words).span())] = chance.choice(WORDS).encode()
        elif how < 0.7:
            data[at] = chance.choice([data[at] ^ 1 << chance.randrange(8), chance.randrange(256)])
        elif how < 0.95:
            word = chance.choice(NUMBERS).to_bytes(8, "little", signed=True)
            word = word[: chance.choice([2, 4, 8])]
            at -= at % len(word)
            data[at : at + len(word)] = word
        else:
            del data[at + 1 : at + chance.choice([2, 9, 10**6])]
    return bytes(data)


def load(path, columns):
    """What Store.load does, into a file of our own."""
    return files.load_file(path, columns, copy_and_read)


def copy_and_read(loaded):
    with open(os.memfd_create("t"), "rb") as target:
        payload = plan(*loaded)
        if payload.data_size > 16 * MIB:
            raise tl.StoreFull
        size = data_start(0, len(payload.manifest)) + payload.data_size
        os.ftruncate(target.fileno(), size)
        fill(target.fileno(), payload, 0, size, False)
        manifest = decode_manifest(payload.manifest, payload.data_size)
        data = np.frombuffer(os.pread(target.fileno(), size, size - payload.data_size), np.uint8)
    for node in root(manifest).members():
        if isinstance(node, ColumnNode) and not node.spec.descr:
            parts = (manifest.entries[i] for i in (node.spec.data, node.spec.index))
            values, index = (np.ndarray(e.shape, e.dtype, data, e.offset) for e in parts)
            column = column_data(node.spec, values, index).arrow()
            # Readers trust all that this checks, except that a number fits its type's range.
            column.validate(full=not re.search("decimal|date|time", str(column.type)))


@pytest.mark.parametrize("seed", SEEDS)
def test_only_our_errors_come_out(shm_path, monkeypatch, seed):
    monkeypatch.setattr(tables, "_MEMORY", 16 * MIB)
    (data, wrap), chance, path = SEEDS[seed], random.Random(seed), shm_path / "t"
    columns = COLUMNS if seed.startswith(("arrow", "parquet")) else None
    (shm_path / "s").write_bytes(encoded("safetensors"))
    path.write_bytes(wrap(data))
    load(path, columns)
    refusals = set()
    for _ in range(ROUNDS):
        path.write_bytes(wrap(damaged(data, chance)))
        try:
            load(path, columns)
        except tl.TensorlibError as error:
            assert str(error).isprintable() and len(str(error)) < 2000
            refusals.add(str(error))
    assert len(refusals) > 5 or seed == "table note"  # which is ignored if it is damaged


def test_an_upload_is_taken_or_refused_just_as_a_load_is(serve, tmp_path):
    service = serve("--capacity", "16MiB", http=True)
    store, chance, path = service.connect(), random.Random(0), tmp_path / "t"
    with service.http() as http:
        for seed, (data, wrap) in SEEDS.items():
            columns = COLUMNS if seed.startswith(("arrow", "parquet")) else None
            for _ in range(ROUNDS // 30):
                path.write_bytes(body := wrap(damaged(data, chance)))
                reply = http.put("/v1/tensors/a", content=body, params={"columns": columns or []})
                assert reply.status_code != 500, (body, service.log)
                try:
                    store.load("b", path, columns=columns)
                except tl.TensorlibError:
                    assert reply.is_error, body
                else:
                    assert comparable(store.get("a")) == comparable(store.get("b")), body
    assert store.stats().drafts == 0
