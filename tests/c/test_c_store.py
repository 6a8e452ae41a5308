"""Getting and putting from C, under the sanitizers."""

import json
import os
import random
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from support import MIB, ROOT, comparable, eventually, need_root, pattern
from support.c import DTYPES, LOSSLESS, LOSSY, C, as_c_sees, tensors
from support.links import variety

import tensorlib as tl

GRID = np.arange(120).reshape(4, 5, 6)
SIZES = pytest.mark.parametrize("array", [pattern(100), pattern(200_000)], ids=["small", "large"])


def same(found, expected):
    return comparable(found) == comparable(as_c_sees(expected))


def test_a_deleter_lets_go_and_nothing_else_ends_a_tensor(c, store):
    store.put("x", array := np.arange(3 * MIB // 8))
    whole = c.get("x", 0)
    managed = c.to_dlpack(view := c.slice(whole, "5:8"))
    c.release(whole), c.release(view), c.close()
    assert store.info("x").held
    store.delete("x")
    store.put("x", array + 1)  # which would reuse the file
    ((*_, pointer, data),) = c.show_managed(managed)
    assert bytes.fromhex(data) == array[5:8].tobytes() and store.stats().retired > 3 * MIB
    maps = Path(f"/proc/{c.process.pid}/maps")
    (line,) = [line for line in maps.read_text().splitlines() if store.path in line]
    start, end = (int(each, 16) for each in line.split()[0].split("-"))
    assert start < pointer < end and start % (2 * MIB) == 0
    c.delete_managed(managed)
    assert store.path not in maps.read_text()
    eventually(lambda: not store.stats().retired)


def test_a_stray_write_is_private_or_else_a_fault(c, driver, store):
    store.put("x", GRID)
    c.fill(value := c.get("x", 0), GRID + 1)
    assert same(c.take(value).value, GRID + 1) and same(c.read("x"), GRID)
    with C(driver, store.path, map_read_only=True) as strict:
        with pytest.raises(AssertionError, match="SEGV"):
            strict.fill(strict.get("x", 0), GRID + 1)
        strict.kill()
    assert same(store.get("x"), GRID)


def test_slices_are_numpys(c, store):
    store.put("x", GRID), store.put("empty", GRID[:, :0])
    rng, refused = random.Random(0), 0
    bounds = ["", "", "", "None", 0, 1, 2, 5, -1, -2, -7, 10**30, -(10**30), "+3"]

    def part():
        ranges = [":".join(str(rng.choice(bounds)) for _ in range(n)) for n in (2, 3, 3)]
        return rng.choice([*ranges, str(rng.randint(-6, 6)), "...", "None", " 1 "])

    for name in ("x", "empty"):
        value, array = c.get(name, 0), store.get(name).numpy()
        for _ in range(600):
            texts = [",".join(part() for _ in range(rng.randint(1, 4))) for _ in range(2)]
            views = [value]
            try:
                expected = eval(f"a[{texts[0]},][{texts[1]},]", {"a": array})
            except (IndexError, ValueError):
                expected = None
            try:
                for text in texts:
                    views.append(c.slice(views[-1], text))
                assert same(c.look(views[-1]).value, np.asarray(expected)), texts
            except tl.InvalidInput:
                assert expected is None, texts
                refused += 1
            for view in views[1:]:
                c.release(view)
        for text in ("", "[1]", "(1, :2)", "[(1,)]", "()", "Ellipsis, np.newaxis"):
            assert same(c.take(c.slice(value, text)).value, array[tl.parse_index(text)])
        for text in ("1 2", "[1", "1.5", "a", ",", "1,,2", "1:2:3:4", "None," * 200, b"\xff"):
            with pytest.raises(tl.InvalidInput):
                c.slice(value, text)
        c.release(value)
    assert 200 < refused < 1000


def test_members_plain_values_and_handles(c, store):
    deep = GRID[0]
    for _ in range(31):
        deep = {"d": deep}
    plain = [0, -1, 255, 2**63 - 1, -(2**63), 0.1, True, False, None, "é\0x", ""]
    tree = {"a": {"b": GRID, 3: GRID.T, -1: plain}, "a.b": GRID[0], "x.y": {"z": [{"w": GRID[1]}]}}
    store.put("t", tree | {"deep": deep, "words": tl.column(["a"]), "object": tl.pickled(1)})
    stored, value = store.get("t"), c.get("t", 0)
    assert same(c.look(value).value, stored)
    dotted = {"a.b": GRID[0], "a.3": GRID.T, "a.-1.2": 255, "x.y.z.0.w": GRID[1], "a": tree["a"]}
    for keys, expected in dotted.items():
        assert same(c.take(c.member(value, keys)).value, expected)
    for part in (stored["a"], stored["x.y"]["z"][0], stored["a"]["b"][::-2, 1, None].T):
        assert same(c.take(c.attach(part.handle)).value, part)
    for keys in ("", "a.", "a.b.c", "a.-1.11"):
        with pytest.raises(tl.NotFound, match="no member"):
            c.member(value, keys)
    with pytest.raises(tl.NotFound, match="none at position 6"):
        c.member_at(value, 6)
    with pytest.raises(tl.UnsupportedType, match="a column"):
        c.attach(stored["words"][:1].handle)
    with pytest.raises(tl.InvalidInput, match="not a tensor"):
        c.slice(value, "0")
    c.release(value)
    store.put("t", {"n": 2**63})
    assert c.read("t") == {"n": tl.UnsupportedType}
    handle = store.put("t", GRID)
    store.delete("t")
    eventually(lambda: not Path(store.path, "objects", handle.id).exists())
    with pytest.raises(tl.NotFound, match="nothing held it"):
        c.attach(handle)
    with pytest.raises(tl.UnsupportedType, match="another machine"):
        c.attach(tl.Handle("/elsewhere", handle.id, "t", 1, "http://127.0.0.1:1"))


def test_links_and_what_holds_their_bases(c, store):
    store.link("link", variety(store))
    store.link("view", store.get("base")["grid"][::-3, 2:], metadata={"a": 1})
    store.rename("base", "renamed")
    for name in ("link", "view", "renamed"):
        assert same(c.read(name), store.get(name))
    part = store.get("link")["strided"][3:, ::-2]
    assert same(c.take(c.attach(part.handle)).value, part)
    value, expected = c.get("view", 0), store.get("view").numpy().copy()
    for name in ("link", "view", "renamed"):
        store.delete(name)
    shown = c.take(value)
    assert same(shown.value, expected) and json.loads(shown.metadata) == {"a": 1}


def test_a_mutable_tensor_shows_what_is_written_and_a_draft_takes_writes(c, store):
    store.put("m", GRID, mutable=True)
    value = c.get("m", 0)
    store.get("m", writable=True)[:] = 1
    assert (c.take(value).value == 1).all()
    with store.create("d", GRID.shape, "int64") as draft:
        c.fill(view := c.attach(draft[1::2].handle), GRID[1::2])
        assert c.take(view).is_writable
        draft[::2] = GRID[::2]
    assert same(c.read("d"), GRID)


def test_waiting_outlasts_a_restart_and_a_spilled_object_comes_back(driver, serve, tmp_path):
    service = serve("--capacity", "1MiB", "--spill-dir", tmp_path)
    store = service.connect(timeout=60)
    with C(driver, service.path) as c:
        with pytest.raises(tl.NotFound, match=r"after 0\.05 s"):
            c.get("late", 0.05)
        c.put("kept", GRID)
        c.fill(draft := c.create("draft", GRID), GRID)
        c.begin("get", "late", 1e18)
        service.restart()
        store.put("late", GRID)
        assert same(c.take(c.end()).value, GRID)
        c.seal(draft), c.release(draft)
        assert same(store.get("draft"), GRID)

        store.link("view", store.share(pattern(400_000))[5:])
        handles = [store.put(f"s{n}", pattern(400_000, n)) for n in range(4)]
        assert store.info("view").spilled
        assert store.info("s0").spilled and store.info("s1").spilled
        assert same(c.read("s0"), pattern(400_000, 0))
        assert same(c.take(c.attach(handles[1])).value, pattern(400_000, 1))
        assert same(c.read("view"), pattern(400_000)[5:])
        with pytest.raises(tl.StoreFull):
            c.put("huge", pattern(2 * MIB))

        c.put("kept", GRID)
        c.open(service.path, 0.05, False)
        os.kill(service.pid, signal.SIGSTOP)
        with pytest.raises(tl.ServiceUnavailable, match="does not answer"):
            c.put("x", GRID)
        service.kill()
        with pytest.raises(tl.ServiceUnavailable, match="no service answers"):
            c.put("x", GRID)
        assert same(c.read("kept"), GRID)
        with pytest.raises(tl.ServiceUnavailable, match="there is no store"):
            c.open(tmp_path, 0, False)


@SIZES
def test_the_options_of_a_put(c, store, array):
    version = c.put("x", array, ttl=1000, evictable=True)
    info = store.info("x")
    assert info.evictable and info.expires == pytest.approx(info.created + 1000, abs=1)
    with pytest.raises(tl.AlreadyExists):
        c.put("x", array, if_absent=True)
    with pytest.raises(tl.VersionConflict):
        c.put("x", array, if_version=version + 1)
    assert c.put("x", array, if_version=version) == store.info("x").version
    c.put("a/é", array, ttl=1e-6)
    with pytest.raises(tl.NotFound):
        c.get("a/é", 0)
    eventually(lambda: not store.stats().drafts)


@SIZES
def test_a_draft_is_zeros_and_is_seen_only_once_sealed(c, store, array):
    store.put("x", array), store.delete("x")  # for its file to be reused
    draft = c.create("x", array, if_absent=True)
    assert not (shown := c.look(draft)).value.any() and shown.is_writable and "x" not in store
    store.put("x", GRID)
    with pytest.raises(tl.AlreadyExists):
        c.seal(draft)
    c.fill(draft, array)  # as it is still open
    store.delete("x")
    c.seal(draft), c.seal(draft)
    c.fill(draft, array * 0)
    assert same(store.get("x"), array) and c.take(draft).version == store.info("x").version
    c.release(c.create("y", array))
    eventually(lambda: not store.stats().drafts)
    assert "y" not in store


def test_a_reused_file_keeps_nothing_of_its_last_object(c, store):
    reuses = store.stats().reuses
    for size in range(200_000, 199_990, -1):
        store.put("old", np.full(200_100, 255, "u1")), store.delete("old")
        c.put("x", {"a": np.ones(3, "u1"), "b": np.ones(size, "u1")})
        assert Path(store.path, "names/x").read_bytes()[80:].count(255) == 0
    assert store.stats().reuses > reuses


def test_a_child_reads_and_puts_but_cannot_seal_its_parents_draft(c, store):
    c.put("x", GRID)
    value, draft = c.get("x", 0), c.create("d", GRID)
    c.fork()
    assert same(c.take(value).value, GRID)
    c.put("child", GRID)
    with pytest.raises(tl.InvalidInput, match="process that created it"):
        c.seal(draft)
    c.release(draft)
    assert c.exit() == 0
    c.fill(draft, GRID), c.seal(draft), c.release(draft), c.release(value)
    assert same(store.get("d"), GRID) and same(store.get("child"), GRID)


def test_a_draft_that_a_child_can_still_write_is_sealed_as_a_copy(c, store):
    c.fill(draft := c.create("d", GRID + 1), GRID + 1)
    child = c.fork_scribbler(draft)
    try:
        c.seal(draft)
    finally:
        c.resume(child)
    assert same(store.get("d"), GRID + 1) and same(c.take(draft).value, GRID + 1)


def test_what_earlier_releases_stored(driver, shm_path):
    archives = [ROOT / "tests/data/store-1.tar.gz", *ROOT.glob("tests/data/*/store.tar.gz")]
    for number, archive in enumerate(archives):
        shutil.unpack_archive(archive, folder := shm_path / str(number))
        store = tl.connect(folder / "store", timeout=0)
        names = [name.replace("\x1f", "/") for name in os.listdir(folder / "store/names")]
        with C(driver, store.path, timeout=1e-6) as c:
            for name in names:
                try:
                    expected = as_c_sees(store.get(name))
                except (tl.ServiceUnavailable, tl.NotFound) as error:  # spilled, or expired
                    expected = type(error)
                try:
                    assert same(c.read(name), expected)
                except tl.TensorlibError as error:
                    assert type(error) is expected
        assert names


def test_threads_share_a_store(c, store):
    with store.watch(timeout=0) as events:
        c.churn()
        assert len({event.version for event in events}) == 160


def test_bad_arguments_are_refused_and_change_nothing(c, store):
    def one(key=None, dtype=DTYPES["uint8"], ndim=1, shape=(1,), data=b"x"):
        return [key, dtype, ndim, shape and np.array(shape, "i8").tobytes(), None, data, 0]

    bad_names = ["", "a//b", "/a", "a/", "..", "a/./b", "a\n", "\x85", b"\xff", None]
    refused = [(tl.InvalidInput, name, one(), None) for name in bad_names] + [
        (tl.LimitExceeded, "x" * 201, one(), None),
        (tl.UnsupportedType, "x", one(dtype=0), None),
        (tl.UnsupportedType, "x", one(dtype=24), None),
        (tl.LimitExceeded, "x", one(ndim=65, shape=(1,) * 65), None),
        (tl.InvalidInput, "x", one(ndim=-1), None),
        (tl.InvalidInput, "x", one(shape=None), None),
        (tl.InvalidInput, "x", one(shape=(-1,)), None),
        (tl.InvalidInput, "x", one(ndim=3, shape=(0, 2**40, 2**40)), None),
        (tl.InvalidInput, "x", one(data=None), None),
        (tl.InvalidInput, "x", one("a") + one(), None),
        (tl.InvalidInput, "x", one("a") + one("a"), None),
        (tl.InvalidInput, "x", one(b"\xed\xa0\x80"), None),
        (tl.InvalidInput, "x", one(), "[]"),
        (tl.LimitExceeded, "x", one(), json.dumps({"a": "x" * MIB})),
    ]
    for error, *arguments in refused:
        with pytest.raises(error):
            c.put(*arguments)
    calls = ["member 0 a", "member_at 0 0", "slice 0 0", "to_dlpack 0", "seal 0", "finish 0"]
    calls += ["send 0 {} 0", "loan 0 0", "send_loan 0 0 {} 0", "wait_for_subscribers 0 0 0"]
    calls += ["subscribe 0 0", "subscribe_named 0 a 0", "receive 0 0", "claim 0 0", "settle 0 0"]
    for words in [*calls, "get x -1", "get x nan", "attach x", "attach tl1.AAAA"]:
        with pytest.raises(tl.InvalidInput):
            c.call(*words.split())
    c.release(0), c.channel_close(0), c.subscription_close(0)
    assert not store.list() and not store.stats().drafts


def test_a_store_with_a_long_path(driver, serve, shm_path):
    service = serve(path=shm_path / ("long" * 30))
    channel = service.connect().channel("c")
    with C(driver, f"{service.path}/") as c:
        c.put("x", GRID)
        ends = c.channel_open("c", 0)
        with channel.subscribe():
            c.wait_for_subscribers(ends, 1, 0)
        c.channel_close(ends)
        assert same(c.read("x"), GRID)


def test_the_read_group_reads_and_listens_and_a_stranger_does_neither(driver, serve, shm_path):
    need_root()
    shm_path.chmod(0o755)
    service = serve("--read-group", 54321, path=shm_path / "store")
    store = service.connect()
    store.put("x", GRID)
    channel = store.channel("c")
    with C(driver, None) as c:
        c.become(54322)
        with pytest.raises(tl.AccessDenied, match="--read-group"):
            c.open(service.path, 0, False)
    with C(driver, None) as c:
        c.become(54321)
        c.open(service.path, 0, False)
        assert same(c.read("x"), GRID)
        ends = c.channel_open("c", 0)
        for words in (("put", "x", None, 0, 0, 0, 0), ("send", ends, None, 0)):
            with pytest.raises(tl.AccessDenied):
                c.call(*words, *tensors(GRID))
        with pytest.raises(tl.AccessDenied, match="TL_LOSSY"):
            c.subscribe(ends, LOSSLESS)
        c.begin("receive", listener := c.subscribe(ends, LOSSY), 30)
        channel.send(pattern(50_000))
        assert same(c.take(c.end()).value, pattern(50_000))
        c.subscription_close(listener), c.channel_close(ends)
