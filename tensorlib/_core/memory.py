"""Arrays over raw addresses."""

from typing import Any

import numpy as np

from .dtype import Array


class Alias:
    """What NumPy makes an array from. The array keeps ``owner`` alive."""

    def __init__(self, owner: object, interface: dict[str, Any]) -> None:
        self.owner = owner
        self.__array_interface__ = interface


def bytes_at(address: int, size: int, owner: object, *, writable: bool) -> Array:
    """A byte array over raw memory, which keeps ``owner`` alive."""
    interface = {"data": (address, not writable), "shape": (size,), "typestr": "|u1", "version": 3}
    return np.asarray(Alias(owner, interface))


def address_of(array: Array) -> int:
    address: int = array.__array_interface__["data"][0]
    return address
