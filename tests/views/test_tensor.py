"""Tensors over local memory, and DLPack in both directions."""

import ctypes
import gc
import mmap
import operator
import pickle
import threading
import weakref

import numpy as np
import pytest
from support import address, run_python

import tensorlib as tl
from tensorlib._core.dtype import KINDS, numpy_dtype
from tensorlib._interop import dlpack

numpy_capsules = pytest.mark.skipif(
    not dlpack._IMPORTS_VERSIONED, reason="needs NumPy 2.2.5; see test_old_numpy.py"
)


def versioned(capsule):
    return dlpack._Versioned.from_address(dlpack._capsule_pointer(capsule, b"dltensor_versioned"))


def test_the_basics():
    array = np.arange(6, dtype="f4").reshape(2, 3)
    tensor = tl.from_dlpack(array)
    assert (len(tensor), tensor.shape, tensor.dtype, tensor.nbytes) == (2, (2, 3), "float32", 24)
    assert (tensor[1, 2].item(), float(tensor[1, 1]), int(tensor[0, 1])) == (5, 4, 1)
    assert [row.tolist() for row in tensor] == array.tolist()
    assert (tensor.name, tensor.version, tensor.metadata) == (None, None, {})
    assert tensor.latest() is tensor
    assert repr(tensor.T).startswith(
        "Tensor(shape=(3, 2), dtype=float32, column-major, 24 B)\n[[0."
    )
    assert pickle.loads(pickle.dumps(tensor[:, ::-1])).tolist() == array[:, ::-1].tolist()
    with pytest.raises(TypeError, match="0-d"):
        len(tensor[0, 0])
    with pytest.raises(ValueError, match="one element"):
        tensor.item()
    with pytest.raises(tl.InvalidInput, match="put or share"):
        _ = tensor.handle


def test_copy_and_the_array_protocol():
    array = np.arange(6)
    tensor = tl.from_dlpack(array)
    assert address(np.asarray(tensor)) == address(tensor.__array__(copy=False)) == address(array)
    assert not np.shares_memory(np.array(tensor), array)
    assert np.asarray(tensor, dtype="f4").dtype == "f4"
    copy = tensor[::-1].copy()
    copy[0] = 9
    assert (copy.tolist(), copy.layout.order, array[5]) == ([9, 4, 3, 2, 1, 0], "row-major", 5)


@pytest.mark.parametrize(
    "name",
    ["eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "mul", "truediv", "mod", "and_", "matmul"],
)
def test_operators_give_what_numpy_gives(name):
    apply, array = getattr(operator, name), np.arange(1, 10, dtype="i2").reshape(3, 3)
    tensor = tl.from_dlpack(array)
    pairs = [(tensor, tensor.T), (tensor[::-1], array), (array, tensor[0])]
    if name != "matmul":
        pairs += [(tensor, 5), (5, tensor), (tensor[1, 1], 5)]
    for pair in pairs:
        expected = apply(*(x.numpy() if isinstance(x, tl.Tensor) else x for x in pair))
        assert type(apply(*pair)) is type(expected)
        np.testing.assert_array_equal(apply(*pair), expected, strict=True)


def test_an_element_acts_as_its_number():
    tensor = tl.from_dlpack(np.array([[1, 2], [3, 4]]))
    assert tensor[0, 1] == 2 and 4 in tensor and 5 not in tensor
    assert ("abc"[tensor[0, 1]], tensor[tensor[0, 0]].tolist()) == ("c", [3, 4])
    assert (f"{tensor[1, 0]:.1f} {tensor[1, 1]}", complex(tensor[0, 0])) == ("3.0 4", 1)
    assert not (tensor == "a").any() and (-tensor).tolist() == [[-1, -2], [-3, -4]]
    assert len({tensor, tensor, tensor[:]}) == 2
    with pytest.raises(TypeError):
        operator.index(tl.from_dlpack(np.array(1.5)))


def test_operators_in_place_need_a_writable_tensor():
    memory = np.zeros(3, "u1")
    same = tensor = tl.from_dlpack(memory)
    tensor += 1
    tensor[1:] *= 4
    assert tensor is same and memory.tolist() == [1, 4, 4]
    frozen = tl.from_buffer(bytes(3), "uint8")
    with pytest.raises(tl.InvalidInput, match="read-only"):
        frozen += 1
    assert frozen.tolist() == [0, 0, 0]


def test_from_buffer():
    memory = bytearray(np.arange(6, dtype="i2").tobytes())
    tensor = tl.from_buffer(memory, "int16", (2, 3))
    tensor[1, 0] = 7
    assert memory[6] == 7
    assert tl.from_buffer(memory, np.int16).shape == (6,)
    assert tl.from_buffer(memory, "int16", tl.Layout((2,), (-2,), 4)).tolist() == [4, 2]
    assert tl.from_buffer(b"", "float32").shape == (0,)
    with pytest.raises(tl.InvalidInput, match="read-only"):
        tl.from_buffer(bytes(2), "int16")[0] = 1
    with pytest.raises(tl.InvalidInput, match="the buffer has 12"):
        tl.from_buffer(memory, "int16", (7,))
    with pytest.raises(tl.InvalidInput, match="whole number"):
        tl.from_buffer(memory, "float64")
    with pytest.raises(tl.UnsupportedType, match="not a dtype"):
        tl.from_buffer(memory, "float33")
    with pytest.raises(tl.UnsupportedType, match="contiguous"):
        tl.from_buffer(memoryview(memory)[::2], "uint8")


def test_a_mmap_cannot_be_closed_under_a_tensor():
    memory = mmap.mmap(-1, 4096)
    view = tl.from_buffer(memory, "uint8")[5:]
    with pytest.raises(BufferError):
        memory.close()
    del view
    memory.close()


@pytest.mark.parametrize("max_version", [None, (0, 8), (1, 0), (2, 0)])
@pytest.mark.parametrize("name", KINDS)
def test_every_dtype_round_trips_with_no_copy(name, max_version):
    array = dlpack.aligned_copy(np.ones((4, 64), numpy_dtype(name)))[1:, ::2]
    capsule = tl.from_dlpack(array).__dlpack__(max_version=max_version)
    asked = max_version is not None and max_version[0] >= 1
    assert ("versioned" in repr(capsule)) == (asked and dlpack.EXPORTS_VERSIONED)
    back = tl.from_dlpack(capsule, dtype=name).numpy()
    assert (back.dtype, back.strides, address(back)) == (array.dtype, array.strides, address(array))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2)])
@pytest.mark.parametrize("max_version", [None, (1, 0)])
@pytest.mark.filterwarnings("ignore:a legacy DLPack capsule")
def test_0d_and_empty(shape, max_version):
    array = np.full(shape, 7.0)
    back = tl.from_dlpack(tl.from_dlpack(array).__dlpack__(max_version=max_version))
    np.testing.assert_array_equal(back.numpy(), array, strict=True)


@numpy_capsules
def test_the_read_only_flag_goes_both_ways():
    tensor = tl.from_buffer(bytes(8), "uint8")
    assert not np.from_dlpack(tensor).flags.writeable
    assert not tl.from_dlpack(tensor.__dlpack__(max_version=(1, 0))).writable
    assert np.from_dlpack(tl.from_dlpack(np.zeros(2))).flags.writeable
    with pytest.raises(BufferError, match="legacy"):
        tensor.__dlpack__(copy=False)


@numpy_capsules
def test_copy_argument():
    array = np.arange(6)
    tensor = tl.from_dlpack(array)
    capsule = tensor.__dlpack__(max_version=(1, 0), copy=True)
    assert versioned(capsule).flags == 2
    assert not np.shares_memory(tl.from_dlpack(capsule).numpy(), array)
    assert address(np.from_dlpack(tensor, copy=False)) == address(array)
    assert np.from_dlpack(tensor[::-1]).tolist() == [5, 4, 3, 2, 1, 0]
    with pytest.raises(BufferError, match="negative strides"):
        np.from_dlpack(tensor[::-1], copy=False)
    for options in ({"stream": 1}, {"dl_device": (2, 0)}):
        with pytest.raises(BufferError, match="host memory"):
            tensor.__dlpack__(**options)


@pytest.mark.filterwarnings("ignore:a legacy DLPack capsule")
def test_a_legacy_capsule_is_always_aligned():
    view = tl.from_dlpack(np.arange(4)).copy()[1:]
    back = tl.from_dlpack(view.__dlpack__()).numpy()
    assert (back.tolist(), address(back) % 64) == ([1, 2, 3], 0)
    with pytest.raises(BufferError, match="64-byte"):
        view.__dlpack__(copy=False)


@numpy_capsules
def test_null_strides_and_a_byte_offset():
    array = np.arange(12, dtype="i4")
    capsule = array[:6].reshape(2, 3).__dlpack__(max_version=(1, 0))
    managed = versioned(capsule)
    managed.tensor.strides, managed.tensor.byte_offset = None, 8
    assert tl.from_dlpack(capsule).tolist() == [[2, 3, 4], [5, 6, 7]]


def test_a_producer_with_the_old_signature():
    class Old:
        def __dlpack__(self, stream=None):
            return np.arange(3).__dlpack__()

    assert tl.from_dlpack(Old()).tolist() == [0, 1, 2]


def test_a_capsule_is_consumed_once_and_a_refused_one_not_at_all():
    capsule = np.arange(3.0).__dlpack__()
    with pytest.raises(tl.UnsupportedType, match="float64, not float32"):
        tl.from_dlpack(capsule, dtype="float32")
    assert tl.from_dlpack(capsule).tolist() == [0, 1, 2]
    with pytest.raises(tl.InvalidInput, match="already consumed"):
        tl.from_dlpack(capsule)


@numpy_capsules
@pytest.mark.parametrize(
    ("field", "value", "reason"),
    [
        ("device_type", 2, "CPU"),
        ("lanes", 2, "lanes"),
        ("code", 3, "code 3"),
        ("ndim", 99, "malformed"),
    ],
)
def test_foreign_capsules_are_refused(field, value, reason):
    capsule = np.zeros(2).__dlpack__(max_version=(1, 0))
    setattr(versioned(capsule).tensor, field, value)
    with pytest.raises(tl.TensorlibError, match=reason):
        tl.from_dlpack(capsule)


@numpy_capsules
def test_another_major_version_is_refused():
    capsule = np.zeros(2).__dlpack__(max_version=(1, 0))
    versioned(capsule).major = 2
    with pytest.raises(tl.UnsupportedType, match=r"2\.x"):
        tl.from_dlpack(capsule)


@numpy_capsules
def test_a_producers_deleter_runs_once_after_the_last_view_on_any_thread():
    capsule = np.arange(4).__dlpack__(max_version=(1, 0))
    kind, calls = ctypes.PYFUNCTYPE(None, ctypes.c_void_p), []
    original = kind(versioned(capsule).deleter)
    counting = kind(lambda struct: calls.append(threading.get_ident()) or original(struct))
    versioned(capsule).deleter = ctypes.cast(counting, ctypes.c_void_p).value
    holder = [np.from_dlpack(tl.from_dlpack(capsule)[1:])]
    del capsule
    gc.collect()
    assert not calls
    thread = threading.Thread(target=holder.clear)
    thread.start()
    thread.join()
    assert calls == [thread.ident]


def test_an_unconsumed_capsule_is_released_during_an_exception():
    array = dlpack.aligned_copy(np.zeros(3))
    alive, holder = weakref.ref(array), [tl.from_dlpack(array)]
    del array
    with pytest.raises(ZeroDivisionError):
        _ = [holder.pop().__dlpack__(), 1 / 0]
    assert alive() is None


def test_exports_that_are_alive_at_exit(store):
    store.put("a", np.arange(1 << 20))
    code = """
        import builtins
        t = tl.connect(sys.argv[1]).get("a")
        builtins.kept = cycle = [t.__dlpack__(), t.__dlpack__(max_version=(1, 0))]
        cycle += [cycle, np.from_dlpack(t), tl.from_dlpack(t.__dlpack__())]
        sys.stderr = sys.stdout
        print("done")
    """
    assert run_python(code, store.path) == "done"


@numpy_capsules
def test_a_write_to_an_export_of_a_writable_view_is_never_lost_silently(store):
    """In a process of its own, since what a legacy capsule gives depends on what is imported."""
    code = """
        w = tl.connect(sys.argv[1]).share(np.arange(4), mutable=True)
        import warnings
        for view in (w[::-1], w[1:], w.copy()[::-1]):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                for copy in (None, True):
                    assert tl.from_dlpack(view.__dlpack__(copy=copy)).tolist() == view.tolist()
            assert ["will not reach" in str(each.message) for each in caught] == [True]
        backwards = tl.from_dlpack(w[::-1].__dlpack__(max_version=(1, 0)))
        print(backwards.tolist(), backwards.writable)
    """
    assert run_python(code, store.path) == "[3, 2, 1, 0] False"
