"""torch, JAX and TensorFlow.

Each runs in a process of its own: a mistake here aborts rather than raises, and their threads
would disturb the tests that fork.
"""

import functools
import gc
import importlib.util
import multiprocessing
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import pytest
from support import address, eventually, run_python, unavailable

import tensorlib as tl
from tensorlib._dtype import KINDS, numpy_dtype
from tensorlib._shm.mapping import Mapping

FRAMEWORKS = ["torch", "jax", "tensorflow"]
_pools = {}


@pytest.fixture(scope="module", autouse=True)
def _processes():
    yield
    while _pools:
        _pools.popitem()[1].shutdown()


def _call(name, arguments):
    try:
        globals()[name].__wrapped__(**arguments)
    except BaseException:
        return traceback.format_exc()


def installed(framework):
    if importlib.util.find_spec(framework) is None:
        unavailable(f"{framework} is not installed")


def apart(test):
    """Run in the process of the test's `framework` argument, or of the one in its name."""

    @functools.wraps(test)
    def run(**arguments):
        framework = arguments.get("framework") or test.__name__.split("_")[1]
        installed(framework)
        if framework not in _pools:
            _pools[framework] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            failure = _pools[framework].submit(_call, test.__name__, arguments).result()
        except BrokenProcessPool:
            del _pools[framework]
            failure = "the process aborted"
        if failure:
            pytest.fail(failure, pytrace=False)

    return run


each_framework = pytest.mark.parametrize("framework", FRAMEWORKS)


def pointer(value):
    """Where the framework itself says that the values are."""
    if hasattr(value, "data_ptr"):
        return value.data_ptr()
    if hasattr(value, "unsafe_buffer_pointer"):
        return value.unsafe_buffer_pointer()
    import tensorflow as tf

    return address(tf.reshape(value, [-1])._numpy())  # a 0-d one would give a scalar


def values(value):
    """The values as the framework itself gives them, without DLPack."""
    if not hasattr(value, "data_ptr"):
        return np.asarray(value)
    import torch

    dtype = numpy_dtype(str(value.dtype).removeprefix("torch."))
    bits = value.detach().reshape(-1).clone(memory_format=torch.contiguous_format)
    return bits.view(torch.uint8).numpy().view(dtype).reshape(value.shape)


def native(framework, array):
    """A tensor that the framework made, in its own memory."""
    module = importlib.import_module(framework)
    if framework == "torch":
        bits = module.tensor(array.reshape(-1).view(np.uint8))
        return bits.view(getattr(module, array.dtype.name)).reshape(array.shape)
    return module.numpy.array(array) if framework == "jax" else module.constant(array)


def same(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


def sample(name):
    return (np.arange(1, 13).reshape(3, 4) % 5).astype(numpy_dtype(name))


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


# A view of a (4, 16) float32 tensor, whose rows are 64 bytes, and who can share it.
VIEWS = {
    "whole": (lambda t: t, FRAMEWORKS),
    "rows": (lambda t: t[1:3], FRAMEWORKS),
    "0-d": (lambda t: t[1, 0, ...], FRAMEWORKS),
    "odd stride on a unit axis": (lambda t: t[1:2:3, None], FRAMEWORKS),
    "negative stride on a unit axis": (lambda t: t[2:1:-1], FRAMEWORKS),
    "column-major": (lambda t: t.T, ["torch", "jax"]),
    "permuted": (lambda t: t.reshape(4, 2, 8).transpose(1, 2, 0), ["torch", "jax"]),
    "unaligned": (lambda t: t[0, 1:], ["torch"]),
    "unaligned 0-d": (lambda t: t[0, 1, ...], ["torch"]),
    "gaps": (lambda t: t[:, ::2], ["torch"]),
    "padded rows": (lambda t: t[:, :15], ["torch"]),
    "zero stride": (lambda t: tl.from_dlpack(t[0]).broadcast_to((3, 16)), ["torch"]),
    "backwards": (lambda t: t[::-1], []),
    "backwards columns": (lambda t: t[:, ::-3], []),
}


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


@apart
def test_torch_from_dlpack_takes_any_view(store):
    import torch

    array = np.arange(64, dtype=np.float32).reshape(4, 16)
    for take, sharers in VIEWS.values():
        view = take(store.share(array))
        result = torch.from_dlpack(view)
        same(values(result), np.asarray(take(array)))
        assert (pointer(result) == address(view.numpy())) == ("torch" in sharers)
        assert pointer(torch.from_dlpack(view, copy=True)) != address(view.numpy())
    with pytest.raises(BufferError):
        torch.from_dlpack(store.share(array)[::-1], copy=False)
    with pytest.raises((BufferError, RuntimeError)):
        torch.from_dlpack(store.share(sample("float8_e3m4")))


@apart
def test_torch_operands_give_what_they_do_with_an_array(store):
    import torch

    ours, theirs = store.share(np.arange(3), mutable=True), torch.tensor([0, 9, 2])
    for mask in (ours == theirs, theirs == ours):
        assert (mask.dtype, mask.tolist()) == (torch.bool, [True, False, True])
    assert (theirs + ours).tolist() == [0, 10, 4]


@apart
def test_torch_writes_to_a_sealed_tensor_stay_private(store):
    import torch

    store.put("t", np.ones(1 << 20, np.float32))
    for export in (tl.Tensor.torch, torch.from_dlpack):
        assert export(store.get("t")).add_(1).min() == 2
        assert store.get("t").numpy().max() == 1


@apart
def test_torch_writes_reach_drafts_and_mutable_tensors(store):
    with store.create("t", 4, "float32", mutable=True) as draft:
        draft.torch().fill_(2)
    store.get("t", writable=True).torch().add_(1)
    assert store.get("t").tolist() == [3] * 4


@apart
def test_torch_copies_elements_that_are_not_aligned():
    tensor = tl.from_buffer(memoryview(bytearray(65))[1:], "float32")
    assert tensor.torch().data_ptr() % 4 == 0
    with pytest.raises(tl.CopyRequired):
        tensor.torch(copy=False)


@apart
def test_torch_parameters_and_lazy_signs_keep_their_values(store):
    import torch

    z = torch.tensor([1 + 2j, 3 - 4j])
    assert store.share(z.conj()).tolist() == [1 - 2j, 3 + 4j]
    assert store.share(z.conj().imag).tolist() == [-2, 4]
    for lazy in (z.conj(), z.conj().imag):
        with pytest.raises(tl.CopyRequired):
            tl.from_dlpack(lazy)
    parameter = torch.nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    assert store.share(parameter).tolist() == [1, 1]
    assert store.share(parameter * 2).tolist() == [2, 2]
    assert address(tl.from_dlpack(parameter).numpy()) == parameter.data_ptr()
    assert store.share(torch.arange(3).expand(2, 3).T[::2]).tolist() == [[0, 0], [2, 2]]
    assert store.share([parameter, parameter]).tolist() == [[1, 1], [1, 1]]


@apart
def test_torch_tensors_with_no_dense_values_are_refused(store):
    import warnings

    import torch
    from torch._subclasses import FakeTensorMode

    warnings.simplefilter("ignore")
    freed, shrunk = torch.ones(1 << 20), torch.ones(1 << 20)
    freed.untyped_storage().resize_(0)  # as sharded training leaves its parameters
    shrunk.untyped_storage().resize_(64)
    with FakeTensorMode():
        fake = torch.ones(1000)
    cases = {
        "sparse": torch.eye(3).to_sparse(),
        "csr": torch.eye(3).to_sparse_csr(),
        "meta": torch.empty(3, device="meta"),
        "quantized": torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8),
        "nested": torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
        "masked": torch.masked.masked_tensor(torch.ones(2), torch.tensor([True, False])),
        "lazy": torch.nn.LazyLinear(3).weight,
        "complex32": torch.zeros(2, dtype=torch.complex32),
        "float4": torch.zeros(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
        "module": torch.nn.Linear(2, 2),
        "freed": freed,
        "shrunk": shrunk,
        "fake": fake,
    }
    for name, value in cases.items():
        with pytest.raises(tl.UnsupportedType, match=f"member '{name}'"):
            store.put("t", {name: value})
        with pytest.raises(tl.UnsupportedType):
            tl.from_dlpack(value)
    with pytest.raises(tl.UnsupportedType):
        torch.vmap(store.share)(torch.ones(2, 2))
    assert "t" not in store


@apart
def test_torch_cannot_move_memory_from_under_an_imported_tensor():
    import torch

    source = torch.ones(1 << 24)
    view = tl.from_dlpack(source)
    with pytest.raises(RuntimeError, match="resiz"):
        source.resize_(1 << 25)
    assert view.numpy().sum() == 1 << 24


@apart
def test_torch_models_and_optimizers_load_from_a_bundle(store):
    import torch

    def build():
        layers = [torch.nn.Embedding(8, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 8)]
        layers[2].weight = layers[0].weight
        return torch.nn.Sequential(*layers)

    model, tokens = build(), torch.arange(8)
    optimizer = torch.optim.Adam(model.parameters())
    model(tokens).square().sum().backward()
    optimizer.step()
    store.put("run", {"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    run = store.get("run")
    with torch.device("meta"):
        shared = build()
    shared.load_state_dict(run["model"].torch(copy=False), assign=True)
    assert torch.equal(shared.eval()(tokens), model.eval()(tokens))
    where = address(run["model"]["0.weight"].numpy())
    assert shared[0].weight.data_ptr() == shared[2].weight.data_ptr() == where
    resumed = torch.optim.Adam(build().parameters())
    resumed.load_state_dict(run["optimizer"].torch(copy=True))
    torch.testing.assert_close(resumed.state_dict()["state"], optimizer.state_dict()["state"])


@apart
def test_jax_takes_64_bit_types_only_when_it_would_keep_them(store):
    import jax

    tensor = store.share(np.array([2**40 + 5]))
    with pytest.raises(tl.UnsupportedType, match="jax_enable_x64"):
        tensor.jax()
    with jax.enable_x64(True):
        result = tensor.jax(copy=False)
        assert int(result[0]) == 2**40 + 5 and pointer(result) == address(tensor.numpy())
        assert store.share(result).tolist() == [2**40 + 5]


@apart
def test_jax_from_dlpack_takes_a_read_only_tensor(store):
    import jax

    tensor = store.share(np.arange(32, dtype=np.float32))
    assert pointer(jax.numpy.from_dlpack(tensor)) == address(tensor.numpy())
    assert jax.numpy.from_dlpack(tensor[1:3]).tolist() == [1, 2]
    assert jax.numpy.from_dlpack(tensor[2::-1]).tolist() == [2, 1, 0]


@apart
def test_jax_donation_leaves_the_tensor_alone(store):
    import jax

    tensor = store.share(np.ones(1024, np.float32), mutable=True)
    assert jax.jit(lambda x: x + 1, donate_argnums=0)(tensor.jax(copy=False)).min() == 2
    assert tensor.numpy().max() == 1


@apart
def test_jax_values_that_are_not_tensors_are_refused(store):
    import jax

    deleted = jax.numpy.ones(3)
    deleted.delete()
    small = [jax.numpy.zeros(2, dtype) for dtype in ("int4", "float4_e2m1fn")]
    for take in (store.share, tl.from_dlpack):
        for value in [jax.random.key(0), deleted, jax.ShapeDtypeStruct((2,), "f4"), *small]:
            with pytest.raises(tl.UnsupportedType):
                take(value)
        with pytest.raises(tl.UnsupportedType):
            jax.jit(take)(1.0)


@apart
def test_tensorflow_variables_and_float8_are_put(store):
    import tensorflow as tf

    variable = tf.Variable([1.0, 2.0])
    view = tl.from_dlpack(variable)
    variable.assign_add([1.0, 1.0])
    assert store.share(variable).tolist() == [2, 3] and view.tolist() == [1, 2]
    same(store.share(tf.constant(sample("float8_e5m2"))).numpy(), sample("float8_e5m2"))


@apart
def test_tensorflow_values_that_are_not_tensors_are_refused(store):
    import tensorflow as tf

    cases = [
        tf.constant(["text"]),
        tf.Variable(["text"]),
        tf.ragged.constant([[1], [2, 3]]),
        tf.sparse.from_dense([0, 1]),
        tf.Variable(1).handle,
        tf.data.Dataset.range(3),
    ]
    with tf.Graph().as_default():
        cases.append(tf.constant([1.0]))
    for value in cases:
        for take in (store.share, tl.from_dlpack):
            with pytest.raises(tl.UnsupportedType):
                take(value)


@apart
def test_tensorflow_in_place_writes_stay_private(store):
    import tensorflow as tf

    store.put("t", np.ones((2, 16), np.float32))
    mine = store.get("t").tensorflow(copy=False)
    assert tf.raw_ops.InplaceAdd(x=mine, i=[0], v=tf.ones((1, 16))).numpy().max() == 2
    assert store.get("t").numpy().max() == 1


@apart
def test_tensorflow_given_a_raw_capsule_gets_a_copy_where_it_would_abort(store):
    import tensorflow as tf

    tensor = store.share(np.arange(32, dtype=np.float32))
    take = tf.experimental.dlpack.from_dlpack
    assert pointer(take(tensor.__dlpack__())) == address(tensor.numpy())
    assert (take(tensor[1:3].__dlpack__()) + 1).numpy().tolist() == [2, 3]
    with pytest.raises(tf.errors.InvalidArgumentError):
        take(tensor[::2].__dlpack__())
