"""The values that single elements had before an assignment replaced them.

NumPy's `a[i]` is a copy of one number, and `a[i], a[j] = a[j], a[i]` relies on that. A Tensor's
`t[i]` is a view, which the first assignment would change before the second reads it. So a write
first saves the value of each element that the program still holds.
"""

from weakref import WeakValueDictionary

import numpy as np

from ._core.dtype import Array, DType


class Element:
    """Shared by the `t[i]` of one position that were taken since it was last written."""

    saved: Array | None = None


class Elements(WeakValueDictionary[int, Element]):
    """The elements of one piece of memory that are in use, by their position in bytes."""

    def save(self, memory: Array, dtype: DType, first: int, end: int) -> None:
        """Call this before the bytes from `first` to `end` are written."""
        single = end - first == dtype.itemsize
        for position in [first] if single else [ref.key for ref in self.valuerefs()]:
            if first <= position < end and (element := self.pop(position, None)):
                element.saved = np.ndarray((), dtype, memory, position).copy()
