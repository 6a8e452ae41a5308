"""A tensor as the array of another library. Each conversion starts from its NumPy array."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ._core.dtype import Array
from ._core.errors import CopyRequired
from ._interop import arrow, dlpack, jax, tensorflow, torch
from ._view import View

if TYPE_CHECKING:
    # To a type checker, each of these is Any where its library is missing or has no annotations.
    from jax import Array as JaxArray  # type: ignore[import-not-found, unused-ignore]
    from pyarrow import Array as ArrowArray  # type: ignore[import-untyped, unused-ignore]
    from tensorflow import Tensor as TensorFlowTensor  # type: ignore[import, unused-ignore]
    from torch import Tensor as TorchTensor  # type: ignore[import-not-found, unused-ignore]
else:
    ArrowArray = JaxArray = TensorFlowTensor = TorchTensor = Any


class Exports(View):
    __slots__ = ()
    numpy: Callable[..., Array]
    _is_copy_on_write: Callable[[], bool]

    def torch(self, copy: bool | None = None) -> TorchTensor:
        """The same memory as a `torch.Tensor`, which keeps that memory alive.

        Writes to the result reach the store if this tensor is writable. torch has no read-only
        tensors, so otherwise a write changes a private copy of the pages that it touches, which
        only views from the same `get` see. With `connect(copy_on_write=False)`, such a write ends
        the process instead.

        torch cannot share negative strides or unaligned elements, so those views are copied. The
        copy of a writable view raises `CopyRequired` on a write, which would otherwise be lost.

        Args:
            copy: `None` copies only what cannot be shared, `False` never copies, and `True`
                always gives a private copy that you may write to.

        Raises:
            CopyRequired: `copy` is `False` and the view cannot be shared.
            UnsupportedType: torch does not have the dtype.
        """
        is_ready = self._memory is self._source.memory
        return torch.export(self._array if is_ready else self.numpy(), copy)

    def jax(self, copy: bool | None = None) -> JaxArray:
        """The same memory as a `jax.Array`, which keeps it alive and cannot be written to.

        JAX shares a view that starts on a 64-byte boundary and has no gaps, repeats or negative
        strides. It assumes that values never change, so take a mutable tensor with `copy=True`.

        Args:
            copy: `None` copies only what cannot be shared, `False` never, and `True` always.

        Raises:
            CopyRequired: `copy` is `False` and the view cannot be shared.
            UnsupportedType: JAX would narrow a 64-bit dtype, as `jax_enable_x64` is off.
        """
        return jax.export(self.numpy(), copy)

    def tensorflow(self, copy: bool | None = None) -> TensorFlowTensor:
        """The same memory as a `tf.Tensor`, which keeps it alive and cannot be written to.

        TensorFlow shares a row-major view that starts on a 64-byte boundary. It assumes that
        values never change, so take a mutable tensor with `copy=True`.

        Args:
            copy: `None` copies only what cannot be shared, `False` never, and `True` always.

        Raises:
            CopyRequired: `copy` is `False` and the view cannot be shared.
            UnsupportedType: The dtype is a float8.
        """
        return tensorflow.export(self.numpy(), copy)

    def arrow(self, copy: bool | None = None) -> ArrowArray:
        """The same memory as a `pyarrow.Array`, which keeps it alive and cannot be written to.

        It has a row for each index of the first axis. With more axes than one, its type is
        `arrow.fixed_shape_tensor`. Arrow shares a row-major view of anything but booleans.

        Args:
            copy: `None` copies only what cannot be shared, `False` never, and `True` always.

        Raises:
            CopyRequired: `copy` is `False` and the view cannot be shared.
            UnsupportedType: The dtype is complex, `bfloat16` or a float8, the tensor has no axes,
                or its rows have no elements.

        Example:
            >>> store.share(np.arange(3)).arrow().to_pylist()
            [0, 1, 2]
        """
        return arrow.export(self.numpy(), copy)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        array = self.numpy()
        if copy is False and dtype is not None and np.dtype(dtype) != array.dtype:
            raise CopyRequired(f"converting {array.dtype} to {np.dtype(dtype)} takes a copy")
        return (np.array if copy else np.asarray)(array, dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CPU

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if stream is not None or (dl_device is not None and tuple(dl_device) != dlpack.CPU):
            raise CopyRequired("the tensor is in host memory; import it with no stream or device")
        versioned = max_version is not None and max_version[0] >= 1
        return dlpack.export(self.numpy(), copy, versioned, self._is_copy_on_write())
