"""NumPy indexes a tensor, and its layout is worked out afterwards. The two must agree."""

import pickle
import random
from functools import reduce
from operator import getitem

import numpy as np

import tensorlib as tl

VALUES = np.arange(120, dtype="i4").reshape(2, 3, 4, 5)
ODD = [2**62, 2**63 - 1, -(2**63), 2**70, np.uint64(2**64 - 1), np.int8(-1), True, 1.0, np.array(1)]


def any_index(rng):
    def number():
        return rng.choice(ODD) if rng.random() < 0.1 else rng.randint(-3, 3)

    def part():
        ends = (number() if rng.random() < 0.4 else None for _ in range(3))
        return rng.choices([number(), slice(*ends), None, ...], [3, 5, 1, 1])[0]

    return part() if rng.random() < 0.4 else tuple(part() for _ in range(rng.randint(0, 3)))


def outcome(start, indexes):
    try:
        return reduce(getitem, indexes, start)
    except (IndexError, TypeError, ValueError) as error:
        return type(error), str(error)


def test_a_view_its_layout_its_handle_and_its_pickle_have_the_same_elements(store):
    store.put("rows", VALUES)
    store.put("bundle", {"first": np.ones(3), "columns": np.asfortranarray(VALUES)})
    store.link("link", store.get("rows")[::-1, :, ::2])
    rows = store.get("rows")
    roots = [
        (rows, VALUES),
        (store.get("bundle")["columns"], VALUES),
        (store.get("link"), VALUES[::-1, :, ::2]),
        (tl.attach(rows[:, ::-1, 1:].handle), VALUES[:, ::-1, 1:]),
        (rows[0, 0].broadcast_to((3, 4, 5)), np.broadcast_to(VALUES[0, 0], (3, 4, 5))),
    ]
    rng, views = random.Random(0), 0
    for _ in range(2000):
        tensor, array = rng.choice(roots)
        indexes = [any_index(rng) for _ in range(rng.randint(1, 3))]
        view, layout = outcome(tensor, indexes), outcome(tensor.layout, indexes)
        assert (view.layout if isinstance(view, tl.Tensor) else view) == layout, indexes
        if isinstance(view, tl.Tensor):
            views += 1
            expected = reduce(lambda each, index: np.asarray(each[index]), indexes, array)
            for found in (view, tl.attach(str(view.handle)), pickle.loads(pickle.dumps(view))):
                assert np.array_equal(found.numpy(), expected), indexes
    assert views > 500


def test_views_that_were_never_laid_out_follow_a_seal(store):
    draft = store.create("a", {"first": (3, "u1"), "x": (VALUES.shape, "i4")})
    draft.tensor["x"][...] = VALUES
    indexes = [1, np.s_[::-1, 1:, ::2], (1, 2, 3, 4)]
    views = [draft.tensor["x"][index] for index in indexes]
    assert all(view.writable for view in views)
    draft.seal({"note": "x" * 2000})  # which moves the start of the data
    for view, index in zip(views, indexes, strict=True):
        assert not view.writable
        assert view.tolist() == tl.attach(view.handle).tolist() == VALUES[index].tolist()


def test_a_shape_that_numpy_cannot_have_is_still_indexed():
    assert tl.from_dlpack(np.zeros(0)).reshape(0, 2**62)[:, 0].numpy().shape == (0,)
