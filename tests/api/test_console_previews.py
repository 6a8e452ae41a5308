"""The routes behind the console: previews, holders and the page's files."""

import itertools
import re
import tracemalloc
from pathlib import Path
from unittest import mock

import httpx
import msgspec
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support import MIB, eventually, python

import tensorlib as tl
from tensorlib._core.dtype import KINDS, NUMPY_AXES, numpy_dtype
from tensorlib_service.api import figures, sampling, schemas


def sampled(array, side, exact=None):
    picture, statistics = msgspec.to_builtins(sampling.preview(array, side, exact))
    return {"picture": picture, "statistics": statistics}


def preview(http, name, **query):
    response = http.get(f"/v1/preview/{name}", params=query)
    assert response.status_code == 200, response.text
    msgspec.json.decode(response.content, type=schemas.Preview)
    return response.json()


@given(st.lists(st.sampled_from([1, 2, 3, 4, 9]), max_size=5), st.integers(1, 10), st.booleans())
def test_each_drawn_value_is_the_element_that_the_picture_says(shape, side, transposed):
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    array = array.T if transposed else array
    picture = sampled(array, side)["picture"]
    rows, columns, axes = picture["rows"], picture["columns"], picture["axes"]
    values = np.reshape(picture["values"], (len(rows), len(columns), picture["channels"]))
    assert len(rows) <= side and len(columns) <= 4 * side
    for (r, c), _ in np.ndenumerate(values[..., 0]):
        index = list(tl.parse_index(picture["plane"]))
        for axis, at in zip(axes, (rows[r], columns[c])[2 - len(axes) :], strict=True):
            index[axis] = at
        assert np.array_equal(values[r, c], np.ravel(array[tuple(index)]))


@given(arrays.arrays(st.sampled_from(["f2", "f8", "i1", "i8", "u8", "?"]), st.integers(1, 30)))
def test_statistics_account_for_every_value_however_extreme(array):
    found = sampled(array, 8)["statistics"]
    finite = array[np.isfinite(array)]
    assert found["nan"] == np.isnan(array).sum() and found["infinite"] == np.isinf(array).sum()
    assert sum(found["histogram"]) == finite.size
    if finite.size:
        assert (found["min"], found["max"]) == (finite.min(), finite.max())
        assert np.isfinite([found["mean"], found["std"]]).all()


def test_statistics_match_numpy():
    array = np.random.default_rng(0).normal(3, 2, (100, 100))
    found = sampled(array, 8)["statistics"]
    assert not found["sampled"]
    assert (found["mean"], found["std"]) == pytest.approx((array.mean(), array.std()))
    assert found["histogram"] == np.histogram(array, figures.BINS)[0].tolist()
    for integers in (2, 10, 100, 256):
        even = sampled(np.arange(integers), 8)["statistics"]["histogram"]
        assert len(set(even)) == 1


@pytest.mark.parametrize(
    "shape", [(1 << 40,), (1 << 20, 1 << 20), (2,) * 40, (1,) * 62 + (9, 1 << 30)]
)
def test_the_work_is_bounded_whatever_the_size(shape):
    if len(shape) > NUMPY_AXES:
        pytest.skip("this NumPy allows fewer axes")
    tracemalloc.start()
    found = sampled(np.broadcast_to(np.float32(7), shape), 256)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 * MIB
    assert (found["statistics"]["count"], found["statistics"]["mean"]) == (sampling.SAMPLE, 7)


def test_a_sample_does_not_fall_in_step_with_the_data():
    array = np.zeros((1 << 14, 64), "uint8")
    array[:, 1::2] = 1
    found = sampled(array, 8, exact=False)["statistics"]
    assert found["sampled"] and found["mean"] == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(
    ("shape", "kind", "plane"),
    [
        ((), "heatmap", ""),
        ((1, 50), "line", "0, :"),
        ((100, 3), "heatmap", ":, :"),
        ((9, 9, 4), "image", ":, :, :"),
        ((5, 3, 9, 9), "image", "0, :, :, :"),
        ((64, 64, 3, 3), "heatmap", "0, 0, :, :"),
    ],
)
def test_what_is_drawn(shape, kind, plane):
    picture = sampled(np.zeros(shape), 8)["picture"]
    assert (picture["kind"], picture["plane"]) == (kind, plane)


def test_every_dtype(store, http):
    store.put("all", {name: np.array([1, 2, 4]).astype(numpy_dtype(name)) for name in KINDS})
    for name in KINDS:
        found = preview(http, "all", member=name)
        assert (found["dtype"], found["keys"]) == (name, [name])
        assert found["picture"]["values"] == ([1, 1, 1] if name == "bool" else [1, 2, 4])


def test_values_that_are_not_finite_and_empty_views(store, http):
    store.put("x", np.array([np.nan, np.inf, -np.inf, 2], numpy_dtype("bfloat16")))
    assert preview(http, "x")["picture"]["values"] == ["NaN", "Infinity", "-Infinity", 2]
    none_finite = preview(http, "x", slice=":3")["statistics"]
    assert (none_finite["min"], none_finite["histogram"], none_finite["infinite"]) == (None, [], 2)
    empty = preview(http, "x", slice="2:2")
    assert (empty["shape"], empty["picture"], empty["statistics"]) == ([0], None, None)


def test_a_preview_leaves_nothing_mapped(store, http, shared_service):
    handle = store.put("x", np.ones((1024, 1024), "float32"))
    for _ in range(5):
        assert preview(http, "x", slice="::-1, 5:")["shape"] == [1024, 1019]
        eventually(lambda: store.info("x").held is False)  # the reply may come first
    assert handle.id not in Path(f"/proc/{shared_service.pid}/maps").read_text()


def test_refusals(store, http, shared_service):
    store.put("model", {"w": np.ones(3), "b": np.ones(2)})
    for path, status in {
        "preview/model": 400,
        "preview/model?member=w&slice=7": 400,
        "preview/model?member=w&side=513": 422,
        "preview/model?member=v": 404,
        "preview/nope": 404,
        "holders/nope": 404,
    }.items():
        assert http.get(f"/v1/{path}").json()["status"] == status
    for route in ("preview", "holders"):
        response = httpx.get(f"{shared_service.url}/v1/{route}/model", trust_env=False)
        assert response.status_code == 401


def test_holders(store, http):
    store.put("a/x", np.ones(3))
    code = "t = tl.connect(sys.argv[1]).get('a/x'); print(flush=True); input()"
    with python(code, store.path, "long" * 1000) as holder:
        holder.stdout.readline()
        found = msgspec.json.decode(http.get("/v1/holders/a/x").content, type=schemas.Holders)
        holder.communicate("\n")
    assert found.held and [one.pid for one in found.holders] == [holder.pid]
    assert "tl.connect" in found.holders[0].command and len(found.holders[0].command) < 400
    assert http.get("/v1/holders/a/x").json().items() >= {"held": False, "holders": []}.items()


def test_the_pages_files_are_open_and_nothing_else_is(shared_service):
    with shared_service.http(headers={}) as anyone:
        page = anyone.get("/")
        policy = page.headers["content-security-policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy
        assert page.headers["referrer-policy"] == "no-referrer"
        links = re.findall(r'(?:src|href)="([^"]+)"', page.text)
        assert links and all(anyone.get(f"/{link}").status_code == 200 for link in links)
        for path in ("nope.js", "..%2Fpage.py", "%2e%2e/v1/stats", "%00"):
            assert anyone.get(f"/console/{path}").status_code == 404
        paths = anyone.get("/openapi.json").json()["paths"]
    assert {"/v1/preview/{name}", "/v1/holders/{name}"} <= paths.keys()
    assert not [path for path in paths if path == "/" or "console" in path]


@pytest.mark.parametrize(
    "dtype", ["float16", "bfloat16", "float32", "float64", "int8", "int64", "bool", "complex64"]
)
def test_figures_of_many_blocks_match_numpy(dtype):
    array = np.random.default_rng(0).normal(40, 9, (700, 601)).round()
    array = (array > 45 if dtype == "bool" else array).astype(numpy_dtype(dtype))
    if is_float := array.dtype.kind not in "biu":
        array[3, 4], array[690, 600], array[5, 8] = np.nan, np.inf, np.nan
    for view in (array, array.T, array[::-1, ::2]):
        found = sampled(view, 8)["statistics"]
        finite = np.abs(view) if dtype == "complex64" else view.astype(float)
        finite = finite[np.isfinite(finite)].astype(float)
        assert (found["nan"], found["infinite"]) == (2 * is_float, is_float)
        assert (found["min"], found["max"]) == (finite.min(), finite.max())
        assert (found["mean"], found["std"]) == pytest.approx((finite.mean(), finite.std()), 1e-12)
        assert sum(found["histogram"]) == finite.size and not found["sampled"]


@given(
    arrays.arrays(st.sampled_from(["f4", "i8"]), arrays.array_shapes(max_dims=2, max_side=14)),
    st.integers(1, 3),
    st.sampled_from([3, 16, 1000]),
    st.booleans(),
)
def test_the_envelope_bounds_every_element_exactly(array, side, block, transposed):
    array = array.T if transposed else array
    with mock.patch.object(figures, "BLOCK", block):
        picture = sampled(array, side)["picture"]
    plane, envelope = np.atleast_2d(array.squeeze()), picture["envelope"]
    assert (envelope is None) == (len(picture["values"]) == array.size)
    bands = np.split(plane, picture["rows"][1:])
    cells = [cell for band in bands for cell in np.split(band, picture["columns"][1:], 1)]
    for at, cell in enumerate(cells if envelope else ()):
        finite = cell[np.isfinite(cell)].tolist()
        assert envelope["low"][at] == min(finite, default="NaN")
        assert envelope["high"][at] == max(finite, default="NaN")
        assert (at in envelope["not_finite"]) == (len(finite) < cell.size)


@pytest.mark.parametrize("axis", [0, 2], ids=["channels first", "channels last"])
def test_an_images_envelope_covers_every_channel(axis):
    image = np.random.default_rng(0).random((12, 20, 3))
    image[4, 6, 2] = np.nan
    envelope = sampled(np.moveaxis(image, 2, axis).copy(), 4)["picture"]["envelope"]
    cells = image.reshape(4, 3, 4, 15)
    assert envelope["low"] == np.nanmin(cells, (1, 3)).ravel().tolist()
    assert envelope["high"] == np.nanmax(cells, (1, 3)).ravel().tolist()
    assert envelope["not_finite"] == [5]


def test_exact_figures_by_default_and_a_sample_on_request(store, http):
    array = np.zeros(MIB, "f4")
    array[777], array[999] = np.nan, 5
    store.put("x", array)
    found = preview(http, "x")["statistics"]
    assert (found["sampled"], found["count"], found["nan"], found["max"]) == (False, MIB, 1, 5)
    found = preview(http, "x", exact=False)
    assert found["statistics"]["sampled"] and found["picture"]["envelope"]["sampled"]
    store.link("vast", store.get("x").broadcast_to((MIB, MIB)))
    assert preview(http, "vast")["statistics"]["sampled"]
    assert "take a slice" in http.get("/v1/preview/vast?exact=true").json()["detail"]


def inspection(http, **query):
    response = http.get("/v1/inspections/x", params=query)
    return msgspec.json.decode(response.raise_for_status().content, type=schemas.Inspection)


@pytest.mark.parametrize("others", [0, 400], ids=["on the loop", "in a helper"])
def test_an_inspection(store, http, others):
    store.put("x", {"null": np.ones((3, 4)), "p": tl.pickled({1}), "n": [None] * others})
    found = inspection(http, slice="1:")
    assert (found.member, found.is_table, found.fault) == ("null", False, None)
    assert found.view.shape == found.preview.shape == (2, 4)
    assert msgspec.json.encode(found.whole) == http.get("/v1/tensors/x").content
    found = inspection(http, slice="7", known=found.whole.handle)
    assert (found.whole, found.preview, found.view.shape) == (None, None, (3, 4))
    assert "out of bounds" in found.fault and "nope" in inspection(http, member="nope").fault
    assert inspection(http, member="p").view.kind == "pickled"
    store.put("x", {"a": np.arange(9), "b": np.ones((9, 2))})
    found = inspection(http, slice="4:", rows=2)
    assert (found.is_table, found.view, found.preview.grid.rows) == (True, None, [4, 5])


KEYS = st.sampled_from(["a", "a.a", "0", 0, "a.0", "", ".", '["a","a"]'])
TREES = st.recursive(
    st.none(),
    lambda inner: st.dictionaries(KEYS, inner, max_size=3) | st.lists(inner, max_size=2),
    max_leaves=8,
)


def test_each_member_has_a_name_that_opens_it_alone(store, http):
    @settings(max_examples=40)
    @given(st.dictionaries(KEYS, TREES, min_size=1))
    @example({"a.a": None, "a": {"a": None, "0": None, 0: None}, '["a","a"]': None})
    @example({"a.a": {"0": None}, "a": {"a": None}})
    def check(tree):
        numbers = itertools.count()

        def filled(node):
            if isinstance(node, dict):
                return {key: filled(each) for key, each in node.items()}
            return np.array(next(numbers)) if node is None else list(map(filled, node))

        store.put("x", filled(tree) | {"last": filled(None)})
        members = http.get("/v1/tensors/x").json()["members"]
        for at, member in enumerate(members):
            assert preview(http, "x", member=member["name"])["picture"]["values"] == [at]
        assert members[-1]["name"] == "last" and len(members) == next(numbers)

    check()
