"""Nested dicts of tensors as one object."""

import enum
import gc
import os
import pickle
import tracemalloc
from collections import OrderedDict

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support import KIB, MIB, address, comparable, pattern, python

import tensorlib as tl
from tensorlib._core.mapping import Mapping

keys = st.text(max_size=4) | st.integers(-3, 3)
tensors = arrays.arrays(
    st.sampled_from(["?", "u1", "i2", "f4", "c16"]), arrays.array_shapes(min_dims=0, min_side=0)
)
plain = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)
nodes = st.recursive(
    tensors | tensors.map(np.transpose) | plain,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=100)
@given(value=st.dictionaries(keys, nodes, max_size=4))
def test_any_nested_value_comes_back_as_it_was(store, value):
    store.put("b", value)
    bundle = store.get("b")
    for found in (bundle, bundle.numpy(), bundle.numpy(copy=True), store.share(bundle)):
        assert comparable(found) == comparable(value)
    assert comparable(pickle.loads(pickle.dumps(bundle))) == comparable(value)


def test_a_bundle_is_one_file_and_one_mapping(serve):
    service = serve()
    store = service.connect()
    value = OrderedDict((f"layer.{i}", pattern(i + 1, i)) for i in reversed(range(2000)))
    store.put("b", value)
    assert len(os.listdir(f"{service.path}/objects")) == 1
    gc.collect()
    before = set(Mapping.live)
    bundle = store.get("b")
    found = bundle.numpy()
    assert len(Mapping.live - before) == 1
    assert comparable(found) == comparable(value)
    assert all(address(a) % 64 == 0 and not a.flags.writeable for a in found.values())
    assert len(pickle.dumps(bundle)) < KIB


def test_tied_tensors_are_stored_once_and_stay_tied(store):
    weight = pattern(MIB).view(ml_dtypes.bfloat16).reshape(512, -1)
    value = {"in": weight, "out": [weight[:]], "turned": weight.T, "twin": weight.copy()}
    for bundle in (store.share(value), store.share(store.share(value))):
        found = bundle.numpy()
        assert bundle.nbytes == 2 * MIB
        assert address(found["in"]) == address(found["out"][0]) == address(found["turned"])
        assert address(found["twin"]) != address(found["in"])
        assert comparable(found) == comparable(value)
    copied = bundle.numpy(copy=True)
    assert copied["in"] is copied["out"][0] and copied["in"].flags.writeable


def test_views_that_only_start_at_one_address_are_not_tied(store):
    base = np.arange(16).reshape(4, 4)
    value = {"a": base, "b": base[:2], "c": base[:, :2], "d": base.view("f8"), "e": base[::2]}
    assert comparable(store.share(value)) == comparable(value)


def test_it_is_a_read_only_mapping(store):
    store.put("b", {"z": np.ones(3), "inner": {"w": np.ones(2), 1: None}}, metadata={"k": 1})
    bundle = store.get("b")
    inner = bundle["inner"]
    assert (len(bundle), "z" in bundle, "w" in bundle, bundle.get("w")) == (2, True, False, None)
    assert (inner.name, inner.version, inner.metadata) == ("b", bundle.version, {"k": 1})
    assert (bundle.nbytes, inner.nbytes) == (40, 16)
    assert repr(inner) == f"Bundle('b', version={bundle.version}, keys=['w', 1], 16 B)"
    assert store.info("b").members == ["z", "inner.w"]
    assert list(tl.attach(str(inner.handle))) == ["w", 1]
    with pytest.raises(tl.NotFound, match=r"no member 'y'.*'z'"):
        bundle["y"]
    with pytest.raises(TypeError):
        bundle["z"] = 1
    with pytest.raises(tl.UnsupportedType):
        tl.Bundle({})


def test_a_key_that_only_equals_the_stored_one_names_the_same_member(store):
    store.put("b", {"inner": {"w": np.ones(2)}, 1: {"v": np.ones(2)}, "text": tl.column(["a"])})
    label = enum.Enum("Label", {"INNER": "inner"}, type=str).INNER
    others = [np.str_("inner"), label, np.str_("text"), np.int64(1), True, 1.0]
    for other, key in zip(others, ["inner", "inner", "text", 1, 1, 1], strict=True):
        bundle, expected = store.get("b"), str(store.get("b")[key].handle)
        assert str(bundle[other].handle) == str(bundle[key].handle) == expected


def test_a_pass_over_many_members_does_not_keep_them_all(store):
    store.put("samples", {i: {"x": np.full(2, i)} for i in range(5000)})
    samples = store.get("samples")
    tracemalloc.start()
    try:
        assert all(samples[i]["x"].tolist() == [i, i] for i in samples)
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert kept < 2 * MIB  # all of them would take nearly 4


def test_a_mutable_bundle_is_writable_for_those_who_ask(store):
    store.put("b", {"counts": np.zeros(2, int)}, mutable=True)
    reader = store.get("b")
    store.get("b", writable=True).numpy()["counts"][1] = 5
    assert reader["counts"].tolist() == [0, 5] and not reader["counts"].writable


def test_a_bad_member_is_named_and_the_old_version_stays(store):
    version = store.put("b", {"a": np.ones(1)}).version
    cycle = {}
    cycle["self"] = cycle
    for value, reason in [
        ({"a": [np.ones(1), {"b": object()}]}, r"'a\.1\.b'.*tl.pickled"),
        ({"a": np.array([["text", 1]], object)}, "'a'.*object"),
        ({"a": {1, 2}}, "'a'.*set"),
        ({(1, 2): np.ones(1)}, "keys must be"),
        (cycle, "contains itself"),
    ]:
        with pytest.raises(tl.TensorlibError, match=reason):
            store.put("b", value)
    assert store.get("b").version == version


def test_a_list_on_its_own_is_one_array_and_loses_nothing(store):
    assert store.share([np.arange(2), (2, 3)]).tolist() == [[0, 1], [2, 3]]
    cycle = []
    cycle.append(cycle)
    for value, reason in [
        ([(2**53 + 1, 0.5)], "rounded"),
        ([(np.ma.array([1], mask=[True]),)], "mask"),
        ([[1], [2, 3]], "put them in a dict"),
        (cycle, "cannot make one array"),
    ]:
        with pytest.raises(tl.TensorlibError, match=reason):
            store.share(value)


def test_readers_never_see_members_of_two_versions(store):
    writer = """
        store = tl.connect(sys.argv[1])
        for i in range(1, 301):
            store.put("b", {"step": i, "parts": [np.full(20_000, i) for _ in range(4)]})
    """
    with python(writer, store.path) as process:
        bundle = store.get("b", timeout=60)
        while True:
            finished = process.poll() is not None
            bundle = bundle.latest()
            assert all((part.numpy() == bundle["step"]).all() for part in bundle["parts"])
            if finished:
                break
    assert bundle["step"] == 300


def test_a_bundle_compares_as_a_dict_of_arrays_and_is_no_array(store):
    bundle = store.share({"step": np.int64(7), "inner": {"w": np.ones(2)}})
    assert bundle == bundle and store.share({"step": np.int64(7)}) == {"step": 7} != bundle
    with pytest.raises(ValueError, match="ambiguous"):
        _ = bundle == store.attach(bundle.handle)
    with pytest.raises(tl.UnsupportedType, match="not one array"):
        np.asarray(bundle)


def test_a_member_can_change_in_place_but_not_be_replaced(store):
    bundle = store.share({"a": np.arange(2), "b": np.arange(2)}, mutable=True)
    bundle["a"] += 1
    for value in (bundle["b"], bundle["a"][::-1], np.ones(2)):
        with pytest.raises(tl.UnsupportedType, match="cannot be replaced"):
            bundle["a"] = value
    assert bundle["a"].tolist() == [1, 2]
