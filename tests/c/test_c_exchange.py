"""Every dtype and layout passes between C and Python, in each direction and by each route."""

import json
import os

import numpy as np
import pytest
from support import ROOT, comparable, need, pattern, run_python
from support.c import DTYPES, LOSSLESS, C, tensors

import tensorlib as tl
from tensorlib._core.dtype import KINDS, numpy_dtype

LAYOUTS = {
    "row-major": lambda a: a,
    "column-major": np.asfortranarray,
    "permuted": lambda a: a.transpose(1, 2, 0),
    "gaps": lambda a: a[1:, ::2, :-1],
    "backwards": lambda a: a[::-1, :, ::-2],
    "broadcast": lambda a: np.broadcast_to(a[0, :, :1], (2, *a.shape[1:])),
    "0-d": lambda a: a[1, 1, 1, ...],
    "empty": lambda a: a[:, :0],
    "32 axes": lambda a: a.reshape(a.shape + (1,) * 29),
}


def sample(dtype, rows=2):
    raw = pattern(rows * 12 * KINDS[dtype].itemsize, rows)
    return (raw & 1 if dtype == "bool" else raw).view(numpy_dtype(dtype)).reshape(rows, 3, 4)


def values():
    """Small ones, and some that need a file of their own."""
    for dtype in KINDS:
        yield from (view(sample(dtype)) for view in LAYOUTS.values())
    yield from (view(sample("complex128", 1500)) for view in list(LAYOUTS.values())[:5])
    yield {dtype: sample(dtype).T for dtype in KINDS}
    yield {"": sample("int8"), "large.é": sample("complex128", 600)[::-1], "end": sample("bool")}
    yield {f"a manifest too long for a slot {n}": np.array(n) for n in range(400)}
    yield {}


def exchange(driver, path):
    store = tl.connect(path)
    channel = store.channel("exchange", depth=2)
    with C(driver, path) as c, channel.subscribe() as in_python:
        ends = c.channel_open("exchange", 2)
        in_c = c.subscribe(ends, LOSSLESS)
        for number, value in enumerate(values()):
            metadata = {"number": number, "é": [None, 1.5]}
            text, expected = json.dumps(metadata), comparable(value)

            def check(here, there, metadata=metadata, expected=expected, value=value):
                there = c.take(there)
                assert comparable(here) == comparable(there.value) == expected
                assert here.metadata == json.loads(there.metadata) == metadata
                assert there.version == (here.version or 0) and not there.is_writable
                if isinstance(value, np.ndarray) and value.size > 1:
                    assert there.strides == here.layout.strides
                    assert here.numpy().flags.fnc == value.flags.fnc

            handle = store.put("x", value, metadata=metadata)
            check(store.get("x"), c.attach(handle))
            assert c.put("x", value, text) > handle.version
            check(store.get("x"), c.get("x", 0))
            c.fill(draft := c.create("x", value, text), value)
            c.seal(draft)
            check(store.get("x"), draft)

            channel.send(value, metadata)
            check(in_python.receive(0), c.receive(in_c, 0))
            c.send(ends, value, text)
            check(in_python.receive(0), c.receive(in_c, 0))
            c.fill(loan := c.loan(ends, value), value)
            c.send_loan(ends, loan, text, 0)
            c.release(loan)
            check(in_python.receive(0), c.receive(in_c, 0))
        c.subscription_close(in_c)
        c.channel_close(ends)
    channel.delete()
    return number + 1


@pytest.mark.parametrize("is_pure", [False, True], ids=["extension", "pure"])
def test_every_dtype_and_layout_by_every_route(driver, store, is_pure):
    assert set(DTYPES) == set(KINDS)
    if not is_pure:
        need("tensorlib._native")
    code = """
        from tensorlib._core.native import native
        from test_c_exchange import exchange
        print(exchange(*sys.argv[1:]), native is None)
    """
    folders = f"{ROOT / 'tests'}:{ROOT / 'tests/c'}:{os.environ.get('PYTHONPATH', '')}".rstrip(":")
    env = os.environ | {"TENSORLIB_PURE": str(int(is_pure)), "PYTHONPATH": folders}
    assert run_python(code, driver, store.path, env=env) == f"{len([*values()])} {is_pure}"


def test_a_producers_dlpack_tensor_is_put_or_refused(c, store):
    for name, kind in KINDS.items():
        array = sample(name)[::-1, 1:]
        c.put_managed("x", kind.dlpack, 8 * kind.itemsize, 1, 1, 1, *tensors(array))
        assert comparable(store.get("x")) == comparable(array)
    words = tensors(array := sample("float32"))
    words[4] = None  # no strides
    c.put_managed("x", 2, 32, 1, 1, 1, *words)
    assert comparable(store.get("x")) == comparable(array)
    refused = {
        (2, 32, 4, 1, 1): "4 lanes",
        (2, 32, 1, 2, 1): "the CPU",
        (2, 32, 1, 1, 2): "DLPack 2",
    }
    for facts, reason in (refused | {(0, 4, 1, 1, 1): "4 bits"}).items():
        with pytest.raises(tl.UnsupportedType, match=reason):
            c.put_managed("y", *facts, *words)
    assert "y" not in store
