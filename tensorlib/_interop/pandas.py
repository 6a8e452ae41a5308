"""pandas. Its own conversion to an array turns integers into floats, which rounds large ones."""

from typing import Any

import numpy as np

from .._core.dtype import Array
from .._core.errors import CopyRequired, InvalidInput, UnsupportedType


def to_array(value: Any, may_copy: bool) -> Array:
    import pandas as pd

    if isinstance(value, pd.DataFrame):
        raise UnsupportedType(
            "a data frame is not one array; put it on its own or in a dict, or pass "
            "frame.to_numpy()"
        )
    if not may_copy:
        raise CopyRequired("pandas does not support DLPack; pass .to_numpy(), or use Store.put")
    if not isinstance(value, (pd.Series, pd.Index, pd.api.extensions.ExtensionArray)):
        raise UnsupportedType(f"pandas' {type(value).__name__} is not an array or a data frame")
    dtype = value.dtype.subtype if isinstance(value.dtype, pd.SparseDtype) else None
    has_nan = isinstance(value.dtype, np.dtype) or (dtype is not None and dtype.kind in "fc")
    if not has_nan and np.any(pd.isna(value)):
        raise InvalidInput("the column has missing values; fill or drop them first")
    return np.asarray(value, dtype)
