"""Pickling with the memory of arrays and torch storages kept outside the pickle.

Stored pickles name `_storage` and `_typed_storage`, so both keep their place and arguments.
"""

import io
import pickle
import sys
from typing import Any

import numpy as np

from .._core.dtype import Array
from .._core.errors import TensorlibError, UnsupportedType
from . import torch as torch_adapter


class Pickler(pickle.Pickler):
    def __init__(self) -> None:
        buffers: list[memoryview] = []
        self._file, self._buffers = io.BytesIO(), buffers
        super().__init__(self._file, 5, buffer_callback=lambda each: buffers.append(each.raw()))
        # One Python object for each of torch's storages, so that tensors that share one stay tied.
        self._storages: dict[int, Any] = {}

    def dumps(self, value: object) -> list[memoryview]:
        """The pickle, and then views of the object's own memory."""
        try:
            self.dump(value)
        except TensorlibError:
            raise
        except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
            raise UnsupportedType(
                f"this {type(value).__name__} cannot be pickled: {error}; "
                "leave that part out, or store its data as arrays"
            ) from error
        return [self._file.getbuffer(), *self._buffers]

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray or kind is np.memmap:
            return NotImplemented if value.dtype.hasobject else _reduce_array(np.asarray(value))
        if torch := sys.modules.get("torch"):
            if kind is torch.storage.TypedStorage:
                untyped = value._untyped_storage  # noqa: SLF001  # untyped() warns
                untyped = self._storages.setdefault(untyped._cdata, untyped)  # noqa: SLF001
                return _typed_storage, (untyped, value.dtype)
            if kind is torch.UntypedStorage:
                if value.device.type == "meta":
                    raise UnsupportedType("a meta tensor has no values; load the weights first")
                flat = torch.empty(0, dtype=torch.uint8).set_(value.cpu())
                return _storage, (pickle.PickleBuffer(torch_adapter.to_array(flat, True).data),)
        return NotImplemented


def _reduce_array(array: Array) -> Any:
    """NumPy itself puts an array inside the pickle if it is strided, or of times or bfloat16."""
    if not array.nbytes:
        return NotImplemented
    order = "F" if array.flags.fnc else "C"
    flat = np.ascontiguousarray(array.T if order == "F" else array).reshape(-1).view(np.uint8)
    return np.ndarray, (array.shape, array.dtype, pickle.PickleBuffer(flat.data), 0, None, order)


def _storage(buffer: Any) -> Any:
    import torch

    flat = np.frombuffer(buffer, np.uint8)
    return (
        torch_adapter.export(flat, None).untyped_storage() if flat.size else torch.UntypedStorage()
    )


def _typed_storage(untyped: Any, dtype: Any) -> Any:
    import torch

    return torch.storage.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)
