"""PyTorch."""

import sys
from functools import partial
from typing import Any

import numpy as np

from .. import _dlpack
from .._bundle import Bundle
from .._core.dtype import Array, kind_of
from .._core.errors import CopyRequired, UnsupportedType
from .._tensor import Tensor


def export(array: Array, copy: bool | None) -> Any:
    import torch

    name = kind_of(array.dtype).name
    if not hasattr(torch, name):
        raise UnsupportedType(f"torch has no {name}; convert .numpy() with .astype() first")
    obstacle = None
    if _dlpack.runs_backwards(array):
        obstacle = "torch cannot share a view with negative strides"
    elif not array.flags.aligned:
        obstacle = "torch cannot share elements that are not aligned to their size"
    result = _dlpack.shared_or_copied(array, copy, obstacle)
    # Every release of torch takes a legacy capsule, and none honours the read-only flag.
    capsule = _dlpack.to_capsule(result, versioned=False)
    if obstacle and array.flags.writeable and not copy:
        from .torch_copy import read_only_copy

        return read_only_copy(capsule, undo=partial(np.copyto, result, array))
    return torch.from_dlpack(capsule)


class _CollateRegistrar:
    """Adds Tensor and Bundle to ``default_collate``'s table of types, once torch has made it.

    Importing torch takes seconds, so this waits on ``sys.meta_path`` for the program to do so. It
    finds no module; it only looks for the table whenever a part of torch is imported.
    """

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name.startswith("torch."):
            _register_collate()


def _register_collate() -> bool:
    module = sys.modules.get("torch.utils.data._utils.collate")
    table = getattr(module, "default_collate_fn_map", None)
    if table is not None:
        table.setdefault(Tensor, _collate)
        table.setdefault(Bundle, _collate)
    return table is not None


def _collate(batch: Any, *, collate_fn_map: Any = None) -> Any:
    import torch
    from torch.utils.data._utils.collate import collate

    if isinstance(batch[0], Bundle):
        items = [dict(item) for item in batch]
    else:
        items = [
            item.torch() if isinstance(item, Tensor) else torch.as_tensor(item) for item in batch
        ]
    return collate(items, collate_fn_map=collate_fn_map)


def support_default_collate() -> None:
    if not _register_collate():
        sys.meta_path.insert(0, _CollateRegistrar())


def to_array(value: Any, may_copy: bool) -> Array:
    import torch

    if value.is_meta or value.is_nested or value.is_quantized or value.layout != torch.strided:
        raise UnsupportedType(
            "sparse, nested, quantized and meta torch tensors have no dense values to share; "
            "use .to_dense(), .to_padded_tensor() or .dequantize(), or load the weights"
        )
    if torch.nn.parameter.is_lazy(value) or not _has_memory(value):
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
    return _dlpack.from_capsule(_dlpack.request_capsule(value))


def _has_memory(value: Any) -> bool:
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
