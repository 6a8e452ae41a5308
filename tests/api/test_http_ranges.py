"""Range and If-Range, against RFC 9110. The whole reply is the oracle for its parts."""

import io
import shutil
import subprocess
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices
from support import MIB, pattern, unavailable
from test_http import npy, problem

from tensorlib._formats.structure import Encoded
from tensorlib_service.api.gathering import Taken
from tensorlib_service.api.ranges import cut

GRID = np.arange(300 * 70, dtype="f8").reshape(300, 70)
WIDE = pattern(3 * MIB).reshape(6, -1)
BUNDLE = {"x": GRID, "in": {"y": np.arange(300).astype(ml_dtypes.bfloat16)}, "z": GRID.T.copy().T}
REPLIES = {
    "compact": (GRID, "format=raw"),
    "strided": (GRID, "slice=::-2,1::3"),
    "column-major": (GRID.T, ""),
    "rows": (GRID, "take=299,0,7,7,-5&slice=:,::2"),
    "sparse rows": (WIDE.reshape(-1, 4, 8), "take=90000,3,50000,3&slice=::-1,1:"),
    "large rows": (WIDE, "take=5,0,3&format=raw"),
    "bundle": (BUNDLE, ""),
    "rows of a bundle": (BUNDLE, "take=9,2,200&member=z&member=in"),
    "in a helper": ({str(i): GRID[:, i % 70].copy() for i in range(400)}, "slice=::-3"),
    "strings": (GRID.astype("U5"), "slice=::-2"),
}


def joined(segments):
    return b"".join(Encoded(segments, None).chunks)


@given(st.data(), array_shapes(min_dims=0, max_dims=4, min_side=0), st.sampled_from("BHD"))
def test_a_cut_is_a_slice_of_the_bytes(data, shape, dtype):
    whole = np.arange(np.prod(shape, dtype=int)).astype(dtype).reshape(shape[::-1]).T
    view = np.asarray(whole[data.draw(basic_indices(shape, allow_newaxis=True))])
    segments, expected = [b"head", view, b""], b"head" + view.tobytes()
    if view.ndim and len(view):
        rows = np.array(data.draw(st.lists(st.integers(0, len(view) - 1))), int)
        segments, expected = [*segments, Taken.of(view, rows)], expected + view[rows].tobytes()
    start, stop = (data.draw(st.integers(0, len(expected))) for _ in range(2))
    assert joined(cut(segments, start, stop)) == expected[start:stop]


def test_the_bytes_before_a_range_are_never_made():
    endless = np.broadcast_to(np.arange(6, dtype="u1")[::-2], (10**9, 10**8, 3))
    tracemalloc.start()
    for segment in (endless, Taken.of(endless[:, :100], np.arange(100_000))):
        tracemalloc.reset_peak()
        assert joined(cut([segment], segment.nbytes - 4, segment.nbytes)) == bytes([1, 5, 3, 1])
        assert tracemalloc.get_traced_memory()[1] < MIB
    tracemalloc.stop()


@pytest.mark.parametrize("case", REPLIES)
def test_a_range_is_that_part_of_the_whole_reply(http, store, case):
    value, query = REPLIES[case]
    store.put("a", value)
    whole = http.get(f"/v1/data/a?{query}")
    assert (whole.status_code, whole.headers["accept-ranges"]) == (200, "bytes")
    size = len(whole.content)

    @settings(max_examples=8)
    @given(st.integers(0, size - 1), st.integers(0, size))
    def check(first, length):
        headers = {"Range": f"bytes={first}-{first + length}", "If-Range": whole.headers["etag"]}
        part, last = http.get(whole.url, headers=headers), min(first + length, size - 1)
        assert (part.status_code, part.content) == (206, whole.content[first : last + 1])
        assert part.headers["content-range"] == f"bytes {first}-{last}/{size}"

    check()


def test_the_forms_of_a_range(http, store):
    store.put("a", np.arange(10, dtype="u1"))
    store.put("empty", np.zeros(0))

    def get(text, target="a?format=raw", method="GET"):
        return http.request(method, f"/v1/data/{target}", headers={"Range": text})

    tails = {"bytes=7-": 7, "bytes=-3": 7, "Bytes=007-99,": 7, "bytes=-99": 0}
    for text, first in (tails | {"bytes=9-" + "9" * 5000: 9}).items():
        reply = get(text)
        assert (reply.status_code, list(reply.content)) == (206, list(range(first, 10)))
    for text in ("10-", "-0", "5-4", "", "-", "a-b", "1-2-3", "9" * 5000 + "-"):
        reply = get(f"bytes={text}")
        assert "bytes=0-99" in problem(reply, 416)
        assert reply.headers["content-range"] == "bytes */10"
    assert problem(get("bytes=0-", "empty?format=raw"), 416)
    ignored = [get("rows=1-2"), get("bytes=0-1,5-6"), get("bytes=0-1", method="HEAD")]
    assert [(r.status_code, r.headers["content-length"]) for r in ignored] == [(200, "10")] * 3
    assert get("bytes=-5", "empty?format=raw").status_code == 200
    for format in ("json", "npz"):
        reply = get("bytes=0-1", f"a?format={format}")
        assert reply.status_code == 200 and "accept-ranges" not in reply.headers


def test_if_range_matches_only_the_same_immutable_version(http, store):
    def status(name, *tags):
        headers = [("Range", "bytes=1-"), *(("If-Range", tag) for tag in tags)]
        return http.get(f"/v1/data/{name}", headers=headers).status_code

    old, new = (f'"{store.put("a", np.arange(n)).version}"' for n in (3, 4))
    assert status("a", new) == 206
    for tags in ([old], [f"W/{new}"], ["*"], [""], [new, old], ["Sat, 01 Jan 2050 00:00:00 GMT"]):
        assert status("a", *tags) == 200
    changing = f'"{store.put("m", np.arange(3), mutable=True).version}"'
    assert (status("m", changing), status("m")) == (200, 206)
    store.link("view", store.get("m", writable=True)[::-1], mutable=True)
    assert status("view", f'"{store.info("view").version}"') == 200
    assert problem(http.get("/v1/data/a", headers={"Range": "bytes=999-", "If-Match": old}), 412)


def test_curl_resumes_a_download_and_gets_parts_in_parallel(shared_service, store, tmp_path):
    if not shutil.which("curl"):
        unavailable("curl is not installed")
    array = pattern(8 * MIB).view("u4").reshape(1024, -1)
    handle = store.put("a", array)
    url = f"{shared_service.url}/v1/data?handle={handle}&slice=::-1,::2"
    curl = ["curl", "-qfsS", "--noproxy", "*", "--oauth2-bearer", shared_service.token, url]
    expected = npy(array[::-1, ::2])
    (file := tmp_path / "a.npy").write_bytes(expected[:1_234_567])
    subprocess.run([*curl, "-C", "-", "-o", file], check=True)
    assert file.read_bytes() == expected

    spans = [f"{at}-{at + 999_998}" for at in range(0, len(expected), 999_999)]
    parts = [subprocess.Popen([*curl, "-r", span], stdout=subprocess.PIPE) for span in spans]
    found = b"".join(part.communicate()[0] for part in parts)
    assert np.array_equal(np.load(io.BytesIO(found)), array[::-1, ::2])
