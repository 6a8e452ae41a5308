"""Where a Tensor stands in for an array, it gives NumPy's result or raises."""

import copy
import math
import random
import statistics

import ml_dtypes
import numpy as np
import pytest
from support import address, need

import tensorlib as tl

ARRAYS = [
    np.array([3, 1, 3], "i4"),
    np.array([1, 2, 1], "u1"),
    np.array([2**60 + 1, 1, 2]),
    np.array([0.1, 2.5, -1.5], "f4"),
    np.array([True, False, True]),
    np.array([1 + 2j, 0, 1], "c8"),
    np.array([1.5, 2, 0.1], ml_dtypes.bfloat16),
    np.arange(6, dtype="i2").reshape(3, 2).T,
    np.zeros((0, 3), "i4"),
]
USES = """bytes(x); int.from_bytes(x); round(x); round(x, 1); divmod(x, 2); divmod(7, x)
    pow(x, 2, 5); pow(2, x); sum(x); min(x); max(x); sorted(x); list(reversed(x)); list(x); int(x)
    float(x); complex(x); bool(x); any(x); hex(x); f"{x:.2f}"; ",".join(map(str, x.reshape(-1)))
    math.floor(x); math.trunc(x); math.sqrt(x); math.fsum(x); statistics.median(x)
    3 in x; x + 1.5; x**-1
    copy.copy(x); np.array([x, x]); np.sum(x); np.squeeze(x); np.reshape(x, -1, order="F")
    np.moveaxis(x, 0, -1); np.unique(x); np.concatenate(x); np.arange(9)[x]; np.zeros_like(x)"""


def outcome(use, x):
    def plain(value):
        if isinstance(value, (list, tuple)):
            return [plain(item) for item in value]
        if isinstance(value, (tl.Tensor, np.ndarray, np.generic)):
            return value.dtype, value.shape, np.asarray(value).tobytes()
        return repr(value)

    modules = {"copy": copy, "math": math, "statistics": statistics}
    try:
        return plain(eval(use, {"x": x, "np": np, **modules}))
    except (TypeError, ValueError, LookupError, ArithmeticError, MemoryError):
        return None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("use", [use.strip() for use in USES.replace("\n", ";").split(";")])
def test_the_result_is_numpys(use):
    if use in ("bytes(x)", "x**-1") and np.__version__.startswith("1."):
        pytest.skip("NumPy 1 gives one result for a scalar and another for a 0-d array")
    pairs = [(array, tl.from_dlpack(array)) for array in ARRAYS]
    pairs += [(array[0], tensor[0]) for array, tensor in pairs if array.ndim == 1]
    results = [(outcome(use, array), outcome(use, tensor)) for array, tensor in pairs]
    if not any(expected for expected, _ in results):
        assert not any(found for _, found in results)
    elif use != "math.trunc(x)":
        assert any(found for _, found in results)
    for expected, found in results:
        assert found == expected or None in (found, expected)


def test_a_shallow_copy_has_memory_of_its_own(store):
    tensor = store.share(np.zeros(2), mutable=True)
    copy.copy(tensor)[:] = 1
    assert tensor.tolist() == [0, 0]


def test_a_tensor_hashes_by_identity_whatever_is_written_to_it(store):
    tensor = store.share(np.zeros(2), mutable=True)
    keys = [tensor, tensor[0], tensor[1], store.share(0.0), store.share(0.0)]
    places = {key: place for place, key in enumerate(keys)}
    tensor[:] = 7
    assert [places[key] for key in keys] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    "program",
    [
        "random.Random(0).shuffle(x)",
        "random.Random(0).shuffle(x[::-2])",
        "x[0], x[-1] = x[-1], x[0]",
        "x[0], x[1], x[2] = x[1], x[2], x[0]",
        "x[0], y[1, 1] = y[1, 1], x[0]",
        "y[0, 1], y.T[0, 1] = y[1, 0], y[0, 1]",
        "x[0], x[1] = x[0] + x[1], x[0]",
        "first = x[0]; x[:-1] = x[1:]; x[-1] = first",
        "old = x[1]; x[1] += 5; x[2] = old",
        "old = x[1]; x *= 3; x[2:4] = [old, 0]",
        "x[:3] = x[2], x[1], x[0]",
        "y[:] = [[y[1, 1], y[1, 0]], [y[0, 1], y[0, 0]]]",
        "for i, item in enumerate(list(x)[::-1]): x[i] = item",
        "view = x[0, ...]; x[0] = 9; x[1] = view",
        "item = x[0]; x[0] = 9; x[1] = x[0]",
    ],
)
@pytest.mark.parametrize("stored", [False, True])
def test_elements_are_assigned_as_they_were_taken(store, program, stored):
    arrays = {"x": np.arange(1, 9, dtype="i2"), "y": np.arange(4.0).reshape(2, 2)}
    if stored:
        tensors = dict(store.share(arrays, mutable=True))
    else:
        tensors = {name: tl.from_dlpack(array).copy() for name, array in arrays.items()}
    for scope in (arrays, tensors):
        exec(program, {"random": random, **scope})
    for name, array in arrays.items():
        assert tensors[name].tolist() == array.tolist()


def test_an_element_is_still_a_view(store):
    tensor = store.share(np.zeros(5), mutable=True)
    element = tensor[0]
    tl.attach(tensor.handle, writable=True)[0] = 1  # as another process would
    tensor[1] = element
    tensor[0] = 2
    assert element.item() == 2
    element += 1
    tensor[2] = element
    element = tensor[0]
    element[...] = 4
    tensor[3] = element
    element = tensor[0]
    element.numpy()[...] = 5
    tensor[4] = element
    assert tensor.tolist() == [5, 1, 3, 4, 5]


def test_a_conversion_that_may_not_copy_raises():
    with pytest.raises(ValueError, match="copy"):
        tl.from_dlpack(np.arange(3)).__array__("f4", copy=False)


def test_scipy_shares_the_parts_of_a_sparse_matrix(store):
    sparse = need("scipy.sparse")
    matrix = sparse.csr_array(np.ones((30, 30)))
    parts = {name: getattr(matrix, name) for name in ("data", "indices", "indptr")}
    bundle = store.share(parts)
    for arrays in (
        [store.share(part).numpy() for part in parts.values()],
        [np.asarray(tensor) for tensor in bundle.values()],
        list(bundle.numpy().values()),
    ):
        shared = sparse.csr_array(tuple(arrays), shape=matrix.shape, copy=False)
        assert [address(getattr(shared, name)) for name in parts] == list(map(address, arrays))
        with pytest.raises(ValueError, match="WRITEABLE"):
            arrays[0].flags.writeable = True
