"""JAX."""

from typing import Any

import numpy as np

from .._core.dtype import Array, kind_of
from .._core.errors import UnsupportedType
from .._core.memory import address_of
from . import dlpack


class _Producer:
    def __init__(self, array: Array) -> None:
        self._array = array

    def __dlpack__(self, **options: Any) -> Any:
        return dlpack.to_capsule(self._array, versioned=False)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CPU


def export(array: Array, copy: bool | None) -> Any:
    import jax

    narrowed = jax.dtypes.canonicalize_dtype(array.dtype)
    if narrowed != array.dtype:
        raise UnsupportedType(
            f"JAX would narrow {array.dtype} to {narrowed} and change values; call "
            f"jax.config.update('jax_enable_x64', True), or store the tensor as {narrowed}"
        )
    slowest_first = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
    obstacle = None
    if not array.transpose(slowest_first).flags.c_contiguous:
        obstacle = "JAX cannot share a view with gaps, repeats or negative strides"
    elif array.size and address_of(array) % dlpack.ALIGNMENT:
        obstacle = "JAX shares only a view that starts on a 64-byte boundary"
    # JAX ignores its own copy=True, so any copy is made here.
    return jax.numpy.from_dlpack(_Producer(dlpack.shared_or_copied(array, copy, obstacle)))


def to_array(value: Any, may_copy: bool) -> Array:
    import jax

    if not isinstance(value, jax.Array) or isinstance(value, jax.core.Tracer):
        raise UnsupportedType(
            f"a JAX {type(value).__name__} has no values; pass an array, outside jax.jit"
        )
    if value.is_deleted():
        raise UnsupportedType("this JAX array was deleted or donated; put it before that")
    if not isinstance(value.dtype, np.dtype):
        raise UnsupportedType("a JAX random key is not a tensor; pass jax.random.key_data(key)")
    kind_of(value.dtype)
    if may_copy:  # shares on the CPU; gathers from other devices and shards
        return np.asarray(value)
    return dlpack.from_capsule(dlpack.request_capsule(value))
