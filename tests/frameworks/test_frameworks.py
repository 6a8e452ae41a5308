"""What torch, JAX and TensorFlow must all do."""

import gc
import importlib

import numpy as np
import pytest
from support import address, eventually, run_python
from support.frameworks import (
    FRAMEWORKS,
    VIEWS,
    apart,
    installed,
    native,
    pointer,
    same,
    sample,
    values,
)

import tensorlib as tl
from tensorlib._core.dtype import KINDS
from tensorlib._core.mapping import Mapping

pytestmark = pytest.mark.usefixtures("framework_processes")
each_framework = pytest.mark.parametrize("framework", FRAMEWORKS)


def refused(framework):
    float8 = {name for name in KINDS if name.startswith("float8")}
    return {
        "torch": {"float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz"},
        "jax": {"int64", "uint64", "float64", "complex128"},
        "tensorflow": float8,
    }[framework]


@each_framework
@apart
def test_every_dtype_is_shared_both_ways_or_refused(store, framework):
    for name in KINDS:
        array = sample(name)
        store.put("t", array)
        tensor = store.get("t")
        if name in refused(framework):
            for copy in (None, True, False):
                with pytest.raises(tl.UnsupportedType, match=name):
                    getattr(tensor, framework)(copy=copy)
            continue
        exported = getattr(tensor, framework)(copy=False)
        assert pointer(exported) == address(tensor.numpy()), name
        same(values(exported), array)

        theirs = native(framework, array)
        store.put("back", theirs)
        same(store.get("back").numpy(), array)
        imported = tl.from_dlpack(theirs)
        assert address(imported.numpy()) == pointer(theirs), name
        same(imported.numpy(), array)


@each_framework
@pytest.mark.parametrize("case", VIEWS)
@apart
def test_a_view_is_shared_where_possible_and_else_copied_or_refused(store, framework, case):
    take, sharers = VIEWS[case]
    array = np.arange(64, dtype=np.float32).reshape(4, 16)
    view = take(store.share(array))
    expected, export = np.asarray(take(array)), getattr(view, framework)
    for copy in (None, True, False):
        if copy is False and framework not in sharers:
            with pytest.raises(tl.CopyRequired, match="copy"):
                export(copy=False)
            continue
        result = export(copy=copy)
        same(values(result), expected)
        assert (pointer(result) == address(view.numpy())) == (framework in sharers and not copy)


@each_framework
@apart
def test_empty_and_0d_tensors_go_both_ways(store, framework):
    for shape in [(), (0,), (3, 0, 2)]:
        array = np.full(shape, 7, np.float32)
        exported = getattr(store.share(array), framework)(copy=False)
        assert tuple(exported.shape) == shape
        same(store.share(exported).numpy(), array)
        same(tl.from_dlpack(exported).numpy(), array)
    assert tuple(getattr(store.share(np.ones((4, 4), "f4"))[3:3, ::-1], framework)().shape) == (
        0,
        4,
    )


@each_framework
@apart
def test_a_bundle_is_shared_with_its_nesting_and_its_ties(store, framework):
    tied = native(framework, sample("bfloat16"))
    small = native(framework, np.ones(3, np.int8))
    store.put("m", {"z": small, "layers": [{"w": tied}], "head": tied, "step": 3})
    bundle = store.get("m")
    assert bundle.nbytes == 24 + 3
    tree = getattr(bundle, framework)(copy=False)
    assert list(tree) == ["z", "layers", "head", "step"] and tree["step"] == 3
    assert tree["head"] is tree["layers"][0]["w"]
    assert pointer(tree["head"]) == address(bundle["head"].numpy())
    assert pointer(tree["z"]) == address(bundle["z"].numpy())
    same(values(tree["head"]), sample("bfloat16"))
    copied = getattr(bundle, framework)(copy=True)
    assert copied["head"] is copied["layers"][0]["w"]
    assert pointer(copied["head"]) != pointer(tree["head"])

    bad = store.share({"deep": {"x": sample(min(refused(framework)))}})
    with pytest.raises(tl.UnsupportedType, match=r"member 'deep\.x'"):
        getattr(bad, framework)()


@each_framework
@apart
def test_an_export_keeps_the_mapping_until_it_is_dropped(store, framework):
    store.put("t", np.arange(1 << 18, dtype=np.float32))
    tensor = store.get("t")
    start, exported = tensor._source.mapping.address, getattr(tensor, framework)(copy=False)
    del tensor
    store.delete("t")
    for _ in range(3):
        store.put("other", np.zeros(1 << 18, np.float32))
    gc.collect()
    assert float(exported[-1]) == (1 << 18) - 1
    assert start in Mapping.live
    del exported
    eventually(lambda: gc.collect() >= 0 and start not in Mapping.live)


@each_framework
@apart
def test_a_copy_does_not_follow_later_writes(store, framework):
    tensor = store.share(np.zeros(16, np.float32), mutable=True)
    copy = getattr(tensor, framework)(copy=True)
    tensor[:] = 1
    assert not values(copy).any()


@each_framework
@apart
def test_an_exception_survives_the_release_of_an_export(store, framework):
    def fail():
        return [getattr(store.share(sample("float32")), framework)(), 1 / 0]

    with pytest.raises(ZeroDivisionError):
        fail()


@each_framework
def test_a_process_exits_cleanly_while_it_holds_exports(store, framework):
    installed(framework)
    store.put("t", np.ones((700, 700), np.float32))
    code = """
        held = getattr(tl.connect(sys.argv[1]).get("t"), sys.argv[2])(copy=False)
        pending = held @ held @ held  # JAX is still computing this at exit
        print("done")
    """
    assert run_python(code, store.path, framework) == "done"


def test_no_framework_is_imported_until_it_is_used(store):
    code = """
        tl.connect(sys.argv[1]).share({"a": np.ones(3)}).numpy()
        print([name for name in ("torch", "jax", "tensorflow", "pyarrow") if name in sys.modules])
    """
    assert run_python(code, store.path) == "[]"


@each_framework
@apart
def test_messages_and_loans_of_a_channel(store, framework):
    channel, held = store.channel(framework), []
    module = importlib.import_module(framework)
    with channel.subscribe() as subscription:
        for length in [*range(1, 33), 50_000]:  # the small ones start at all sorts of addresses
            expected = np.arange(length, dtype=np.float32)
            with channel.loan(length, "float32") as loaned:
                if framework == "torch":
                    loaned.torch().copy_(native(framework, expected))
                else:
                    loaned[:] = expected
                same(values(getattr(loaned, framework)()), expected)
            channel.send(native(framework, expected))
            for message in subscription.receive_many(2):
                held.append((getattr(message, framework)(), expected))
                if framework == "tensorflow":
                    held.append(
                        (module.experimental.dlpack.from_dlpack(message.__dlpack__()), expected)
                    )
                else:
                    held.append((getattr(module, "numpy", module).from_dlpack(message), expected))
    assert pointer(getattr(message, framework)(copy=False)) == address(message.numpy())
    channel.delete()
    for value, expected in held:
        same(values(value), expected)
