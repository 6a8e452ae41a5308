"""Where a Tensor stands in for an array, it gives NumPy's result or raises."""

import collections
import copy
import math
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
    math.floor(x); math.trunc(x); math.sqrt(x); math.fsum(x); statistics.median(x); len(set(x))
    x in {1, 3}; sorted(collections.Counter(x).values()); 3 in x; x + 1.5; x**-1
    copy.copy(x); np.array([x, x]); np.sum(x); np.squeeze(x); np.reshape(x, -1, order="F")
    np.moveaxis(x, 0, -1); np.unique(x); np.concatenate(x); np.arange(9)[x]; np.zeros_like(x)"""


def outcome(use, x):
    def plain(value):
        if isinstance(value, (list, tuple)):
            return [plain(item) for item in value]
        if isinstance(value, (tl.Tensor, np.ndarray, np.generic)):
            return value.dtype, value.shape, np.asarray(value).tobytes()
        return repr(value)

    modules = {"collections": collections, "copy": copy, "math": math, "statistics": statistics}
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


def test_an_element_that_is_nan_keeps_its_hash():
    element = tl.from_dlpack(np.array([np.nan]))[0]
    floats = [(hash(element), float(element)) for _ in range(5)]
    assert len({hashed for hashed, _ in floats}) == 1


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
