"""Python values and buffers, as they go into a store and come back."""

import copy
import pickle
from collections import OrderedDict, defaultdict, deque
from typing import Any

import numpy as np
import pyarrow as pa

import tensorlib as tl

# Begins the bytes that `get_buffers` gives for a value, so that a copy of them is a value too.
_MARK = b"tensorlib.plasma value\0"
_PLAIN = {int, float, str, bytes, bool, type(None)}
_NUMBERS = "?bBhHiIlLqQefdFD"  # the codes of dtypes
_SCALARS = (np.bool_, np.integer, np.float32, np.float64, np.str_, np.bytes_)


class _Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Any, argument: Any) -> None:
        self._reduced = function, (argument,)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def _read_only(array: Any) -> Any:
    array.flags.writeable = False
    return array


def _tensor(array: Any) -> Any:
    return pa.Tensor.from_numpy(_read_only(array))


def _all_plain(*groups: Any) -> bool:
    return all(_PLAIN.issuperset(map(type, group)) for group in groups)


def _like_plasma(value: Any, seen: dict[int, Any]) -> Any:
    """What to pickle in place of a value, so that it comes back as Plasma gave it."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if id(value) in seen:
        return seen[id(value)]
    if isinstance(value, _SCALARS) and kind is not np.timedelta64:
        return value.item()
    if kind in (np.ndarray, np.memmap, np.matrix) and not value.dtype.hasobject:
        array = _Call(_read_only, np.asarray(value))
        seen[id(value)] = _Call(np.asmatrix, array) if kind is np.matrix else array
    elif kind is pa.Tensor:
        seen[id(value)] = _Call(_tensor, value.to_numpy())
    elif kind in (dict, OrderedDict, defaultdict) and not _all_plain(value, value.values()):
        # Noted before it is filled, as it may contain itself.
        mapping = seen[id(value)] = copy.copy(value)
        mapping.clear()
        for key, item in value.items():
            mapping[_like_plasma(key, seen)] = _like_plasma(item, seen)
    elif kind in (list, deque, tuple, set) and not _all_plain(value):
        items = (_like_plasma(item, seen) for item in value)
        if kind in (tuple, set):
            seen[id(value)] = kind(items)
        else:
            sequence = seen[id(value)] = copy.copy(value)
            sequence.clear()
            sequence.extend(items)
    return seen.get(id(value), value)


def _pickled(value: Any) -> tl.Pickled:
    try:
        return tl.pickled(_like_plasma(value, {}))
    except (tl.UnsupportedType, RecursionError) as error:
        raise pa.ArrowSerializationError(str(error)) from error


def to_stored(value: Any) -> Any:
    """An array of numbers is stored as a tensor, which is the quicker to get."""
    if type(value) is np.ndarray and value.dtype.isnative and value.dtype.char in _NUMBERS:
        return value
    return _pickled(value)


def to_value(stored: Any) -> Any:
    if isinstance(stored, tl.Pickled):
        return stored.unpickle()
    if "sizes" not in stored.metadata:
        return stored.numpy()
    data = to_data(stored)
    if data[: len(_MARK)].to_pybytes() != _MARK:
        raise pa.ArrowInvalid(
            f"{stored.name} holds raw bytes, and not a value from put(); read it with get_buffers()"
        )
    return pickle.loads(data[len(_MARK) :]).unpickle()


def _buffer(stored: Any, part: Any) -> Any:
    """Holds the object, even if the part is empty or is a copy."""
    return pa.foreign_buffer(pa.py_buffer(part).address, len(part), (stored, part))


def to_data(stored: Any) -> Any:
    """A buffer's data, with no copy; or a copy of a value, in serialized form."""
    if sizes := stored.metadata.get("sizes"):
        return pa.py_buffer(stored.numpy()[: sizes[0]])
    # A stored value pickles as its handle, and a deep copy as its contents.
    whole = copy.deepcopy(stored) if isinstance(stored, tl.Pickled) else _pickled(stored.numpy())
    return _buffer(stored, _MARK + pickle.dumps(whole, 5))


def to_metadata(stored: Any) -> Any:
    if sizes := stored.metadata.get("sizes"):
        return pa.py_buffer(stored.numpy()[sizes[0] :])
    return _buffer(stored, b"")
