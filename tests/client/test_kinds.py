"""The kind that a caller expects is checked, and errors show under their public names."""

import asyncio
import pickle
import traceback
import typing

import numpy as np
import pytest
from support import comparable

import tensorlib as tl

VALUES = {
    tl.Tensor: np.arange(3),
    tl.Bundle: {"w": np.arange(3)},
    tl.Column: tl.column(["a", None]),
    tl.Pickled: tl.pickled({1}),
}
PACKED = [VALUES[tl.Column], tl.column(np.array([1, 2], "M8[s]")), VALUES[tl.Pickled]]
CALLS = {
    "get": lambda store, value, kind: store.get(store.put("x", value).name, kind=kind),
    "get_async": lambda store, value, kind: asyncio.run(
        store.get_async(store.put("x", value).name, kind=kind)
    ),
    "attach": lambda store, value, kind: tl.attach(store.put("x", value), kind=kind),
    "Store.attach": lambda store, value, kind: store.attach(store.put("x", value), kind=kind),
    "share": lambda store, value, kind: store.share(value, kind=kind),
    "get_or_put": lambda store, value, kind: store.get_or_put("x", lambda: value, kind=kind),
    "get_or_put, by handle": lambda store, value, kind: store.get_or_put(
        "x", lambda: store.put("x", value), kind=kind
    ),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(("kind", "other"), list(zip(VALUES, reversed(VALUES), strict=True)))
def test_the_kind_is_checked(store, call, kind, other):
    for _ in range(2):  # get_or_put first loads the name, and then finds it
        with pytest.raises(tl.UnsupportedType, match=f"a {kind.__name__}, not a {other.__name__}"):
            CALLS[call](store, VALUES[kind], other)
        value = CALLS[call](store, VALUES[kind], kind)
        assert type(value) is kind and isinstance(value, tl.Value)
    with pytest.raises(tl.InvalidInput, match="kind must be"):
        CALLS[call](store, VALUES[kind], np.ndarray)


@pytest.mark.parametrize("kind", [tl.Bundle, np.ndarray])
def test_a_loaded_value_of_another_kind_is_not_stored(store, kind):
    with pytest.raises(tl.TensorlibError, match="kind"):
        store.get_or_put("x", lambda: np.ones(1), kind=kind)
    assert "x" not in store


def test_the_annotations_of_public_classes_resolve():
    classes = [item for name in tl.__all__ if isinstance(item := getattr(tl, name), type)]
    hints = {each: typing.get_type_hints(each) for each in classes}
    assert hints[tl.Tensor]["_known"] == tl.Layout | None


@pytest.mark.parametrize("value", PACKED, ids=lambda value: value.type)
def test_columns_and_pickled_objects_go_wherever_a_tensor_does(store, value):
    with store.watch() as events:
        handle = store.put("x", value, metadata={"n": 1}, ttl=600, evictable=True)
        assert next(events).version == handle.version
    held, queue = store.get("x"), store.queue("kinds")
    queue.put(value)
    queue.put({"in": [held]})
    found = [queue.get(), queue.get()["in"][0], tl.attach(str(handle)), held.latest()]
    found += pickle.loads(pickle.dumps([held, value, store.share(value)]))
    assert comparable(found) == comparable([value] * 7)
    info = store.info("x")
    assert (info.dtype, info.held) == (f"{type(value).__name__.lower()}<{value.type}>", True)
    assert (held.name, held.metadata, held.handle) == ("x", {"n": 1}, handle)
    store.put("x", np.arange(2))
    assert held.latest().tolist() == [0, 1] and comparable(held) == comparable(value)


@pytest.mark.parametrize("value", PACKED, ids=lambda value: value.type)
def test_only_the_tensors_of_an_object_can_be_written(store, value):
    for call in (
        lambda: store.put("x", value, mutable=True),
        lambda: store.share(value, mutable=True),
        lambda: store.get_or_put("x", lambda: value, mutable=True, writable=True),
    ):
        with pytest.raises(tl.UnsupportedType, match="only tensors can be written"):
            call()
    store.put("x", {"n": np.zeros(2), "value": value}, mutable=True)
    bundle = store.get("x", writable=True)
    bundle["n"][0] = 1
    assert comparable(store.get("x")) == comparable({"n": np.array([1.0, 0]), "value": value})
    if isinstance(value, tl.Column) and value.type != "large_string":
        assert not bundle["value"].numpy().flags.writeable


def test_a_draft_is_a_tensor(store):
    for dtype in ("U3", "M8[s]", "i4,f4"):
        with pytest.raises(tl.UnsupportedType, match=r"not supported as tensors; .*put.*Column"):
            store.create("x", 3, dtype)


def test_an_item_of_another_kind_stays_at_the_head(store):
    queue = store.queue("mixed")
    queue.put({"w": [1]})
    queue.put([2])
    with pytest.raises(tl.UnsupportedType, match="is a Bundle, not a Tensor; it stays in the"):
        queue.get(kind=tl.Tensor)
    with pytest.raises(tl.InvalidInput, match="kind must be"):
        queue.get(kind="bundle")
    assert list(queue.get(kind=tl.Bundle)) == ["w"]
    assert (queue.get(kind=tl.Tensor).tolist(), queue.qsize()) == ([2], 0)


def test_tracebacks_and_reprs_give_the_public_path(store):
    for call in (store.get, store.delete):  # raised by the client, and by the service
        with pytest.raises(tl.NotFound) as caught:
            call("absent")
        assert traceback.format_exception_only(caught.value)[0].startswith("tensorlib.NotFound: ")
    with store.watch() as watch:
        assert repr(watch).startswith("<tensorlib.Watch ")
