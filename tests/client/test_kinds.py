"""The kind that a caller expects is checked, and errors show under their public names."""

import asyncio
import traceback
import typing

import numpy as np
import pytest

import tensorlib as tl

VALUES = {tl.Tensor: np.arange(3), tl.Bundle: {"w": np.arange(3)}}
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
@pytest.mark.parametrize(("kind", "other"), [(tl.Tensor, tl.Bundle), (tl.Bundle, tl.Tensor)])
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
    assert hints[tl.Tensor]["_layout"] is tl.Layout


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
