"""Reading a dtype from the `descr` of a .npy header or a column, which may come from anyone.

NumPy's own reader divides by zero for `M8[s/0]`, which ends the process, and lets the size of a
record overflow, which puts its fields outside the array.
"""

import math
from typing import Any

import numpy as np

from . import limits
from .dtype import DType


def dtype_of(descr: Any) -> DType:
    """It raises ValueError for all but a sound dtype."""
    try:
        _check_form(descr, limits.NESTING)
        dtype: DType = np.lib.format.descr_to_dtype(descr)
    except (TypeError, SyntaxError, OverflowError, Warning) as error:
        raise ValueError(str(error)) from None
    _check_sizes(dtype)
    return dtype


def _check_form(descr: Any, depth: int) -> None:
    if type(descr) is str and "/" not in descr:
        return
    if type(descr) is tuple and depth:  # a type with a shape
        descr = [("", *descr)]
    if type(descr) is not list or not depth:
        raise ValueError("it is not a description of a dtype")
    for name, inner, *shapes in descr:
        names = name if type(name) is tuple else (name,)  # a title, and a name
        lengths = [n for shape in shapes for n in (shape if type(shape) is tuple else (shape,))]
        if {*map(type, names)} - {str} or {*map(type, lengths)} - {int}:
            raise ValueError("a field's name is not a string, or its shape is not integers")
        _check_form(inner, depth - 1)


def _check_sizes(dtype: DType) -> None:
    size, base = dtype.itemsize, dtype.base
    fields = (dtype.fields or {}).values()
    if (
        size < 0
        or size != base.itemsize * math.prod(dtype.shape)
        or any(not 0 <= offset <= size - field.itemsize for field, offset, *_ in fields)
        or (dtype.kind in "Mm" and np.datetime_data(dtype)[1] < 1)
    ):
        raise ValueError("its size is out of range")
    for inner in [base] if dtype.subdtype else [dtype[name] for name in dtype.names or ()]:
        _check_sizes(inner)
