"""What is particular to JAX."""

import numpy as np
import pytest
from support import address
from support.frameworks import apart, pointer

import tensorlib as tl

pytestmark = pytest.mark.usefixtures("framework_processes")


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
def test_jax_from_dlpack_reads_any_writable_view(store):
    import jax

    tensor = store.share(np.arange(4, dtype="f4"), mutable=True)
    for view in (tensor[::-1], tensor[1:]):
        assert jax.numpy.from_dlpack(view).tolist() == view.tolist()
