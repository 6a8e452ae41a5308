"""The C extension opens objects as Python does, whatever is in the file or in the handle."""

import gc
import os
import pickle
import random
import sys
import tracemalloc
from contextlib import suppress
from types import SimpleNamespace
from zlib import crc32

import msgspec
import numpy as np
import pytest
from support import KIB, comparable, pattern, unavailable
from support.native import in_python

import tensorlib as tl
from tensorlib._client import connection
from tensorlib._client.connection import Link
from tensorlib._core.directory import FOLDERS, STORE_FORMAT
from tensorlib._core.dtype import KINDS, numpy_dtype
from tensorlib._core.fill import fill_mapped
from tensorlib._core.mapping import Mapping
from tensorlib._core.native import FORCED, absence, native
from tensorlib._core.objectfile import CACHED, EVICTABLE, MUTABLE, PREFIX_SIZE, Header
from tensorlib._ingest import plan
from tensorlib_service.store.recency import Reads

ID = "0123456789abcdef" * 2
GRID = np.arange(24, dtype="int16").reshape(2, 3, 4)
EXTREMES = [0, 1, -1, 2, 3, 23, 24, 64, 1 << 31, 1 << 62, (1 << 63) - 1, -(1 << 63), (1 << 64) - 1]


class Folder:
    """A store with no service and one object, whose bytes the test chooses."""

    def __init__(self, path):
        for folder in FOLDERS:
            (path / folder).mkdir()
        (path / "store.json").write_text(f'{{"format": {STORE_FORMAT}}}')
        self.file = path / "names/a\x1fb"
        self.file.touch()
        os.link(self.file, path / "objects" / ID)
        self.store = object.__new__(tl.Store)
        self.store._link = Link(str(path), 0)
        self.handle = tl.Handle(str(path), ID, "a/b", 7)

    def reads(self):
        return [
            lambda: self.store.get("a/b"),
            lambda: self.store.get("a/b", copy=True),
            lambda: self.store.attach(self.handle),
        ]

    def agree(self, content):
        """The outcome of a get, once each way to read is seen to have one on both paths."""
        self.file.write_bytes(content)
        return next(iter([same_on_both_paths(read) for read in self.reads()]))

    def is_read_in_c(self):
        link = self.store._link
        sources = [native.open_name(link, "a/b", copy) for copy in (False, True)]
        sources.append(native.open_id(link, ID, None))
        return all(source and source.sole is not None for source in sources)


@pytest.fixture
def folder(shm_path):
    if not native:
        pytest.skip(absence) if absence == FORCED else unavailable(absence)
    yield Folder(shm_path)
    connection.forget(str(shm_path))


def file_of(value, metadata=None, **fields):
    payload = plan(value, metadata)
    header = Header(ID, 7, b"a/b", payload.manifest, payload.data_size, 1.0)
    header = msgspec.structs.replace(header, **fields)
    data = np.zeros(payload.data_size, np.uint8)
    fill_mapped(-1, data, 0, payload)
    return header.pack().ljust(header.data_start, b"\0") + data.tobytes()


def outcome(read):
    try:
        value = read()
    except (tl.TensorlibError, OSError) as error:
        return type(error), str(error)
    facts = [type(value), value.name, value.version, value._source.manifest.metadata]
    with suppress(tl.InvalidInput):
        facts.append(value.handle)
    if not isinstance(value, tl.Tensor):
        return *facts, comparable(value)
    facts += [value.dtype, value.shape, value.layout, value.writable, value.numpy().strides]
    return *facts, value.numpy().tobytes() if value.size < 1 << 20 else None


def same_on_both_paths(read):
    found = outcome(read)
    with in_python():
        assert found == outcome(read)
    return found


def test_every_dtype_order_and_size_is_read_in_c(folder):
    values = [pattern(48).view(numpy_dtype(name)) for name in KINDS if name != "bool"]
    values += [GRID > 5, GRID, GRID.T, GRID[:1].T, np.array(1.5), np.ones((1,) * 32)]
    values += [pattern(size) for size in (*range(24 * KIB - 130, 24 * KIB - 126), 256 * KIB)]
    for value in values:
        assert folder.agree(file_of(value))[-1] == value.tobytes()
        assert folder.is_read_in_c()
    for fields in [{"flags": MUTABLE}, {"flags": EVICTABLE}, {"flags": CACHED}, {"expires": 1e18}]:
        for size, note in [(5, 0), (5, 2000), (100 * KIB, 2000)]:
            folder.agree(file_of(pattern(size), {"note": "x" * note}, **fields))
            assert folder.is_read_in_c()


def test_what_is_left_to_python(folder):
    for value in [GRID[:0], {"x": GRID, "n": 1}, tl.pickled([1]), pattern(3 << 20)]:
        assert folder.agree(file_of(value))[1:3] == ("a/b", 7)
    assert folder.agree(file_of(GRID, {"note": "x" * 100_000}))[0] is tl.Tensor
    assert folder.agree(file_of(GRID, expires=1.0))[0] is tl.NotFound
    assert "upgrade" in folder.agree(file_of(GRID, format=200))[1]
    folder.agree(file_of(GRID, name=b"other", id="f" * 32))
    for name in ["a\x1fb", "a/b\0", "", ".", "..", "a//b", "\ud800", "x" * 5000, b"a/b", None]:
        folder.file.write_bytes(file_of(GRID))
        for copy in (False, True):
            error, _ = same_on_both_paths(lambda: folder.store.get(name, copy=copy))  # noqa: B023
            assert issubclass(error, tl.TensorlibError)


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda path: os.symlink("a\x1fb", path)])
def test_a_name_that_is_no_file(folder, make):
    folder.file.write_bytes(file_of(GRID, name=b"c"))
    make(folder.file.with_name("c"))
    for copy in (False, True):
        assert len(same_on_both_paths(lambda: folder.store.get("c", copy=copy))) == 2  # noqa: B023


def test_files_that_are_cut_short(folder):
    small, large = file_of(GRID), file_of(pattern(120 * KIB))
    for content in [*(small[:size] for size in range(len(small))), large[:-1], large[: 30 * KIB]]:
        assert folder.agree(content)[0] is tl.Damaged


def test_headers_with_any_bytes(folder):
    """Most get a new checksum, so that what they say is acted on."""
    chance, kinds = random.Random(1), set()
    files = [file_of(GRID, {"a": 1}), file_of(GRID.T), file_of(pattern(25 * KIB))]
    for _ in range(1500):
        content = bytearray(chance.choice(files))
        for _ in range(chance.choice([1, 1, 2, 4])):
            position = chance.randrange(120)
            nearby = (content[position] + chance.choice([-1, 1])) % 256
            content[position] = chance.choice([0, 0xFF, nearby, chance.randrange(256)])
        if chance.random() < 0.9:
            sizes = int.from_bytes(content[64:68], "little") + int.from_bytes(
                content[68:70], "little"
            )
            content[12:16] = crc32(content[16 : PREFIX_SIZE + sizes]).to_bytes(4, "little")
        kinds.add(folder.agree(content)[0])
    assert kinds >= {tl.Tensor, tl.Damaged, tl.NotFound}


def test_manifests_with_any_fields(folder):
    chance, kinds = random.Random(2), []
    junk = [*EXTREMES, None, True, 1.5, "", "cpu", "float64", b"", [], [0], [[]], {}, {"a": 1}]
    junk += [[1] * 33, [1] * 65, [1 << 62, 4], [1 << 32] * 2, msgspec.msgpack.Ext(-1, b"x")]
    for _ in range(1200):
        entry = ["int16", shape := [2, 3, 4], 0, chance.random() < 0.5]
        manifest = [entries := [entry], 0, b"", "cpu", None, {}, None][: chance.randint(3, 7)]
        for _ in range(chance.choice([1, 1, 2])):
            target = chance.choice([shape, entry, entries, manifest])
            position = chance.randint(0, len(target))
            target[position : position + 1] = [chance.choice(junk)] * chance.choice([0, 1, 1, 1])
        kinds.append(
            folder.agree(file_of(pattern(192), manifest=msgspec.msgpack.encode(manifest)))[0]
        )
    assert min(kinds.count(tl.Tensor), kinds.count(tl.Damaged)) > 100


def test_handles_with_any_view(folder):
    folder.file.write_bytes(file_of(GRID))
    chance, kinds = random.Random(3), []

    def number():
        return chance.choice(EXTREMES) if chance.random() < 0.15 else chance.randint(-2, 6)

    for _ in range(2500):
        rank = chance.choice([0, 1, 1, 2, 2, 3])
        shape, strides = ([number() for _ in range(rank)] for _ in range(2))
        fields = [*msgspec.structs.astuple(folder.handle)[:6], 0, (shape, strides, number())]
        if chance.random() < 0.15:
            odd = [None, 1, -1, True, "x", ID.upper(), (0,), ((1,), (), 0), ([1] * 40, [1] * 40, 0)]
            fields[chance.randrange(1, 8)] = chance.choice(odd)
        handle = tl.Handle(*fields)
        kinds.append(same_on_both_paths(lambda: folder.store.attach(handle))[0])  # noqa: B023
    assert min(kinds.count(tl.Tensor), kinds.count(tl.InvalidInput)) > 500


def test_pickled_views(folder):
    folder.file.write_bytes(file_of(GRID))
    whole = tl.attach(folder.handle)
    for view in (whole, whole[1, ::-1, 1::2], whole[1, 2, 3], whole[:0], whole.T[None]):
        pickled = pickle.dumps(view)
        assert same_on_both_paths(lambda: pickle.loads(pickled)) == outcome(lambda: view)  # noqa: B023


def test_a_file_that_has_lost_its_name_by_the_time_it_is_open_is_not_read(folder):
    class Renaming:
        names = folder.store._link.directory.names

        @property
        def copy_on_write(self):  # which is asked for just after the open
            folder.file.unlink()
            folder.file.touch()

    # Only the larger can have been reused.
    for size, is_read in [(90 * KIB, True), (100 * KIB, False)]:
        folder.file.write_bytes(file_of(pattern(size)))
        assert (
            bool(native.open_name(SimpleNamespace(directory=Renaming()), "a/b", False)) == is_read
        )


def test_a_store_is_trusted_only_with_its_owners_files(folder):
    folder.file.write_bytes(file_of(GRID))
    assert native.open_id(folder.store._link, ID, os.geteuid())
    assert native.open_id(folder.store._link, ID, os.geteuid() + 1) is None


def test_reading_a_cached_copy_is_seen_by_the_service(folder):
    """It evicts by the reads that inotify reports, which a page fault is not."""
    folder.file.write_bytes(file_of(GRID, flags=CACHED | EVICTABLE))
    reads = Reads(SimpleNamespace(objects=os.open(f"{folder.store.path}/objects", os.O_RDONLY)))
    reads.watch(by_id=True)
    assert native.open_id(folder.store._link, ID, None)
    assert reads.take() == [(True, ID)]
    os.close(reads._fd)
    os.close(reads._files.objects)


def test_nothing_leaks(folder):
    link, dtype = folder.store._link, GRID.dtype
    files = [file_of(GRID), file_of({"x": GRID}), file_of(GRID)[:-1], file_of(GRID, manifest=b"?")]
    files += [file_of(pattern(120 * KIB)), file_of(GRID, flags=EVICTABLE)]
    view = tl.Handle(folder.store.path, ID, "a/b", 7, None, (), 0, ((2,), (3,), 1))

    def state(rounds):
        for content in files:
            folder.file.write_bytes(content)
            for read in [*folder.reads(), lambda: tl.attach(view)] * rounds:
                with suppress(tl.Damaged):
                    read()
        gc.collect()
        sys._clear_type_cache()  # which keeps the names that NumPy looks up
        objects = link, link.directory, link.directory.names, dtype, np.dtype("uint8")
        counts = *map(sys.getrefcount, objects), len(Mapping.live), len(os.listdir("/proc/self/fd"))
        return counts, sys.getrefcount(None), tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        state(5)
        before, after = state(5), state(100)
    finally:
        tracemalloc.stop()
    assert after[0] == before[0]
    assert abs(after[1] - before[1]) < 50 and after[2] - before[2] < 3 * KIB
