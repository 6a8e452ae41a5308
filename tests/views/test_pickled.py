"""Pickled objects, without the frameworks."""

import copy
import ctypes
import io
import multiprocessing
import pickle
import sys
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest
from support import KIB, MIB, address, comparable, is_in_store, pattern, run_python

import tensorlib as tl

ARRAYS = [
    pattern(2 * MIB),
    np.arange(12.0).reshape(3, 4).T,
    np.arange(12)[::-2],
    np.arange(4).astype("M8[s]"),
    np.ones(3, ml_dtypes.bfloat16),
    np.array(7),
    np.arange(3, dtype=">i4"),
    np.array(["a", "bc"]),
    np.array([(1, 2.5)], "i1,f8"),
]


def test_arrays_of_any_kind_are_views_of_the_store(store):
    found, empty, names = store.share(tl.pickled((ARRAYS, np.zeros((0, 2)), {"a"}))).unpickle()
    assert (comparable(found), empty.shape, names) == (comparable(ARRAYS), (0, 2), {"a"})
    assert all(is_in_store(address(array), store) for array in found)


class Subclass(np.ndarray):
    pass


class WithUnit(np.ndarray):
    def __reduce__(self):
        return with_unit, (np.asarray(self), self.unit)


def with_unit(array, unit):
    result = array.view(WithUnit)
    result.unit = unit
    return result


def test_subclasses_of_arrays_keep_their_class_and_their_own_pickling(store, tmp_path):
    np.save(tmp_path / "a.npy", array := np.arange(6).reshape(2, 3))
    shared = [
        array.T.view(Subclass),
        np.rec.fromarrays(array, names="a,b"),
        with_unit(array, "m"),
        np.load(tmp_path / "a.npy", "r"),
    ]
    copied = [np.ma.masked_less(array, 2), np.array([{1}, None])]
    found = store.share(tl.pickled(shared + copied)).unpickle()
    assert [each.tolist() for each in found] == [each.tolist() for each in shared + copied]
    assert list(map(type, found[:4])) == [Subclass, np.recarray, WithUnit, np.ndarray]
    assert [is_in_store(address(each), store) for each in found] == [True] * 4 + [False] * 2
    assert found[2].unit == "m" and not found[3].flags.writeable


def test_an_array_is_stored_once_and_a_view_without_its_base(store):
    large = pattern(4 * MIB)
    assert tl.pickled([large[5:9], large[::MIB]]).nbytes < KIB
    stored = store.share(tl.pickled([large, {"again": large}]))
    first, rest = stored.unpickle()
    assert rest["again"] is first and stored.nbytes < 4 * MIB + KIB


def test_large_bytes_come_back_as_a_copy(store):
    value = [pattern(2 * MIB).tobytes(), bytearray(pattern(2 * MIB, 1)), "é" * MIB]
    found = store.share(tl.pickled(value)).unpickle()
    assert found == value and list(map(type, found)) == [bytes, bytearray, str]


def test_arrow_tables_are_shared_and_their_chunks_repeat_nothing(store):
    numbers = np.arange(50_000)
    words = pa.array(map(str, numbers), mask=numbers % 7 == 0, size=len(numbers))
    kinds = pa.DictionaryArray.from_arrays(numbers[::-1].copy(), words.fill_null(""))
    lists = pa.ListArray.from_arrays(np.arange(50_001, dtype="i4"), numbers)
    whole = pa.table({"n": numbers, "w": words, "k": kinds, "l": lists}, metadata={"by": "me"})
    for table in (whole, pa.Table.from_batches(whole.to_batches(500)), whole.slice(9, 40_000)):
        stored = store.share(tl.pickled(table))
        found = stored.unpickle()
        assert found.equals(table, check_metadata=True) and stored.nbytes < 1.5 * whole.nbytes
        buffers = [each for column in found for each in column.chunk(0).buffers() if each]
        assert all(is_in_store(buffer.address, store) for buffer in buffers)
    assert tl.pickled(whole.select(["n", "w", "l"]).slice(100, 3)).nbytes < 2 * KIB


def test_it_is_shared_from_a_bundle_a_queue_and_a_read_only_mapping(store):
    value = tl.pickled({"x": pattern(2 * MIB)})
    store.put("d", {"inner": [value, value]})
    queue = store.queue("objects")
    queue.put({"p": value})
    with tl.connect(store.path, copy_on_write=False) as strict:
        sent = pickle.loads(pickle.dumps(strict.get("d")["inner"][0]))
        found = [
            each.unpickle()["x"] for each in (store.get("d")["inner"][1], queue.get()["p"], sent)
        ]
    store.delete("d")
    store.put("other", pattern(2 * MIB, 1))  # which would reuse a file that nothing held
    assert comparable(found) == comparable([pattern(2 * MIB)] * 3)
    assert all(is_in_store(address(array), store) for array in found)
    assert [array.flags.writeable for array in found] == [True, True, False]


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


@pytest.mark.parametrize(
    "media_type", ["application/octet-stream", "application/x-npy", "application/zip", ""]
)
def test_an_upload_cannot_make_one(store, http, tmp_path, media_type):
    store.put("p", tl.pickled(value := Touch(tmp_path / "ran")))
    np.save(npy := io.BytesIO(), np.array([value]))
    np.savez(npz := io.BytesIO(), x=np.array([value]))
    object_file = Path(store.path, "objects", store.get("p").handle.id).read_bytes()
    for body in (pickle.dumps(value), npy.getvalue(), npz.getvalue(), object_file):
        reply = http.put("/v1/tensors/up", content=body, headers={"Content-Type": media_type})
        assert reply.is_client_error, reply.text
    assert store.list() == ["p"] and not (tmp_path / "ran").exists()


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
    for part in (threading.Lock(), multiprocessing.Lock(), ctypes.c_void_p(1), lambda: 0):
        with pytest.raises(tl.UnsupportedType, match=r"dict cannot be pickled: .*leave that part"):
            tl.pickled({"part": part})
    with pytest.raises(tl.UnsupportedType, match=r"tl\.pickled"):
        store.put("p", object())
    with pytest.raises(tl.UnsupportedType, match="is a Pickled, not a Tensor"):
        store.share(tl.pickled(1), kind=tl.Tensor)


def test_a_class_that_the_reader_lacks_is_explained(store, monkeypatch):
    stored = store.share(tl.pickled(np.zeros(1).view(Subclass)))
    monkeypatch.delattr(sys.modules[__name__], "Subclass")
    with pytest.raises(AttributeError, match="must be able to import each of its classes"):
        stored.unpickle()
