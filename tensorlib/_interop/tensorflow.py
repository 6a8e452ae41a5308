"""TensorFlow."""

from typing import Any

import numpy as np

from .._core.dtype import KINDS, Array, kind_of
from .._core.errors import UnsupportedType
from .._core.memory import address_of
from . import dlpack


def export(array: Array, copy: bool | None) -> Any:
    import tensorflow as tf

    name = kind_of(array.dtype).name
    if name.startswith("float8"):
        raise UnsupportedType(f"TensorFlow cannot import {name}; convert it with .astype() first")
    obstacle = None
    if not array.flags.c_contiguous:
        obstacle = "TensorFlow shares only compact row-major views"
    elif array.size and address_of(array) % dlpack.ALIGNMENT:
        obstacle = "TensorFlow shares only a view that starts on a 64-byte boundary"
    array = dlpack.shared_or_copied(array, copy, obstacle)
    return tf.experimental.dlpack.from_dlpack(dlpack.to_capsule(array, versioned=False))


def to_array(value: Any, may_copy: bool) -> Array:
    import tensorflow as tf

    if not isinstance(value, (tf.Tensor, tf.Variable)):
        raise UnsupportedType(f"{type(value).__name__} is not a dense tensor; convert it first")
    if value.dtype.name not in KINDS:  # exporting a string tensor aborts the process
        raise UnsupportedType(f"TensorFlow {value.dtype.name} tensors are not supported")
    value = tf.convert_to_tensor(value)
    if tf.is_symbolic_tensor(value):
        raise UnsupportedType("a symbolic tensor has no values; put it outside tf.function")
    if may_copy and (value.dtype.name.startswith("float8") or "CPU" not in value.device):
        return np.asarray(value.numpy())
    return dlpack.from_capsule(dlpack.request_capsule(value))
