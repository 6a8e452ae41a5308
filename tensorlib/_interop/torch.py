"""PyTorch."""

from functools import cache, partial
from typing import Any

import numpy as np

from .._core.dtype import Array, kind_of
from .._core.errors import CopyRequired, UnsupportedType
from .._core.memory import as_writable
from . import dlpack


@cache
def _from_numpy() -> Any:
    import torch

    return torch.from_numpy


def export(array: Array, copy: bool | None) -> Any:
    # This takes a fraction of DLPack's time, but warns of a read-only array.
    if not copy and (alias := as_writable(array)) is not None:
        try:
            return _from_numpy()(alias)
        except (RuntimeError, TypeError, ValueError):
            pass  # negative strides, or a torch that is too old for the dtype or for this NumPy
    import torch

    name = kind_of(array.dtype).name
    if not hasattr(torch, name):
        raise UnsupportedType(f"torch has no {name}; convert .numpy() with .astype() first")
    obstacle = None
    if dlpack.runs_backwards(array):
        obstacle = "torch cannot share a view with negative strides"
    elif not array.flags.aligned:
        obstacle = "torch cannot share elements that are not aligned to their size"
    result = dlpack.shared_or_copied(array, copy, obstacle)
    # Every release of torch takes a legacy capsule, and none honours the read-only flag.
    capsule = dlpack.to_capsule(result, versioned=False)
    if obstacle and array.flags.writeable and not copy:
        from .torch_copy import read_only_copy

        return read_only_copy(capsule, undo=partial(np.copyto, result, array))
    return torch.from_dlpack(capsule)


def to_array(value: Any, may_copy: bool) -> Array:
    import torch

    if value.is_meta or value.is_nested or value.is_quantized or value.layout != torch.strided:
        raise UnsupportedType(
            "sparse, nested, quantized and meta torch tensors have no dense values to share; "
            "use .to_dense(), .to_padded_tensor() or .dequantize(), or load the weights"
        )
    if torch.nn.parameter.is_lazy(value) or not has_memory(value):
        raise UnsupportedType(
            f"this torch {type(value).__name__} has no plain memory of its own: it is lazy, "
            "sharded, masked, traced or freed; pass an ordinary tensor of its values"
        )
    value = value.detach()
    # DLPack cannot carry torch's lazy conjugation and negation: the signs would flip.
    if value.is_conj() or value.is_neg() or value.device.type != "cpu":
        if not may_copy:
            raise CopyRequired(
                "this torch tensor is lazily conjugated or negated, or not on the CPU; "
                "call .cpu().resolve_conj().resolve_neg() first"
            )
        value = value.cpu().resolve_conj().resolve_neg()
    if not may_copy:
        # Exporting a storage to NumPy makes resize_ raise, where it would free our memory.
        torch.empty(0, dtype=torch.uint8).set_(value.untyped_storage()).numpy()
    return dlpack.from_capsule(dlpack.request_capsule(value))


def has_memory(value: Any) -> bool:
    """torch exports any pointer, even one that would crash the first read."""
    import torch

    if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False  # a wrapper round other tensors
    if not value.numel():
        return True
    axes = zip(value.shape, value.stride(), strict=True)
    end = value.storage_offset() + 1 + sum((length - 1) * stride for length, stride in axes)
    try:
        storage = value.untyped_storage()
        return bool(storage.data_ptr() and end * value.element_size() <= storage.nbytes())
    except RuntimeError:
        return False
