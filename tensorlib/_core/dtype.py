"""The one table of element types, with each type's name in DLPack and safetensors."""

from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from . import limits
from .errors import LimitExceeded, UnsupportedType
from .text import quoted

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]

_version = np.lib.NumpyVersion(np.__version__)
NUMPY = (_version.major, _version.minor, _version.bugfix)
NUMPY_AXES = limits.RANK if NUMPY >= (2,) else 32


def check_axes(count: int) -> None:
    """Refuse a tensor that a store can hold, but this process's NumPy cannot."""
    if NUMPY_AXES < count <= limits.RANK:
        raise LimitExceeded(
            f"the tensor has {count} axes, and NumPy {np.__version__} allows {NUMPY_AXES}; "
            "install NumPy 2, or index, squeeze or reshape the tensor to fewer"
        ) from None


class Kind(NamedTuple):
    name: str
    itemsize: int
    dlpack: int
    safetensors: str | None

    @property
    def extended(self) -> bool:
        """Whether NumPy knows this type only through ml_dtypes."""
        return self.name.startswith(("bfloat", "float8"))


KINDS = {
    kind.name: kind
    for kind in (
        Kind("bool", 1, 6, "BOOL"),
        Kind("int8", 1, 0, "I8"),
        Kind("int16", 2, 0, "I16"),
        Kind("int32", 4, 0, "I32"),
        Kind("int64", 8, 0, "I64"),
        Kind("uint8", 1, 1, "U8"),
        Kind("uint16", 2, 1, "U16"),
        Kind("uint32", 4, 1, "U32"),
        Kind("uint64", 8, 1, "U64"),
        Kind("float16", 2, 2, "F16"),
        Kind("float32", 4, 2, "F32"),
        Kind("float64", 8, 2, "F64"),
        Kind("complex64", 8, 5, "C64"),
        Kind("complex128", 16, 5, None),
        Kind("bfloat16", 2, 4, "BF16"),
        Kind("float8_e3m4", 1, 7, None),
        Kind("float8_e4m3", 1, 8, None),
        Kind("float8_e4m3b11fnuz", 1, 9, None),
        Kind("float8_e4m3fn", 1, 10, "F8_E4M3"),
        Kind("float8_e4m3fnuz", 1, 11, "F8_E4M3FNUZ"),
        Kind("float8_e5m2", 1, 12, "F8_E5M2"),
        Kind("float8_e5m2fnuz", 1, 13, "F8_E5M2FNUZ"),
        Kind("float8_e8m0fnu", 1, 14, "F8_E8M0"),
    )
}

_AS_COLUMN = "make a NumPy array of the values and put that, which gives a Column"
_AS_TEXT = "put a NumPy array or a flat list of them, or use tl.column, which gives a Column"
_REFUSED = {
    "O": ("object", "convert the values to numbers, or use tl.column or tl.pickled"),
    "U": ("string", _AS_TEXT),
    "S": ("string", _AS_TEXT),
    "T": ("string", _AS_TEXT),
    "M": ("datetime", _AS_COLUMN),
    "m": ("timedelta", _AS_COLUMN),
}


@cache
def numpy_dtype(name: str) -> DType:
    """The NumPy dtype of a name in the table."""
    if KINDS[name].extended:
        import ml_dtypes  # slow to import, and most programs never need it

        dtype: DType = np.dtype(getattr(ml_dtypes, name))
        return dtype
    return np.dtype(name)


_known: dict[DType, Kind] = {}


def kind_of(dtype: DType) -> Kind:
    """The table's row for a NumPy dtype of either byte order."""
    kind = _known.get(dtype)  # dtype.name is computed in Python on every call
    if kind is not None:
        return kind
    if dtype.name in KINDS and dtype.names is None:
        return _known.setdefault(dtype, KINDS[dtype.name])
    if dtype.names is not None:
        what, remedy = "structured", _AS_COLUMN
    else:
        what, remedy = _REFUSED.get(dtype.kind, (dtype.name, "convert it with .astype() first"))
    raise UnsupportedType(
        f"{what} arrays (dtype {quoted(str(dtype))}) are not supported as tensors; {remedy}"
    )


def resolve(spec: object) -> DType:
    """The dtype that a user means by a name, a NumPy type or a framework's dtype."""
    if type(spec).__module__.partition(".")[0] in ("torch", "tensorflow"):
        spec = getattr(spec, "name", None) or str(spec).removeprefix("torch.")
    if isinstance(spec, str) and spec in KINDS:
        return numpy_dtype(spec)
    try:
        # NumPy would read None as float64, and end the process for "M8[s/0]".
        if spec is None or (isinstance(spec, str) and "/" in spec):
            raise TypeError
        dtype: DType = np.dtype(spec)  # type: ignore[call-overload]
    except (TypeError, ValueError, SyntaxError):
        raise UnsupportedType(
            f"{quoted(spec)} is not a dtype; use one of {', '.join(KINDS)}"
        ) from None
    kind_of(dtype)
    return dtype


def native(dtype: DType) -> DType:
    return numpy_dtype(kind_of(dtype).name)


def as_bits(array: Array) -> Array:
    """The same memory in a type that NumPy itself can export and copy without the GIL."""
    return array.view(f"u{array.itemsize}") if kind_of(array.dtype).extended else array


def import_pyarrow() -> Any:
    """pyarrow 26 needs NumPy 2 but does not declare it, so pip installs it beside NumPy 1."""
    try:
        import pyarrow
    except ImportError as error:
        remedy = "install it" if NUMPY >= (2,) else "beside NumPy 1, install 'pyarrow<26'"
        raise UnsupportedType(
            f"columns, Arrow and Parquet need pyarrow, which does not load ({error}); {remedy}"
        ) from None
    return pyarrow
