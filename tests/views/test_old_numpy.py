"""What differs on NumPy 1.26. `make test-lowest` runs these beside a service on NumPy 2."""

import ctypes
import io
import os
import subprocess
import sys

import numpy as np
import pytest
from support import COMMAND, MIB, address, pattern

import tensorlib as tl
from tensorlib._core.dtype import KINDS, NUMPY, numpy_dtype
from tensorlib._interop import dlpack

numpy_1 = pytest.mark.skipif(NUMPY >= (2,), reason="needs NumPy 1; run `make test-lowest`")
SHAPE = (2, *[1] * 38, 3)


@pytest.fixture
def newer(serve):
    python = os.environ.get("TESTS_NUMPY_2_PYTHON")
    if not python:
        pytest.skip("set TESTS_NUMPY_2_PYTHON to a Python that has tensorlib and NumPy 2")
    subprocess.run([python, "-c", "import numpy; assert numpy.__version__ >= '2'"], check=True)
    return serve(http=True, command=[python, *COMMAND[1:]])


@numpy_1
def test_every_dtype_goes_through_a_service_on_numpy_2(newer):
    store = newer.connect()
    with newer.http() as http:
        for name in KINDS:
            for size in (64, MIB):
                array = (pattern(size) & 1).view(numpy_dtype(name))
                store.put("out", array)
                data = http.get("/v1/data/out?format=raw").content
                http.put("/v1/tensors/back", params={"dtype": name}, content=data)
                back = np.asarray(store.get("back"))
                assert (back.dtype, back.tobytes()) == (array.dtype, array.tobytes())


@numpy_1
def test_too_many_axes_are_refused_until_some_are_dropped(newer, http, tmp_path):
    store = newer.connect()
    with newer.http() as theirs:
        theirs.put("/v1/tensors/a", json={"data": [*range(6)], "shape": SHAPE})
        for kind in ("json", "parquet", "safetensors"):
            (tmp_path / kind).write_bytes(theirs.get(f"/v1/data/a?format={kind}").content)
    store.load("bundle", tmp_path / "safetensors")
    tensor = store.get("a")
    for use in (
        tensor.numpy,
        tensor.__dlpack__,
        store.get("bundle").numpy,
        lambda: store.put("b", tensor),
        lambda: store.load("b", tmp_path / "json"),
    ):
        with pytest.raises(tl.LimitExceeded, match=r"40 axes, and NumPy 1\..*install NumPy 2"):
            use()
    assert tensor.shape == SHAPE and tensor.squeeze().tolist() == [[0, 1, 2], [3, 4, 5]]
    loaded = store.attach(store.load("b", tmp_path / "parquet"))  # whose values are copied flat
    assert loaded.shape == SHAPE and loaded.squeeze().tolist() == [[0, 1, 2], [3, 4, 5]]

    # A service on NumPy 1 stores such a tensor, and says why it cannot encode it.
    stored = http.put("/v1/tensors/a", content=(tmp_path / "safetensors").read_bytes())
    for refused in (
        http.get("/v1/data/a"),
        http.put("/v1/tensors/b", content=(tmp_path / "json").read_bytes()),
    ):
        assert (stored.status_code, refused.status_code) == (201, 413)
        assert "40 axes" in refused.json()["detail"]


@numpy_1
def test_a_pyarrow_that_needs_numpy_2_is_named_as_the_cause(serve, tmp_path):
    (tmp_path / "pyarrow.py").write_text("raise ImportError('pyarrow requires NumPy 2.0')")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    service = serve(http=True, env=os.environ | {"PYTHONPATH": path})
    service.connect().put("a", [1, 2])
    with service.http() as http:
        assert "install 'pyarrow<26'" in http.get("/v1/data/a?format=parquet").json()["detail"]
        assert np.load(io.BytesIO(http.get("/v1/data/a").content)).tolist() == [1, 2]


@numpy_1
def test_a_legacy_capsule_neither_exposes_read_only_memory_nor_loses_writes(store):
    with pytest.warns(RuntimeWarning, match="will not reach"):
        store.share(np.arange(4), mutable=True)[::-1].__dlpack__(max_version=(1, 0))
    tensor = tl.from_buffer(bytes(range(8)), "uint8")
    back = tl.from_dlpack(tensor.__dlpack__(max_version=(1, 0))).numpy()
    assert back.tolist() == [*range(8)] and address(back) != address(tensor.numpy())
    with pytest.raises(tl.CopyRequired, match="read-only"):
        tensor.__dlpack__(max_version=(1, 0), copy=False)


class Producer:
    """A versioned capsule made by hand, as NumPy makes none before 2.1."""

    new_capsule = dlpack._python_api(
        "PyCapsule_New", ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
    )

    def __init__(self, array, flags=0, **fields):
        self.array, self.frees = array, []
        self.shape = (ctypes.c_int64 * array.ndim)(*array.shape)
        self.strides = (ctypes.c_int64 * array.ndim)(*(n // array.itemsize for n in array.strides))
        # NumPy calls the deleter, and an unconsumed capsule its destructor. Either must be once.
        self.free = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(self.frees.append)
        free = ctypes.cast(self.free, ctypes.c_void_p)
        described = {
            "data": address(array),
            "device_type": 1,
            "ndim": array.ndim,
            "code": KINDS[array.dtype.name].dlpack,
            "bits": array.itemsize * 8,
            "lanes": 1,
            "shape": ctypes.addressof(self.shape),
            "strides": ctypes.addressof(self.strides),
        }
        tensor = dlpack._Tensor(**described | fields)
        self.managed = dlpack._Versioned(1, 1, None, free, flags, tensor)
        destructor = None if dlpack._IMPORTS_VERSIONED else free
        pointer = ctypes.addressof(self.managed)
        self.capsule = self.new_capsule(pointer, b"dltensor_versioned", destructor)

    def __del__(self):
        self.capsule = None  # before its destructor goes


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("read_only", [False, True])
def test_a_versioned_capsule_is_shared_and_freed_once(name, read_only):
    array = np.ones((4, 6), numpy_dtype(name))[::-1, ::2]
    producer = Producer(array, flags=read_only)
    view = tl.from_dlpack(producer.capsule).numpy()
    assert (view.dtype, view.strides, address(view)) == (array.dtype, array.strides, address(array))
    assert view.flags.writeable != read_only
    with pytest.raises(tl.InvalidInput, match="already consumed"):
        tl.from_dlpack(producer.capsule)
    producer.capsule = None
    assert not producer.frees
    del view
    assert len(producer.frees) == 1


@pytest.mark.parametrize(
    ("shape", "fields", "expected"),
    [
        ((2, 2), {"strides": None, "byte_offset": 8}, [[1, 2], [3, 4]]),
        ((), {"shape": None, "strides": None}, 0),
        ((2, 0), {"data": 0}, [[], []]),
    ],
)
def test_the_optional_fields_of_a_versioned_capsule(shape, fields, expected):
    producer = Producer(np.ndarray(shape, "i8", np.arange(8)), **fields)
    assert tl.from_dlpack(producer.capsule).tolist() == expected


@pytest.mark.parametrize("fields", [{"ndim": 99}, {"lanes": 2}, {"device_type": 2}])
def test_a_refused_versioned_capsule_stays_its_producers(fields):
    producer = Producer(np.ones(2), **fields)
    with pytest.raises(tl.TensorlibError):
        tl.from_dlpack(producer.capsule)
    assert "used" not in repr(producer.capsule) and not producer.frees
