"""Typed nodes, against the value that the manifest was made from."""

import os

import numpy as np
import pytest

import tensorlib as tl
from tensorlib._core import fill, nodes
from tensorlib._core.handle import Place
from tensorlib._core.manifest import decode_manifest
from tensorlib._core.payload import Stream
from tensorlib._core.selection import choose
from tensorlib._ingest import plan

TIED = np.zeros((2, 3), "f4")
VALUE = {"a": {"b": np.zeros(5, "u1"), "c": None}, "a.b": TIED, 7: [2**70, {"x.y": TIED}], "e": {}}


def manifest_of(value):
    payload = plan(value)
    return decode_manifest(payload.manifest, payload.data_size)


def test_a_walk_gives_each_leaf_with_its_kind():
    root = nodes.root(manifest_of(VALUE))
    found = {
        node.path: node.layout.shape if isinstance(node, nodes.TensorNode) else node.value
        for node in root.walk()
    }
    assert list(found.items()) == [
        (("a", "b"), (5,)),
        (("a", "c"), None),
        (("a.b",), (2, 3)),
        ((7, 0), 2**70),
        ((7, 1, "x.y"), (2, 3)),
    ]
    assert (root.nbytes, root.find("a").nbytes) == (5 + TIED.nbytes, 5)
    assert [nodes.has_at_most(root.manifest, most) for most in (9, 10)] == [False, True]
    assert root.find("a.b").paths() == [("a.b",), (7, 1, "x.y")]


@pytest.mark.parametrize(
    ("member", "path"),
    [("a.b", ("a.b",)), ("a", ("a",)), ("7.1.x.y", (7, 1, "x.y")), ("7.1", (7, 1)), ("e", ("e",))],
)
def test_a_selected_member_is_found_again_from_its_place(member, path):
    manifest = manifest_of(VALUE)
    node = choose(manifest, "name", member, None, None, "member=").node
    assert node.path == path
    assert nodes.locate(manifest, node.place).raw == node.raw


@pytest.mark.parametrize("member", ["", "b", "a.c", "a.b.0", "7", "7.0", "7.2", "7.-1", "7.1.x"])
def test_only_tensors_and_dicts_can_be_selected(member):
    with pytest.raises(tl.NotFound, match="no tensor or dict"):
        choose(manifest_of(VALUE), "name", member, None, None, "member=")


@pytest.mark.parametrize(
    "place", [Place((7, -1)), Place((7, "1")), Place(("a", "c")), Place((7,)), Place((), 2)]
)
def test_a_place_that_names_nothing(place):
    with pytest.raises(tl.NotFound):
        nodes.locate(manifest_of(VALUE), place)


def test_filling_reports_every_byte_once():
    rows = Stream(TIED.dtype, (4, 3), lambda: iter([TIED, TIED]))
    payload = plan({"plain": TIED, "strided": np.ones(1 << 21)[::2], "stream": rows})
    fd, size, counts = os.memfd_create("object"), payload.data_size + 4096, []
    with open(fd, "wb") as file:
        file.truncate(size)
        fill.fill(fd, payload, 0, size, False, counts.append)
    assert sum(counts) == 3 * TIED.nbytes + (8 << 20)
