"""Importing this module lets torch's `default_collate` make batches of tensors and bundles."""

import sys
from typing import Any

from ._bundle import Bundle
from ._tensor import Tensor


class _CollateRegistrar:
    """Adds Tensor and Bundle to `default_collate`'s table of types, once torch has made it.

    Importing torch takes seconds, so this waits on `sys.meta_path` for the program to do so. It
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


if not _register_collate():
    sys.meta_path.insert(0, _CollateRegistrar())
