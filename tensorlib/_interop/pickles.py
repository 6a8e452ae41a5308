"""Pickling with the memory of arrays and torch storages kept outside the pickle.

Stored pickles name the functions at the end of this file, so they keep their place and arguments.
"""

import copyreg
import io
import pickle
import sys
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np

from .._core.dtype import Array
from .._core.errors import TensorlibError, UnsupportedType
from .._core.memory import as_buffer
from . import torch as torch_adapter

_PICKLING = ("__reduce_ex__", "__reduce__", "__setstate__")


class Memory:
    """One of torch's storages, with the tensors that show it. It unpickles as a storage."""

    def __init__(self, storage: Any) -> None:
        self._storage = storage
        self._address: int = storage.data_ptr()
        self.key: int = storage._cdata  # noqa: SLF001
        self.views: dict[object, Any] = {}

    def is_barely_used(self) -> bool:
        shown = sum(view.nbytes for view in self.views.values())
        return bool(self.views and 2 * shown < self._storage.nbytes())

    def has_moved(self) -> bool:
        """torch frees the memory of a storage that is resized, whoever else refers to it."""
        return bool(self._storage.data_ptr() != self._address)

    def __reduce__(self) -> tuple[Any, ...]:
        import torch

        flat = torch.empty(0, dtype=torch.uint8, device="cpu").set_(self._storage.cpu())
        return _storage, (pickle.PickleBuffer(torch_adapter.to_array(flat, True).data),)


class Pickler(pickle.Pickler):
    """For one object. Tensors over the storages in `compact` are pickled as copies."""

    def __init__(self, compact: Collection[int] = ()) -> None:
        buffers: list[memoryview] = []
        self._file, self._buffers = io.BytesIO(), buffers
        super().__init__(self._file, 5, buffer_callback=lambda each: buffers.append(each.raw()))
        # Pickle ties by identity, so these give one Python object to each piece of memory.
        self._arrow_buffers: dict[tuple[int, int], Any] = {}
        self.storages: dict[int, Memory] = {}
        self._compact = compact

    def dumps(self, value: object) -> list[memoryview]:
        """The pickle, and then views of the object's own memory."""
        try:
            self.dump(value)
        except (TensorlibError, MemoryError):
            raise
        except Exception as error:  # classes refuse with errors of every type
            raise UnsupportedType(
                f"this {type(value).__name__} cannot be pickled: {error}; "
                "leave that part out, or store its data as arrays"
            ) from error
        return [self._file.getbuffer(), *self._buffers]

    def reducer_override(self, value: Any) -> Any:
        if type(value) in copyreg.dispatch_table:
            return NotImplemented
        if isinstance(value, np.ndarray):
            return _reduce_array(value)
        if pa := sys.modules.get("pyarrow"):
            if isinstance(value, pa.Array):
                return _reduce_arrow_array(value)
            if isinstance(value, pa.Buffer):  # such as a dictionary that many chunks share
                first = self._arrow_buffers.setdefault((value.address, value.size), value)
                return NotImplemented if first is value else (_same, (first,))
        if torch := sys.modules.get("torch"):
            if type(value) is torch.Tensor:
                return self._reduce_tensor(value)
            if type(value) is torch.storage.TypedStorage:  # whose untyped() warns
                return _typed_storage, (self._memory(value._untyped_storage), value.dtype)  # noqa: SLF001
            if type(value) is torch.UntypedStorage:  # torch's own loading gives a typed one too
                return _typed_storage, (self._memory(value), torch.uint8)
        models = sys.modules.get("transformers.modeling_utils")
        if models and isinstance(value, models.PreTrainedModel):
            make, arguments, *rest = value.__reduce_ex__(5)
            return _transformers_model, (make, arguments), *rest
        return NotImplemented

    def _reduce_tensor(self, tensor: Any) -> Any:
        import torch

        is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
        if tensor.is_meta or (is_dense and not torch_adapter.has_memory(tensor)):
            raise UnsupportedType(
                "a torch tensor in this object has no values, as it is on the meta device or its "
                "memory was freed; load the weights first"
            )
        if not is_dense:
            return NotImplemented
        memory = self._memory(tensor.untyped_storage())
        place = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        is_lazy = tensor.is_conj(), tensor.is_neg()
        view = place, tensor.dtype, is_lazy
        if memory.key in self._compact:
            if view not in memory.views:
                memory.views[view] = tensor.detach().clone()
            copy = memory.views[view].detach().requires_grad_(tensor.requires_grad)
            vars(copy).update(vars(tensor))
            return copy.__reduce_ex__(5)
        memory.views[view] = tensor
        if tensor.requires_grad or any(is_lazy) or vars(tensor):
            return NotImplemented
        return _tensor, (memory, tensor.dtype, *place)  # which loads faster than torch's own form

    def _memory(self, storage: Any) -> Memory:
        memory = Memory(storage)
        return self.storages.setdefault(memory.key, memory)


def _reduce_array(array: Array) -> Any:
    """NumPy itself copies a subclass into the pickle, and a strided array, times and bfloat16."""
    kind = np.ndarray if type(array) is np.memmap else type(array)
    has_own_way = any(getattr(kind, name) is not getattr(np.ndarray, name) for name in _PICKLING)
    if has_own_way or array.dtype.hasobject or not array.nbytes:
        return NotImplemented
    array = np.asarray(array)
    order = "F" if array.flags.fnc else "C"
    flat = np.ascontiguousarray(array.T if order == "F" else array).reshape(-1).view(np.uint8)
    return _array, (kind, array.shape, array.dtype, pickle.PickleBuffer(flat.data), order)


def _reduce_arrow_array(array: Any) -> Any:
    """pyarrow pickles all that a slice was cut from, and does so for each chunk of a column."""
    import pyarrow as pa

    with suppress(pa.ArrowException):  # some types cannot be measured, or joined
        if 2 * array.nbytes < array.get_total_buffer_size():
            return pa.concat_arrays([array]).__reduce__()
    return NotImplemented


def _same(value: Any) -> Any:
    return value


def _array(kind: type[Array], shape: tuple[int, ...], dtype: Any, buffer: Any, order: Any) -> Array:
    return np.ndarray.__new__(kind, shape, dtype, as_buffer(buffer), order=order)


def _storage(buffer: Any) -> Any:
    import torch

    if not buffer.nbytes:
        return torch.UntypedStorage(device="cpu")
    if buffer.readonly:  # of which frombuffer warns
        return torch_adapter.export(np.frombuffer(buffer, np.uint8), None).untyped_storage()
    return torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()


def _tensor(storage: Any, dtype: Any, *place: Any) -> Any:
    import torch

    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, *place)


def _typed_storage(untyped: Any, dtype: Any) -> Any:
    import torch

    return torch.storage.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)


def _transformers_model(make: Any, arguments: tuple[Any, ...]) -> Any:
    """Its `__init__`, which pickle skips, enters its class in a table of this process.

    Without that entry the model gives None for its hidden states and attentions.
    """
    model = make(*arguments)
    table = getattr(sys.modules["transformers.modeling_utils"], "_CAN_RECORD_REGISTRY", {})
    table.setdefault(str(type(model)), getattr(model, "_can_record_outputs", None))
    return model
