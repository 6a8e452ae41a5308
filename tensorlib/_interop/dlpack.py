"""DLPack capsules in both directions.

NumPy makes and consumes the capsules, and this module only patches their fields. A deleter
written with ctypes would crash when called during an exception or after Python has shut down.
Where NumPy is too old for a versioned capsule, we export a legacy one, and leave the freeing of an
imported one to its producer's destructor.
"""

import ctypes
import inspect
import sys
from typing import Any

import numpy as np

from .._core import limits
from .._core.dtype import KINDS, NUMPY, Array, DType, as_bits, check_axes, kind_of, numpy_dtype
from .._core.errors import CopyRequired, InvalidInput, UnsupportedType
from .._core.memory import Alias, address_of, aligned_bytes
from .._core.text import warn

CPU = (1, 0)
ALIGNMENT = 64
EXPORTS_VERSIONED = NUMPY >= (2, 1)

_IMPORTS_VERSIONED = NUMPY >= (2, 2, 5)  # earlier releases refuse them, or make them read-only
_HOST_DEVICES = (1, 3)  # CPU, and CUDA's page-locked host memory
_UNSIGNED = 1
_READ_ONLY = 1
_COPIED = 2
_BY_CODE = {(kind.dlpack, kind.itemsize * 8): kind for kind in KINDS.values()}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


def _python_api(name: str, *signature: Any) -> Any:
    """Our own prototype: the function objects on ctypes.pythonapi are shared with others."""
    return ctypes.PYFUNCTYPE(*signature)((name, ctypes.pythonapi))


_OBJECT, _POINTER, _TEXT = ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p
_capsule_name = _python_api("PyCapsule_GetName", _TEXT, _OBJECT)
_capsule_pointer = _python_api("PyCapsule_GetPointer", _POINTER, _OBJECT, _TEXT)

if not _IMPORTS_VERSIONED:
    _new_capsule = _python_api("PyCapsule_New", _OBJECT, _POINTER, _TEXT, _POINTER)
    _context = _python_api("PyCapsule_GetContext", _POINTER, _OBJECT)
    _destructor = _python_api("PyCapsule_GetDestructor", _POINTER, _OBJECT)
    _set_context = _python_api("PyCapsule_SetContext", ctypes.c_int, _OBJECT, _POINTER)
    _set_destructor = _python_api("PyCapsule_SetDestructor", ctypes.c_int, _OBJECT, _POINTER)
    _set_name = _python_api("PyCapsule_SetName", ctypes.c_int, _OBJECT, _TEXT)
    # A capsule only points to its name, and may outlive this module.
    _UNUSED, _USED = _NAMES = b"dltensor_versioned", b"used_dltensor_versioned"
    _python_api("Py_IncRef", None, _OBJECT)(_NAMES)


def aligned_copy(array: Array) -> Array:
    """A row-major copy on a 64-byte boundary, which every framework can share."""
    copy: Array = np.ndarray(array.shape, array.dtype, aligned_bytes(array.nbytes))
    np.copyto(as_bits(copy), as_bits(array))
    return copy


def shared_or_copied(array: Array, copy: bool | None, obstacle: str | None) -> Array:
    """Apply DLPack's `copy` argument, given what stands in the way of sharing, if anything."""
    if obstacle and copy is False:
        raise CopyRequired(f"{obstacle}; leave out copy=False, or call .copy() first")
    return aligned_copy(array) if copy or obstacle else array


def runs_backwards(array: Array) -> bool:
    axes = zip(array.shape, array.strides, strict=True)
    return array.size > 0 and any(length > 1 and stride < 0 for length, stride in axes)


def export(array: Array, copy: bool | None, versioned: bool, copy_on_write: bool) -> Any:
    """The capsule that a tensor's `__dlpack__` gives."""
    flagged = versioned and EXPORTS_VERSIONED  # whether it can say "read-only"
    obstacle = None
    if runs_backwards(array):
        # A producer cannot be sure who is asking, and torch aborts on these.
        obstacle = "negative strides cannot be shared by DLPack, though .numpy() shares them"
    elif not (flagged or array.flags.writeable or copy_on_write):
        obstacle = "a legacy DLPack capsule cannot mark this memory as read-only"
    elif not versioned and array.size and address_of(array) % ALIGNMENT:
        # TensorFlow aborts on these. A byte offset is no way out: older torch ignores it.
        obstacle = "a legacy DLPack capsule must start on a 64-byte boundary"
    if obstacle and array.flags.writeable and not copy:
        # torch ignores the read-only flag of a copy, and a legacy capsule has none.
        consumer = _likely_consumer(versioned)
        if consumer == "torch" and array.flags.aligned and not runs_backwards(array):
            obstacle = None
        elif copy is None and (consumer == "torch" or not (consumer or flagged)):
            warn(
                f"{obstacle}; the importer gets a copy, so writes to its result will not reach "
                "this tensor. If a copy is what you want, call .copy() first"
            )
    result = shared_or_copied(array, copy, obstacle)
    if result is not array and not copy:
        result.flags.writeable = False
    return to_capsule(result, versioned=versioned, copied=result is not array)


def _likely_consumer(versioned: bool) -> str | None:
    """The framework for which `__dlpack__` was called, if that can be told.

    DLPack does not say. A legacy capsule that is asked for by hand is taken to be for torch or for
    TensorFlow if just one of them is imported.
    """
    frame, caller = inspect.currentframe(), "tensorlib"
    while frame and caller == "tensorlib":
        caller = frame.f_globals.get("__name__", "").partition(".")[0]
        frame = frame.f_back
    if caller in ("torch", "jax"):
        return caller
    imported = [name for name in ("torch", "tensorflow") if name in sys.modules]
    return imported[0] if len(imported) == 1 and not versioned else None


def to_capsule(array: Array, *, versioned: bool, copied: bool = False) -> Any:
    """A capsule that keeps the array alive for its consumer. No axis may run backwards."""
    kind = kind_of(array.dtype)
    interface = as_bits(array).__array_interface__
    address = interface["data"][0]
    # NumPy refuses a legacy capsule of a read-only array. Users never see this alias.
    interface["data"] = (address, False)
    if interface["strides"]:  # consumers refuse a negative stride even on an axis of length 1
        interface["strides"] = tuple(map(abs, interface["strides"]))
    alias = np.asarray(Alias(array, interface))
    if versioned and EXPORTS_VERSIONED:
        capsule = alias.__dlpack__(max_version=(1, 0))
        managed = _Versioned.from_address(_capsule_pointer(capsule, b"dltensor_versioned"))
        managed.minor = 1  # the first with float8
        managed.flags = (0 if array.flags.writeable else _READ_ONLY) | (_COPIED if copied else 0)
        tensor = managed.tensor
    else:
        capsule = alias.__dlpack__()
        tensor = _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))
        tensor.data = address if array.size else 0  # TensorFlow checks even an empty one's
    tensor.code = kind.dlpack
    return capsule


def is_capsule(value: object) -> bool:
    return type(value).__name__ == "PyCapsule"


def request_capsule(producer: Any, **options: Any) -> Any:
    try:
        try:
            return producer.__dlpack__(max_version=(1, 1), **options)
        except TypeError as error:
            if "max_version" not in str(error) and "keyword" not in str(error):
                raise  # the producer's own refusal, not an old signature
            return producer.__dlpack__()
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise UnsupportedType(
            f"{type(producer).__name__} cannot export this value by DLPack: {error}"
        ) from error


class _Offer:
    """NumPy takes producers, not capsules."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: Any) -> Any:
        return self._capsule


def _open(capsule: Any) -> _Tensor:
    name = _capsule_name(capsule) if is_capsule(capsule) else None
    if name == b"dltensor":
        return _Tensor.from_address(_capsule_pointer(capsule, name))
    if name == b"dltensor_versioned":
        managed = _Versioned.from_address(_capsule_pointer(capsule, name))
        if managed.major != 1:
            raise UnsupportedType(f"DLPack {managed.major}.x is not supported; ask for 1.x")
        tensor: _Tensor = managed.tensor
        return tensor
    if name and name.startswith(b"used_dltensor"):
        raise InvalidInput("this DLPack capsule was already consumed; export the tensor again")
    raise UnsupportedType("this is not a DLPack capsule")


def from_capsule(capsule: Any, expected: DType | None = None) -> Array:
    """Consume a capsule. One that is refused stays unconsumed and unchanged."""
    tensor = _open(capsule)
    if tensor.device_type not in _HOST_DEVICES:
        raise UnsupportedType(
            f"the tensor is on DLPack device type {tensor.device_type}, not in host memory; "
            "move it to the CPU first"
        )
    kind = _BY_CODE.get((tensor.code, tensor.bits))
    if kind is None or tensor.lanes != 1:
        raise UnsupportedType(
            f"the DLPack type with code {tensor.code}, {tensor.bits} bits and {tensor.lanes} "
            "lanes is not supported; convert it, or view it as uint8"
        )
    dtype = numpy_dtype(kind.name)
    check_dtype(dtype, expected)
    if not _IMPORTS_VERSIONED:
        check_axes(tensor.ndim)
        if _capsule_name(capsule) == _UNUSED:
            return _adopt(capsule, dtype)
    if kind.extended:
        tensor.code = _UNSIGNED
    try:
        array = np.from_dlpack(_Offer(capsule))
    except (BufferError, RuntimeError, ValueError) as error:
        if _capsule_name(capsule) in (b"dltensor", b"dltensor_versioned"):
            tensor.code = kind.dlpack
        raise InvalidInput(f"the DLPack tensor is malformed: {error}") from None
    tensor.code = kind.dlpack  # the array keeps the struct alive, and its deleter may read it
    return array.view(dtype) if kind.extended else array


def _adopt(capsule: Any, dtype: DType) -> Array:
    """Move a versioned capsule's contents into one of ours, which an array then owns."""
    pointer = _capsule_pointer(capsule, _UNUSED)
    managed = _Versioned.from_address(pointer)
    tensor = managed.tensor
    if not 0 <= tensor.ndim <= limits.RANK or (tensor.ndim and not tensor.shape):
        raise InvalidInput(f"the DLPack tensor is malformed: it has {tensor.ndim} axes")
    read = (ctypes.c_int64 * tensor.ndim).from_address
    shape = tuple(read(tensor.shape or 0))
    if min(shape, default=0) < 0 or not (tensor.data or 0 in shape):
        raise InvalidInput(f"the DLPack tensor is malformed: it has no data of shape {shape}")
    owner = _new_capsule(pointer, _UNUSED, None)
    address = tensor.data + tensor.byte_offset or pointer  # NumPy wants one even for no elements
    interface = {
        "data": (address, bool(managed.flags & _READ_ONLY)),
        "shape": shape,
        "strides": tensor.strides and tuple(n * dtype.itemsize for n in read(tensor.strides)),
        "typestr": f"|V{dtype.itemsize}",
        "version": 3,
    }
    try:
        array = np.asarray(Alias(owner, interface)).view(dtype)
    except (ValueError, OverflowError) as error:
        raise InvalidInput(f"the DLPack tensor is malformed: {error}") from None
    _set_context(owner, _context(capsule))
    _set_destructor(owner, _destructor(capsule))
    _set_destructor(capsule, None)
    _set_name(capsule, _USED)
    return array


def check_dtype(found: DType, expected: DType | None) -> None:
    if expected is not None and found != expected:
        raise UnsupportedType(
            f"the tensor's dtype is {found}, not {expected}; convert it first, or leave out dtype="
        )
