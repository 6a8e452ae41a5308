"""Columns and tables over HTTP, with pyarrow and NumPy as the oracles."""

import ast
import datetime as dt
import io
import json
import socket
from decimal import Decimal
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from support import KIB, MIB, children, comparable, memory_of, need
from test_http import npy, problem

import tensorlib as tl
from tensorlib._core import limits, selection
from tensorlib._core.columns import ArrowData
from tensorlib._formats.rendering import cell
from tensorlib_service.api import grid, schemas

ROWS = 12
NOON = dt.datetime(2024, 2, 29, 12)
PIECE = pa.table(
    {
        "id": pa.array([2**63 - 1 - i for i in range(ROWS)]),
        "text": pa.array([None if i == 3 else "é" * i for i in range(ROWS)]),
        "tokens": pa.array([list(range(i % 4)) for i in range(ROWS)]),
        "score": pa.array([None if i % 5 else i / 2 for i in range(ROWS)], pa.float32()),
        "box": pa.array([{"x": i, "tag": b"\xff" * (i % 3)} for i in range(ROWS)]),
        "price": pa.array([Decimal(i) / 4 for i in range(ROWS)], pa.decimal128(9, 2)),
        "at": pa.array([NOON + dt.timedelta(i) for i in range(ROWS)], pa.timestamp("us", "UTC")),
        "flag": pa.array([i % 2 == 0 for i in range(ROWS)]),
    },
    metadata={"source": "test"},
)
TABLE = pa.concat_tables([PIECE[:5], PIECE[5:6], PIECE[6:]])
READERS = {
    "arrow": lambda body: pa.ipc.open_file(body).read_all(),
    "arrows": lambda body: pa.ipc.open_stream(body).read_all(),
    "parquet": lambda body: pq.read_table(io.BytesIO(body)),
}
ENDS = st.none() | st.integers(-ROWS - 2, ROWS + 2)
SLICES = st.builds(slice, ENDS, ENDS, st.sampled_from([None, 1, 3, -1, -2]))


@pytest.fixture(autouse=True)
def the_service_itself_never_loads_pyarrow(shared_service):
    yield
    assert "pyarrow" not in Path(f"/proc/{shared_service.pid}/maps").read_text()


def got(http, route, name="a", **query):
    response = http.get(f"/v1/{route}/{name}", params=query)
    assert response.status_code == 200, response.text
    if kind := {"tensors": schemas.Descriptor, "preview": schemas.Preview}.get(route):
        msgspec.json.decode(response.content, type=kind)
        return response.json()
    return response


def table_from(http, name="a", format="arrow", **query):
    table = READERS[format](got(http, "data", name, format=format, **query).content)
    # Rows that could pass for a tensor come with a note, so that they load as a column again.
    metadata = {k: v for k, v in (table.schema.metadata or {}).items() if k != b"tensorlib.table"}
    return table.replace_schema_metadata(metadata)


def array_from(http, **query):
    return np.load(io.BytesIO(got(http, "data", **query).content))


def text_of(part):
    return ":".join("" if end is None else str(end) for end in (part.start, part.stop, part.step))


@st.composite
def choices(draw):
    """A query, and the rows that it means."""
    query, rows = {}, list(range(ROWS))
    if part := draw(st.none() | SLICES):
        query["slice"], rows = text_of(part), rows[part]
    if rows and draw(st.booleans()):
        ids = draw(st.lists(st.integers(-len(rows), len(rows) - 1), max_size=5))
        query["take"], rows = ",".join(map(str, ids)), [rows[i] for i in ids]
    return query, pa.array(rows, pa.int64())


def file_of(table, format):
    file = io.BytesIO()
    if format == "parquet":
        pq.write_table(table, file, row_group_size=5)
    else:
        with (pa.ipc.new_file if format == "arrow" else pa.ipc.new_stream)(file, table.schema) as w:
            w.write_table(table)
    return file.getvalue()


@pytest.mark.parametrize("format", READERS)
def test_an_uploaded_table_comes_back_whole_and_by_rows_with_its_schema(http, format):
    body = file_of(TABLE, format)
    original = READERS[format](body)
    created = http.put("/v1/tensors/a", content=body)
    assert (created.status_code, created.json()["rows"]) == (201, ROWS)
    assert table_from(http, format=format, slice="-2").equals(original[-2:-1], check_metadata=True)

    @settings(max_examples=15)
    @given(choices())
    def check(choice):
        query, rows = choice
        found = table_from(http, format=format, **query)
        assert found.equals(original.take(rows), check_metadata=True)
        column = table_from(http, format=format, member="text", **query)
        assert column.column(0).equals(original["text"].take(rows))

    check()


def test_rows_as_json_and_as_a_grid(http, store):
    store.put("a", TABLE.select(["id", "text", "tokens"]))

    @settings(max_examples=25)
    @given(choices(), st.integers(0, 3))
    def check(choice, start):
        query, rows = choice
        expected = TABLE.select(["id", "text", "tokens"]).take(rows)
        found = got(http, "data", format="json", **query).json()
        assert {name: column["data"] for name, column in found.items()} == expected.to_pydict()
        page = got(http, "preview", start=start, side=4, **query)["grid"]
        assert (page["count"], page["rows"]) == (len(rows), rows.to_pylist()[start:][:4])
        cells = {c["name"]: [json.loads(x or "null") for x in c["cells"]] for c in page["columns"]}
        assert cells == expected.slice(start, 4).to_pydict()

    check()


def test_the_rows_of_a_frame_keep_its_index(http, store):
    pd = need("pandas")
    frame = pd.DataFrame({"x": [1.5, 2.5, 3.5]}, pd.Index(["p", "q", "r"], name="key"))
    store.put("a", frame)
    for format in ("arrow", "parquet"):
        found = table_from(http, format=format, take="2,0").to_pandas()
        pd.testing.assert_frame_equal(found, frame.iloc[[2, 0]])
    # The index is a column with no key, which the service must not open itself.
    assert got(http, "data", format="json", slice="1").json()["x"]["data"] == [2.5]
    columns = got(http, "preview", take="2")["grid"]["columns"]
    shown = [(each["name"], each["member"], each["cells"]) for each in columns]
    assert shown == [("(index)", None, ['"r"']), ("x", "x", ["3.5"])]


def test_rows_keep_the_labels_of_an_index_that_is_a_range(http, store, tmp_path):
    pd = need("pandas")
    years = pd.DataFrame({"x": [1.5, 2.5, 3.5], "y": list("abc")}, pd.RangeIndex(2000, 2006, 2))
    named = years.reset_index(drop=True).rename_axis("x")
    choices = [({"slice": "::-1"}, [2, 1, 0]), ({"slice": "1"}, [1]), ({"take": "2,0"}, [2, 0])]
    for frame in (years, named, years.set_index("y", append=True)):
        for value in (frame, pa.Table.from_pandas(frame)):
            store.put("a", value)
            for query, rows in choices:
                (file := tmp_path / "f").write_bytes(
                    got(http, "data", format="parquet", **query).content
                )
                for found in (pd.read_parquet(file), store.attach(store.load("b", file)).pandas()):
                    pd.testing.assert_frame_equal(found, frame.iloc[rows])
    for note in ('{"index_columns": [{"start": 1, "stop": 3, "step": 0}], "columns": []}', "[]"):
        store.put("a", pa.table({"x": [1, 2]}, metadata={"pandas": note}))
        assert table_from(http, format="arrow", take="1").to_pydict() == {"x": [2]}


@pytest.mark.parametrize("length", [ROWS, 200_000])  # on the event loop, and in a helper
def test_take_on_a_tensor_is_numpy_s(http, store, length):
    array = np.arange(ROWS * length, dtype="f4").reshape(length, ROWS).T
    store.put("a", array)
    for text, ids in {"7,0,3": [7, 0, 3], "[-1, 11,]": [11, 11], "4": [4], "": []}.items():
        assert comparable(array_from(http, take=text)) == comparable(array[ids])
    reply = got(http, "data", take="1,0", slice="::-3, 2:4", format="json")
    assert reply.json()["data"] == array[::-3, 2:4][[1, 0]].tolist()
    assert reply.headers["tensorlib-shape"] == "2,2"
    assert array_from(http, slice="[0,2]") == array[0, 2]
    picture = got(http, "preview", take="3,1", slice=":, :2")["picture"]
    assert picture["values"] == array[[3, 1], :2].ravel().tolist()


def test_a_few_rows_of_tensors_need_no_helper(serve):
    service = serve(http=True)
    value = {"x": np.arange(4e6).reshape(-1, 4), "inner": {"y": np.arange(1e6)}}
    service.connect().put("a", value)
    with service.http() as http:
        found = np.load(io.BytesIO(got(http, "data", take="999999,5", format="npz").content))
        assert found["x"].tolist() == value["x"][[999999, 5]].tolist()
        assert array_from(http, member="inner.y", take="8,2").tolist() == [8, 2]
        assert children(service) == []
        service.connect().put("a", pa.table({"x": [1]}, metadata={"large": "x" * MIB}))
        assert got(http, "data", format="json").json()["x"]["data"] == [1]
        assert len(children(service)) == 1


def test_a_bundle_of_one_length_is_a_table_however_it_was_made(http, store):
    names = np.array(["ab", "c", "def"])
    store.put("a", {"names": names, "in": {"x": np.eye(3), "tags": ["u", None, np.ones(2)]}})
    found = got(http, "data", take="2,0", format="json").json()
    assert found["names"]["data"] == ["def", "ab"]
    assert found["in"]["x"]["data"] == np.eye(3)[[2, 0]].tolist()
    assert (found["in"]["tags"][0]["data"], found["in"]["tags"][1]) == ([1, 1], "u")
    assert comparable(array_from(http, member="names", slice="::-2")) == comparable(names[::-2])
    assert np.load(io.BytesIO(got(http, "data", slice="1").content))["names"].tolist() == ["c"]
    columns = got(http, "preview", member="in")["grid"]["columns"]
    assert [(each["name"], each["member"], each["type"]) for each in columns] == [
        ("x", "in.x", "float64[3]"),
        ("tags", None, "list"),
    ]
    assert columns[1]["cells"] == ['"u"', None, "[1.0,1.0]"]


@pytest.mark.parametrize(
    ("value", "suffix"),
    [
        (["a", "b"], "arrow"),
        (TABLE, "arrow"),
        (np.array(["a", "b"]), "npy"),
        ({"a": np.array(["a"]), "b": np.ones(4)}, "npz"),
        ({"a": tl.column(["a"]), "epoch": 3}, "json"),
        (TABLE.select(["id", "flag"]), "safetensors"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_the_default_format_holds_the_value(http, store, value, suffix):
    store.put("a", value)
    assert got(http, "data").headers["content-disposition"].endswith(f"a.{suffix}")


@pytest.mark.parametrize(
    ("target", "status", "words"),
    [
        ("data/table?slice=12", 400, "no row 12 among 12 rows"),
        ("data/table?slice=[0,2]", 400, "use take="),
        ("data/table?slice=None", 400, "one number"),
        ("data/table?slice=::0", 400, "step cannot be zero"),
        ("data/table?slice=2:4&take=2", 400, "no row 2 among 2 rows"),
        ("data/table?take=0,-13", 400, "no row -13"),
        (f"data/table?take={10**30}", 400, "no row 1000"),
        ("data/table?take=1:3", 400, "integers between commas"),
        ("data/table?take=1.0", 400, "integers between commas"),
        ("data/table?take=true", 400, "integers between commas"),
        ("data/table?take=1],[2", 400, "integers between commas"),
        (f"data/table?take={'0,' * limits.TAKE_ROWS}0", 413, "at most 4096"),
        ("data/table?member=none", 404, "its keys begin"),
        ("data/table?member=id&slice=0,2", 400, "use take="),
        ("data/table?member=id&slice=0&take=0", 400, "has no axes"),
        ("data/table?format=safetensors", 422, "arrow"),
        ("data/table?member=text&format=npy", 422, "arrow"),
        ("data/table?member=text&format=raw", 422, "arrow"),
        ("tensors/table?slice=1:3", 400, "get the rows from /v1/data"),
        ("tensors/table?take=1", 422, "get it from /v1/data"),
        ("preview/table?member=id&start=1", 400, "no pages"),
        ("data/uneven?take=0", 400, "'a' has 2 rows and 'b' has 3"),
        ("preview/uneven", 400, "not a table"),
        ("data/noted?slice=0", 400, "'note' has no rows"),
    ],
    ids=lambda each: str(each)[:40],
)
def test_a_refusal_gives_its_reason(http, store, target, status, words):
    store.put("table", TABLE)
    store.put("uneven", {"a": tl.column(["x", "y"]), "b": np.ones(3)})
    store.put("noted", {"a": np.ones(2), "note": "text"})
    assert words in problem(http.get(f"/v1/{target}"), status)


def test_the_longest_list_fits_in_a_url_and_a_longer_url_is_explained(shared_service, store):
    store.put("a", np.zeros((10**12, 0)))
    address = "127.0.0.1", int(shared_service.url.rpartition(":")[2])
    for rows, words in {limits.TAKE_ROWS: b"200 OK", 5000: b"at most", 20_000: b"at most"}.items():
        target = f"/v1/data/a?take={'%2C'.join([str(10**12 - 1)] * rows)}"
        head = f"GET {target} HTTP/1.0\r\nAuthorization: Bearer {shared_service.token}\r\n\r\n"
        with socket.create_connection(address, 60) as connection:
            connection.sendall(head.encode())
            with connection.makefile("rb") as reply:
                assert words in reply.read()


def test_a_column_can_be_mapped_from_its_descriptor(http, store):
    names = np.array([["a", "bc"], ["d", "e"]], order="F")
    column = pa.chunked_array([[f"{i}" * MIB for i in range(5)], [None, *"abcdef"]])
    store.put("a", {"n": np.ones(2), "in": {"text": column}, "names": names, "k": 1})
    whole = got(http, "tensors")
    assert [each["name"] for each in whole["members"]] == ["n"] and whole["values"] == {"k": 1}
    text, array = whole["columns"]
    facts = text["name"], text["position"], text["type"], text["rows"], whole["rows"]
    assert facts == ("in.text", 1, "string", ROWS, None)

    file, where = np.memmap(Path(whole["store"], whole["file"]), mode="r"), text["storage"]
    index = np.ndarray((where["chunks"] + 1, 2), "<i8", file, where["index_offset"])
    data = file[where["byte_offset"] :][: where["nbytes"]]
    chunks = [pa.ipc.open_stream(data[at:]).read_next_batch()[0] for at in index[:-1, 1]]
    assert pa.chunked_array(chunks).equals(column) and index[:, 0].tolist() == [0, 5, 12]
    where = array["storage"]
    dtype, order = ast.literal_eval(where["descr"]), {"column-major": "F"}[where["order"]]
    found = np.ndarray(where["shape"], dtype, file, where["byte_offset"], order=order)
    assert found.tolist() == names.tolist()

    part = got(http, "tensors", member="in.text", slice="9:2:-3")
    facts = part["kind"], part["dtype"], part["shape"], part["rows"], part["keys"]
    assert facts == ("column", "column<string>", [3], 3, ["in", "text"])
    assert part["storage"] == text["storage"] | {"first_row": 9, "row_step": -3}
    assert tl.attach(part).tolist() == column.to_pylist()[9:2:-3]


@pytest.mark.parametrize("more", [0, 400])  # a header for the event loop, and one for a helper
def test_listings_heads_and_conditions(http, store, more):
    store.put("column", ["a", None])
    store.put("object", tl.pickled({1}))
    store.put("table", {"text": tl.column(["a"])} | {str(i): np.ones(1) for i in range(more)})
    listing = http.get("/v1/tensors")
    found = msgspec.json.decode(listing.content, type=schemas.Listing).tensors
    assert [(each.kind, each.dtype, each.type, each.rows, each.nbytes) for each in found] == [
        ("column", "column<large_string>", "large_string", 2, store.info("column").nbytes),
        ("pickled", "pickled<builtins.set>", "builtins.set", None, store.info("object").nbytes),
        ("bundle", None, None, 1, store.info("table").nbytes),
    ]
    for each in found:
        tag = f'"{each.version}"'
        for target in (f"tensors/{each.name}", f"data/{each.name}?take=0"):
            assert problem(http.get(f"/v1/{target}", headers={"If-Match": '"0"'}), 412)
            reply = http.get(f"/v1/{target}", headers={"If-Match": tag})
            head = http.head(f"/v1/{target}")
            assert (head.status_code, head.content) == (reply.status_code, b"")
            if (each.kind, target[:4]) != ("pickled", "data"):
                assert head.headers["etag"] == reply.headers["etag"] == tag
        assert got(http, "holders", each.name).json()["version"] == each.version
        assert http.delete(f"/v1/tensors/{each.name}", headers={"If-Match": tag}).status_code == 204


def test_events(http, store):
    with http.stream("GET", "/v1/events") as stream:
        store.put("column", ["a"])
        store.put("object", tl.pickled({1}))
        data = (json.loads(line[5:]) for line in stream.iter_lines() if line.startswith("data:"))
        assert [next(data)["name"], next(data)["name"]] == ["column", "object"]


def test_small_uploads_of_text(http, store):
    names = np.array(["a", "bc"])
    assert http.put("/v1/tensors/a", content=npy(names)).json()["type"] == "<U2"
    assert comparable(array_from(http)) == comparable(names)
    store.put("a", ["x", None])
    created = http.put("/v1/tensors/b", content=got(http, "data", format="json").content)
    assert created.json()["kind"] == "column" and store.get("b").tolist() == ["x", None]


@pytest.mark.parametrize("dtype", ["U5", ">M8[s]", "i2,S3"])
def test_a_large_numpy_column_comes_back_as_npy(http, store, dtype):
    array = np.arange(6000).reshape(3, 2000).astype(dtype).T
    store.put("a", array)
    for query, index in (({}, ...), ({"slice": "::-2"}, np.s_[::-2]), ({"take": "9,0"}, [9, 0])):
        found = array_from(http, **query)
        assert found.dtype == array.dtype and np.array_equal(found, array[index])


def test_a_page_of_huge_rows_is_small(http, store):
    rows = {
        "text": tl.column(["é" * MIB, "short"]),
        "bytes": tl.column([bytes(MIB), None]),
        "list": tl.column([np.arange(MIB), np.arange(2)]),
        "record": tl.column([{"k" * MIB: 1}, {"n": 2**64 - 1}]),
        "image": np.zeros((2, 512, 512), "u1"),
        "plain": ["p" * 9000, 2**70],
        "n" * 9000: np.ones(2, "c8"),
    }
    store.put("a", rows | {str(i): np.ones(2) for i in range(grid.MOST_COLUMNS)})
    reply = http.get("/v1/preview/a")
    page = reply.json()["grid"]
    assert len(reply.content) < 8 * KIB and page["more_columns"] == len(rows)
    for column in page["columns"][:6]:
        assert len(column["cells"][0]) == grid.CELL_CHARS and column["cells"][0].endswith("...")
    short = [column["cells"][1] for column in page["columns"][:6]]
    assert short[:4] + short[5:] == ['"short"', None, "[0,1]", f'{{"n":{2**64 - 1}}}', str(2**70)]
    (alone,) = got(http, "preview", member="text", slice="0")["grid"]["columns"][0]["cells"]
    assert len(alone) == grid.LONE_CELL_CHARS
    store.put("a", ["x"] * 1000)
    assert len(got(http, "preview", side=512)["grid"]["rows"]) == grid.MOST_ROWS


@given(array_shapes(min_dims=1, max_dims=5, min_side=0, max_side=7), st.integers(4, 30))
def test_a_cell_needs_only_the_beginning_of_its_row(shape, most):
    array = np.arange(np.prod(shape), dtype="u1").reshape(1, *shape) % 10
    assert cell(grid._beginning(array, most), 0, most) == cell(array, 0, most)


def test_a_list_cannot_multiply_a_large_row(http, store):
    large = ["", "x" * MIB]
    nested = pa.array([[{"text": text}] for text in large])
    views = pa.array([[text] * 2 for text in large], pa.list_(pa.string_view()))
    union = pa.UnionArray.from_sparse(pa.array([0, 0], pa.int8()), [pa.array(large)])
    tensor = np.zeros((2, MIB), "u1")
    for value in (large, nested, views, union, np.array(large), tensor, {"plain": large}):
        store.put("a", value)
        assert "would be a copy" in problem(http.get(f"/v1/data/a?take={'1,' * 300}"), 413)
    store.put("a", pa.nulls(5_000_000))
    assert "would be a copy" in problem(http.get("/v1/data/a?slice=::-1"), 413)
    store.put("a", large)
    assert table_from(http, take="0," * 300).column(0).to_pylist() == [""] * 300


@pytest.mark.parametrize("name", ["text", "tokens", "box", "price", "at", "pairs"])
def test_the_size_of_a_copy_is_known_beforehand(name):
    pairs = pa.array([[["ab" * i], []] for i in range(ROWS)], pa.list_(pa.list_(pa.string()), 2))
    chunk = PIECE.append_column("pairs", pairs)[name].chunk(0)[2:]
    data, rows = ArrowData.of(pa.field("", chunk.type), [chunk[:3], chunk[3:]]), np.arange(800) % 7
    assert selection._copied_bytes(data, rows) == pytest.approx(chunk.take(rows).nbytes, rel=0.05)


def test_a_few_rows_cost_what_they_are(serve):
    service = serve("--capacity", "512MiB", http=True)
    rows = [f"{i:01000}" for i in range(1000)]
    small = pa.table({"text": rows, "views": pa.array(rows, pa.string_view()), "n": range(1000)})
    service.connect().put("small", small)
    service.connect().put("large", pa.concat_tables([small] * 75))

    def peak_after(name):
        for format in (*READERS, "json"):
            for query in ({"slice": "-10:"}, {"take": "999,0,-1"}, {"slice": "::30000"}):
                assert len(got(http, "data", name, format=format, **query).content) < 32 * KIB
        got(http, "preview", name, start=990)
        (helper,) = children(service)
        return memory_of(helper, "VmHWM")

    with service.http() as http:
        before = peak_after("small")
        assert peak_after("large") < before + 40 * MIB
