"""A link arrives on another node as an ordinary object, with only its own bytes."""

import pickle

import numpy as np
import pytest
from support import KIB, MIB, comparable, pattern
from support.links import variety
from support.peers import altered

import tensorlib as tl


def far(value):
    return altered(value.handle, store="/nowhere")


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize("rows", [50, 5000])
def test_all_of_a_link_and_each_part(there, here, rows, strided):
    there.link("x", variety(there, rows, strided), metadata={"a": 1})
    there.delete("base")
    linked = there.get("x")
    members = [value for value in linked.values() if not isinstance(value, list)]
    tensors = [value for value in members if isinstance(value, tl.Tensor) and value.ndim == 2]
    views = [value[::-2, 3:] for value in tensors] + [linked["stepped"][2:9], linked["rows"][::2]]
    # Views come after their members, whose copies must not be taken for the same layout.
    for value in (*members, *views, linked, *views):
        copy = here.attach(far(value))
        assert comparable(copy) == comparable(value) and copy.metadata == {"a": 1}
        assert comparable(pickle.loads(pickle.dumps(copy))) == comparable(value)

    here.pull(linked.handle.origin, "x")
    pulled = here.get("x")
    assert comparable(pulled) == comparable(linked) and not here.info("x").link
    assert pulled["table"].table().equals(linked["table"].table(), check_metadata=True)
    assert pulled["state"]._metadata == linked["state"]._metadata


def test_the_base_does_not_cross(there, here, relay):
    grid, words = pattern(8 * MIB).reshape(-1, 1024), [f"{i:100}" for i in range(20_000)]
    there.put("base", {"grid": grid, "words": tl.column(words)})
    base = there.get("base")
    there.link("column", base["grid"][:, 7])
    there.link("some", {"grid": base["grid"][:9], "words": base["words"][5:14]})
    relay.reset()
    column = here.attach(far(there.get("column")))
    assert np.array_equal(column, grid[:, 7])
    assert np.array_equal(here.attach(far(there.get("column")[3::2])), grid[3::2, 7])
    some = here.attach(far(there.get("some")))
    assert some["words"] == words[5:14] and np.array_equal(some["grid"], grid[:9])
    assert relay.sent < 100 * KIB

    here.link("near", column[:4])  # a copy is a base like any other
    assert here.info("near").link and here.get("near").tolist() == grid[:4, 7].tolist()
