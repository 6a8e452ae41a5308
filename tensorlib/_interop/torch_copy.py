"""A torch tensor that refuses writes, for a writable view that torch cannot share.

This module imports torch, so it is imported only when such a view is exported.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from .._core.errors import CopyRequired

# torch treats every subclass differently in these.
_AS_PLAIN = ("__deepcopy__", "__format__", "__reduce_ex__", "__repr__")


class ReadOnlyCopy(torch.Tensor):  # type: ignore[misc]
    """Its views are read-only too. Whatever else is computed from it is an ordinary tensor."""

    undo: Callable[[], None]  # gives the copy the view's values again

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        copies = list(_copies_in([args, [*(kwargs or {}).values()]]))
        with torch.DisableTorchFunctionSubclass():
            if getattr(func, "__name__", None) in _AS_PLAIN:
                args = (args[0].as_subclass(torch.Tensor), *args[1:])
            # torch counts the writes to each tensor, by whichever function they are made.
            versions = [copy._version for copy in copies]
            result = func(*args, **kwargs or {})
            for copy, version in zip(copies, versions, strict=True):
                if copy._version != version:
                    copy.undo()
                    raise CopyRequired(
                        "torch could not share this view, so the write would go to a copy and be "
                        "lost; write to the Tensor or its .numpy(), or call .torch(copy=True)"
                    )
            return _protect(result, copies)


def _copies_in(value: Any) -> Iterator[Any]:
    if isinstance(value, ReadOnlyCopy):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _copies_in(item)


def _protect(result: Any, copies: list[Any]) -> Any:
    """Make read-only whatever in a function's result is a view of one of its arguments."""
    if type(result) in (list, tuple):
        return type(result)(_protect(item, copies) for item in result)
    if isinstance(result, np.ndarray) and isinstance(result.base, torch.Tensor):
        result.flags.writeable = False
    elif type(result) is torch.Tensor and result.layout == torch.strided:
        for copy in copies:
            if result.untyped_storage().data_ptr() == copy.untyped_storage().data_ptr():
                return _read_only(result, copy.undo)
    return result


def _read_only(tensor: Any, undo: Callable[[], None]) -> Any:
    result = tensor.as_subclass(ReadOnlyCopy)
    result.undo = undo
    return result


def read_only_copy(capsule: Any, undo: Callable[[], None]) -> Any:
    with torch.inference_mode(False):  # in that mode, writes to a new tensor are not counted
        return _read_only(torch.from_dlpack(capsule), undo)
