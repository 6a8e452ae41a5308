"""Pickled objects, without the frameworks."""

import copy
import pickle
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support import MIB, address, comparable, is_in_store, pattern, run_python

import tensorlib as tl

ARRAYS = [
    pattern(2 * MIB),
    np.arange(12.0).reshape(3, 4).T,
    np.arange(12)[::-2],
    np.arange(4).astype("M8[s]"),
    np.ones(3, ml_dtypes.bfloat16),
    np.array(7),
]


def test_arrays_of_any_kind_are_views_of_the_store(store):
    found, empty, names = store.share(tl.pickled((ARRAYS, np.zeros((0, 2)), {"a"}))).unpickle()
    assert (comparable(found), empty.shape, names) == (comparable(ARRAYS), (0, 2), {"a"})
    assert all(is_in_store(address(array), store) for array in found)


def test_a_write_to_one_result_reaches_no_other(store):
    store.put("p", tl.pickled(array := np.zeros(3)))
    for pickled in (store.get("p"), tl.pickled(array)):
        first = pickled.unpickle()
        first += 1
        others = pickled, store.share(pickled), copy.deepcopy(pickled), store.get("p")
        assert [other.unpickle().sum() for other in others] == [0] * 4
    read_only = tl.connect(store.path, copy_on_write=False).get("p").unpickle()
    assert not read_only.flags.writeable


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_nothing_is_unpickled_until_the_reader_asks(store, tmp_path):
    store.put("d", {"p": tl.pickled(Touch(tmp_path / "ran")), "x": np.zeros(1)})
    bundle = store.get("d")
    (queue := store.queue("q")).put(bundle["p"])
    forms = bundle.numpy()["p"], copy.deepcopy(bundle)["p"], queue.get(kind=tl.Pickled)
    assert "test_pickled.Touch" in repr(pickle.loads(pickle.dumps(forms)))
    assert store.info("d").members == ["p", "x"]
    assert not (tmp_path / "ran").exists()
    forms[2].unpickle()
    assert (tmp_path / "ran").exists()


def test_stored_values_inside_an_object_are_stored_with_it(store):
    store.put("d", {"t": np.arange(4), "c": tl.column(["a", "b"]), "p": tl.pickled({5})})
    store.put("p", tl.pickled([store.get("d"), store.get("d")["t"][::2]]))
    store.delete("d")
    code = """
        bundle, view = tl.connect(sys.argv[1]).get("p").unpickle()
        print(bundle["c"].tolist(), bundle["p"].unpickle(), view.tolist())
    """
    assert run_python(code, store.path) == "['a', 'b'] {5} [0, 2]"


def test_it_follows_its_name_and_outlives_its_store(serve):
    service = serve()
    store = service.connect()
    store.put("p", tl.pickled(np.arange(2)))
    old = store.get("p")
    store.put("p", tl.pickled("new"))
    assert (old.latest().unpickle(), tl.attach(old.handle).unpickle().tolist()) == ("new", [0, 1])
    service.close()
    assert old.unpickle().tolist() == [0, 1]


def test_refusals_name_the_remedy(store):
    with pytest.raises(tl.UnsupportedType, match=r"cannot be pickled.*lock"):
        tl.pickled({"lock": threading.Lock()})
    with pytest.raises(tl.UnsupportedType, match=r"tl\.pickled"):
        store.put("p", object())
    with pytest.raises(tl.UnsupportedType, match="is a Pickled, not a Tensor"):
        store.share(tl.pickled(1), kind=tl.Tensor)
