"""Columns, tables and pickled objects on another node, and the bytes that cross for them."""

import os
import pickle
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from support import KIB, MIB, address, comparable, is_in_store, need, pattern
from support.peers import BIG, LOOPBACK, SECRET, altered, kept, node

import tensorlib as tl
from tensorlib._core.fill import inline_body
from tensorlib._ingest import plan
from tensorlib_service.peers import frame

pa = need("pyarrow")

N = 40_000
CAPTIONS = [None if i % 97 == 5 else f"caption {i} " + "é" * (i % 40) for i in range(N)]
TOKENS = [np.arange(i, i + i % 50, dtype="int32") for i in range(N)]
BOXES = [{"id": i, "tags": ["a"] * (i % 3)} for i in range(N)]
IMAGES = pattern(N * 64).reshape(N, 8, 8)
CODES = np.array([f"{i:08}" for i in range(N)])
SOURCE = {"caption": CAPTIONS, "tokens": TOKENS, "box": BOXES, "image": IMAGES, "code": CODES}
SOURCE["y"] = np.arange(N) / 2
TABLE = {key: tl.column(rows) if type(rows) is list else rows for key, rows in SOURCE.items()}
IDS = np.random.default_rng(0).integers(-N, N, 60)


def plain(rows):
    return [row.tolist() if hasattr(row, "tolist") else row for row in rows]


def assert_rows(found, numbers):
    """`found` has, for each key of the table, the rows of these numbers."""
    assert list(found) == list(SOURCE)
    for key, rows in SOURCE.items():
        assert found[key].tolist() == plain(rows[i] for i in numbers), key


def assert_row(found, number):
    assert plain(found.values()) == plain(rows[number] for rows in SOURCE.values())


@pytest.fixture
def arrive(here, monkeypatch):
    """Pickle a value, and unpickle it as a process that sees only the other node's store."""
    monkeypatch.setenv("TENSORLIB_STORE", here.path)
    monkeypatch.setattr("tensorlib._client.attach._is_store", lambda path: path == here.path)
    return lambda value: pickle.loads(pickle.dumps(value))


@pytest.fixture
def table(there):
    return there.attach(there.put("train", TABLE, metadata={"epoch": 1}))


@pytest.fixture(params=["handle", "pickle"])
def data(request, table, here, arrive):
    return here.attach(str(table.handle)) if request.param == "handle" else arrive(table)


def test_only_the_rows_and_columns_that_are_read_cross(table, data, relay):
    def crossing(read):
        before = relay.sent
        return read(), relay.sent - before

    assert (list(data), len(data.rows), data.nbytes) == (list(TABLE), N, table.nbytes)
    assert (data.name, data.metadata, data.handle) == ("train", {"epoch": 1}, table.handle)
    assert (data["image"].shape, data["box"].type) == (IMAGES.shape, "records")
    with pytest.raises(tl.InvalidInput, match="copy from another machine"):
        data.latest()
    assert relay.sent < 4 * KIB < 8 * MIB < table.nbytes

    row, sent = crossing(lambda: data.rows[-7])
    assert_row(row, N - 7)
    assert type(row["y"]) is np.float64 and sent < 8 * KIB
    assert crossing(lambda: assert_rows(data.rows.take(IDS), IDS))[1] < 32 * KIB
    assert crossing(lambda: assert_rows(data.rows[9000:10000], range(9000, 10000)))[1] < 360 * KIB
    assert crossing(lambda: assert_rows(data.rows[::-100], range(N)[::-100]))[1] < 200 * KIB

    captions, sent = crossing(data["caption"].tolist)
    assert captions == CAPTIONS
    assert sent < table["caption"].nbytes + 4 * KIB
    assert crossing(lambda: data["caption"][100:300:7].tolist()) == (CAPTIONS[100:300:7], 0)
    assert crossing(lambda: data["caption"][77]) == (CAPTIONS[77], 0)


def test_reading_every_row_takes_few_transfers_and_serves_the_node(table, here, arrive, relay):
    rows, order = arrive(table.rows), np.random.default_rng(1).permutation(N).tolist()
    for number in order[:3000]:
        assert_row(rows[number], number)
    assert len(relay.requests) <= 1 + 4 * len(TABLE) + table.nbytes // (256 * KIB)
    assert relay.sent < 1.03 * table.nbytes
    assert is_in_store(address(rows[3]["tokens"]), here)

    relay.reset()
    relay.reply = b""  # the origin is out of reach
    data = arrive(table)
    assert_row(data.rows[order[-1]], order[-1])
    assert_rows(data.rows.take(IDS), IDS)
    assert_rows(data.rows[5:50:3], range(5, 50, 3))
    assert not relay.requests


@pytest.mark.parametrize(
    ("key", "read"),
    [
        ("caption", lambda member, i: member[i]),
        ("caption", lambda member, i: member[i : i + 1][0]),
        ("code", lambda member, i: member.take([i])[0]),
        ("image", lambda member, i: member[i][::-1].T[:, ::-1].T.tolist()),
        ("y", lambda member, i: member[i].item()),
    ],
)
def test_no_way_of_reading_single_rows_takes_a_transfer_for_each(table, here, relay, key, read):
    data, numbers = here.attach(table.handle), range(20_000, 20_300)
    assert [read(data[key], i) for i in numbers] == plain(SOURCE[key][i] for i in numbers)
    assert len(relay.requests) <= 8
    assert relay.sent < 700 * KIB


def test_a_loop_over_batches_keeps_nothing_for_each(table, here):
    data = here.attach(table.handle)
    for start in range(0, 1000, 10):
        assert data["caption"][start : start + 10][1] == CAPTIONS[start + 1]
    assert len(data._source._blocks) == 1


def test_any_small_view_comes_out_of_its_block_as_numpy_would_cut_it(there, here, relay):
    arrays = {"c": IMAGES, "f": np.asfortranarray(IMAGES), "code": CODES}
    table = there.share({**arrays, "caption": TABLE["caption"]})
    data = here.attach(table.handle)

    @settings(max_examples=150)
    @given(st.integers(0, N - 9), st.slices(9), basic_indices((9, 8, 8), allow_newaxis=True))
    def check(start, rows, index):
        near = slice(start, start + 9)
        assert data["caption"][near][rows].tolist() == CAPTIONS[near][rows]
        assert data["code"][near][rows].tolist() == CODES[near][rows].tolist()
        for key in "cf":
            np.testing.assert_array_equal(
                data[key][near][index].T, IMAGES[near][index].T, strict=True
            )

    check()
    assert len(relay.requests) < 100
    assert not os.path.exists(f"{here.path}/objects/{table.handle.id}")


def test_a_row_of_a_wide_table_does_not_bring_its_small_columns(there, here, relay):
    table = there.share({key: tl.column(CAPTIONS[:3000]) for key in range(12)})
    assert list(here.attach(table.handle).rows[7].values()) == [CAPTIONS[7]] * 12
    assert relay.sent < 16 * KIB


def test_a_worker_fetches_into_the_store_that_its_parent_used(table, here, monkeypatch):
    sent = pickle.dumps(here.attach(table.handle).rows)
    # As in a spawned process, which has connected to nothing and sees only its own machine.
    monkeypatch.setenv("TENSORLIB_STORE", "/nowhere")
    monkeypatch.setattr("tensorlib._client.connection._links", {})
    monkeypatch.setattr("tensorlib._client.attach._is_store", lambda path: path == here.path)
    assert_row(pickle.loads(sent)[7], 7)


def test_a_shard_of_the_rows_costs_its_share(table, arrive, relay):
    numbers = range(1, N, 4)
    shard = arrive(table.rows[1::4])
    assert not relay.requests
    for at in range(0, len(numbers), 25):
        assert shard["caption"][at] == CAPTIONS[numbers[at]]
        assert shard["tokens"][at].tolist() == TOKENS[numbers[at]].tolist()
    assert len(relay.requests) < 20
    assert relay.sent < 0.3 * (table["caption"].nbytes + table["tokens"].nbytes)
    assert_rows({key: member.take([3, 0]) for key, member in shard.items()}, [13, 1])


def test_a_handle_of_a_column_or_of_its_rows_fetches_those_at_once(table, here, relay):
    for key in ("tokens", "box", "code"):
        for index in (np.s_[:0], np.s_[700:900], np.s_[30_000:100:-999], np.s_[:]):
            view, before = table[key][index], relay.sent
            copy = here.attach(view.handle)
            assert relay.sent - before < 1.05 * view.nbytes + 4 * KIB
            assert (copy.tolist(), copy.type) == (plain(SOURCE[key][index]), view.type)
            assert (copy.name, copy.version, copy.metadata) == ("train", view.version, {"epoch": 1})
    assert is_in_store(address(here.attach(table["tokens"].handle)[9]), here)
    assert len(relay.requests) == 13


def test_takes_of_any_size_and_order(table, here, relay):
    data, rng = here.attach(table.handle), np.random.default_rng(2)
    for count in (0, 4500):
        numbers = rng.integers(0, N, count)
        assert_rows(data.rows.take(numbers), numbers)
    for key in ("y", "code", "caption"):  # so many that the blocks come
        numbers = rng.permutation(N)
        assert data[key].take(numbers).tolist() == np.array(SOURCE[key], object)[numbers].tolist()
    assert data["image"].take([1, 0], axis=1)[7].tolist() == IMAGES[7, [1, 0]].tolist()
    with pytest.raises(IndexError):
        data["caption"].take([N])


ARROW = {
    "view": lambda: pa.array(CAPTIONS, pa.string_view()),
    "dictionary": lambda: pa.array([f"label {i % 7}" for i in range(20 * N)]).dictionary_encode(),
    "chunks": lambda: pa.chunked_array([CAPTIONS[i : i + 700] for i in range(0, N, 700)]),
    "struct": lambda: pa.array([{"a": text, "b": [i]} for i, text in enumerate(CAPTIONS)]),
}


@pytest.mark.parametrize("kind", ARROW)
def test_rows_of_arrow_s_types_cross_without_the_rest(there, arrive, relay, kind):
    array = ARROW[kind]()
    column, expected = arrive(there.share(array)), array.slice(0, N).to_pylist()
    assert column[690:710].arrow().type == array.type
    assert column[690:710].tolist() == expected[690:710]
    assert column.take(abs(IDS)).tolist() == [expected[i] for i in abs(IDS)]
    assert relay.sent < 64 * KIB


def test_a_large_dictionary_does_not_cross_with_every_block(there, arrive, relay):
    words = pa.array([f"word {i:020}" for i in range(100_000)])
    array = pa.DictionaryArray.from_arrays(np.arange(800_000, dtype="int32") % 100_000, words)
    column = arrive(there.share(array))
    assert all(column[i] == array[i].as_py() for i in range(0, len(array), 9999))
    assert relay.sent < 3.2 * array.nbytes


@pytest.mark.parametrize("use", [len, lambda data: data.metadata, lambda data: data["image"]])
def test_a_table_of_numbers_comes_in_parts_only_through_its_rows(there, here, arrive, relay, use):
    table = there.share({"image": IMAGES, "by column": np.asfortranarray(IMAGES[:, 0])})
    data = arrive(table)
    assert data.rows[100:110]["image"].tolist() == IMAGES[100:110].tolist()
    assert relay.sent < 4 * KIB
    by_column, whole = data.rows[:]["by column"], f"{here.path}/objects/{table.handle.id}"
    assert [by_column[i].tolist() for i in range(50)] == IMAGES[:50, 0].tolist()
    assert len(relay.requests) < 10 and not os.path.exists(whole)
    use(data)
    assert os.path.exists(whole)


def test_copies_keep_the_schema_and_the_index(there, here, relay):
    pd = need("pandas")
    frame = pd.DataFrame({"text": CAPTIONS, "y": SOURCE["y"]}, pd.Index(CODES, name="code"))
    table = there.attach(there.put("frame", frame))
    data = here.attach(table.handle)
    assert data["text"][3] == CAPTIONS[3]
    for copy in (here.share(data), data, here.attach(here.pull(relay.url, "frame"))):
        pd.testing.assert_frame_equal(copy.pandas(), frame)
        assert copy.table().equals(table.table(), check_metadata=True)
    requests = len(relay.requests)
    assert data.rows[N - 1]["text"] == CAPTIONS[-1]
    assert len(relay.requests) == requests


def test_what_is_not_fetched_yet_needs_the_origin_and_the_rest_does_not(there, here):
    data = here.attach(there.put("t", TABLE))
    rows = data["caption"][:500]
    assert rows[1] == CAPTIONS[1]
    there.delete("t")
    kept(there)
    with pytest.raises(tl.NotFound, match="get a new handle"):
        data["tokens"][0]
    assert rows.tolist() == CAPTIONS[:500]


class Tripwire:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pickled_object_crosses_alone_and_only_its_reader_unpickles_it(
    there, here, arrive, relay, tmp_path
):
    trap = tl.pickled([Tripwire(str(tmp_path / "ran")), BIG[:100]])
    bundle = there.attach(there.put("b", {"rest": BIG, "in": {"object": trap}}))
    member = bundle["in"]["object"]
    copies = [here.attach(member.handle), arrive(member), arrive(bundle)["in"]["object"]]
    assert [copy.type for copy in copies] == ["builtins.list"] * 3
    assert relay.sent < BIG[:100].nbytes + 4 * KIB
    copies.append(here.attach(here.pull(relay.url, "b"))["in"]["object"])
    for copy in copies:
        assert not (tmp_path / "ran").exists()
        _, array = arrive(copy).unpickle()
        (tmp_path / "ran").rmdir()
        assert np.array_equal(array, BIG[:100]) and is_in_store(address(array), here)


def test_small_ones_come_whole_in_one_request(there, here, arrive, relay):
    values = [["a", None], tl.pickled({1}), {"c": tl.column(["x", "y"])}, np.array("scalar")]
    for value in map(there.share, values):
        assert comparable(arrive(value)) == comparable(here.attach(value.handle))
        assert comparable(arrive(value)) == comparable(value)
    assert len(relay.requests) == len(values)


def test_parts_are_evicted_and_fetched_again_and_outlive_a_restart(table, relay):
    with node("--peer", LOOPBACK, "--capacity", "4MiB", http=False) as service:
        store = service.connect()
        rows = store.attach(table.handle).rows
        for number in range(0, N, 200):  # all its blocks, which are over twice the capacity
            assert_row(rows[number], number)
        del rows
        tokens, rng = store.attach(table.handle)["tokens"], np.random.default_rng(3)
        assert table["tokens"].nbytes > 4 * MIB
        for numbers in rng.integers(0, N, (9, 10_000)):  # enough that all of it would be better
            assert [len(row) for row in tokens.take(numbers)] == (numbers % 50).tolist()
        del tokens
        for start in (*range(0, N, 10_000), 0):
            shard = store.attach(table.handle)["tokens"][start : start + 10_000]
            assert shard[-1].tolist() == TOKENS[start + 9999].tolist()
            assert shard.tolist() == plain(TOKENS[start : start + 10_000])
        assert store.stats().evictions
        relay.reply = b""
        service.restart()
        assert store.attach(table["tokens"][:10_000].handle).tolist() == plain(TOKENS[:10_000])


def framed(value, change=lambda data: data, **facts):
    """A reply that passes its checksums, whatever is done to its data."""
    payload = plan(value)
    data = change(inline_body(payload, 0)[-payload.data_size :])
    head = frame.Head("12" * 16, 5, b"t", len(data), format=2)._replace(**facts)
    body = b"".join([*frame.encode_head(head, payload.manifest)[0], data])
    body += zlib.crc32(data).to_bytes(4, "little")
    return b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)


def swap(old, new):
    def change(data):
        assert old in data
        return data.replace(old, new)

    return change


def offsets(*values):
    return np.array(values, np.int64).tobytes()


@pytest.mark.parametrize(
    ("change", "facts", "message"),
    [
        (swap(offsets(0, 3, 7), offsets(0, 1 << 40, 7)), {}, "malformed"),
        (swap(b"abcdefg", b"abc\xffefg"), {}, "malformed"),
        (swap(b"\xff\xff\xff\xff", bytes(4)), {}, "malformed"),
        (swap(b"abcdefg", b"abc\xffefg"), {"format": 1}, "malformed"),
        (bytes, {"format": 3}, "upgrade this service"),
        (bytes, {"is_outline": True}, "not what the handle names|it is not"),
    ],
)
def test_a_column_s_bytes_are_checked_before_anyone_reads_them(here, relay, change, facts, message):
    before = kept(here)
    relay.reply = framed({"text": tl.column(["abc", "defg"])}, change, **facts)
    with pytest.raises(tl.Damaged, match=message):
        here.attach(tl.Handle("/nowhere", "12" * 16, "t", 5, relay.url))
    with pytest.raises(tl.Damaged, match=message):
        here.pull(relay.url, "t")
    assert kept(here) == before


def test_so_is_the_hidden_index_of_a_table_of_numbers(here, relay):
    value = need("pandas").DataFrame({"x": [1, 2]}, ["abc", "defg"])
    relay.reply = framed(value, swap(b"abcdefg", b"abc\xffefg"), format=1)
    with pytest.raises(tl.Damaged, match="malformed"):
        here.pull(relay.url, "t")


def test_a_part_must_be_what_was_asked_for(here, relay):
    rows = tl.Handle("/nowhere", "12" * 16, "t", 5, relay.url, ("text",), None, ((2,), (1,), 4))
    for value in (["one row"], tl.pickled("not rows"), np.arange(2)):
        relay.reply = framed(value, is_view=True)
        with pytest.raises(tl.Damaged, match="not what the handle names"):
            here.attach(rows)
    relay.reply = framed(["two", "rows"], is_view=True)
    assert here.attach(rows).tolist() == ["two", "rows"]


def test_the_route_refuses_rows_that_are_not_there(cluster, table):
    path, column = f"/v1/objects/{table.handle.id}", table["caption"][:10].handle
    outside = altered(column, _view=((2,), (1,), N - 1))
    requests = [(column, "10"), (table.handle, "0"), (outside, "0"), (column, "9,9")]
    requests.append((table["y"].handle, ",".join(map(str, range(4097)))))
    with cluster[1].http(headers={"Authorization": f"Bearer {SECRET}"}) as http:
        for view, rows in requests:
            assert http.get(path, params={"view": str(view), "rows": rows}).status_code == 400
        assert http.get(path, params={"view": str(column), "rows": "-1"}).status_code == 422
        assert http.get(path, params={"view": str(column), "rows": "0,9"}).status_code == 200


def test_neither_service_loads_pyarrow(cluster, table, here):
    data = here.attach(table.handle)
    assert_row(data.rows[3], 3)
    assert_rows(data.rows.take(IDS), IDS)
    assert data["caption"].tolist() == CAPTIONS
    for service in cluster[1:]:
        assert "libarrow" not in Path(f"/proc/{service.pid}/maps").read_text()
