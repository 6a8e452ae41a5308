"""A tensor as its values: each operator and conversion is that of its NumPy array.

NumPy's own mixin does not fit. It needs `__array_ufunc__`, which makes Dask take a tensor for a
full array type, and its ufuncs turn a comparison with a torch tensor into uint8.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from ._core.dtype import Array
from ._core.errors import InvalidInput, UnsupportedType

_Method: TypeAlias = Callable[[Any, Any], Any]


def _values(operand: Any) -> Any:
    return operand.numpy() if isinstance(operand, Operators) else operand


def _unary(apply: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda self: apply(self.numpy())


def _binary(apply: _Method) -> _Method:
    return lambda self, other: apply(self.numpy(), _values(other))


def _three(apply: _Method, in_place: _Method) -> tuple[_Method, _Method, _Method]:
    """An operator, its reflection, and its form in place."""

    def change(self: Operators, other: Any) -> Any:
        array = self._for_writing()
        if (result := in_place(array, _values(other))) is not array:  # another library took over
            array[...] = result
        return self

    return _binary(apply), lambda self, other: apply(other, self.numpy()), change


class Operators:
    __slots__ = ()
    numpy: Callable[..., Array]
    _for_writing: Callable[[], Array]

    __hash__ = object.__hash__  # by identity, as in torch: the values may change
    __eq__: _Method = _binary(operator.eq)
    __ne__: _Method = _binary(operator.ne)
    __lt__ = _binary(operator.lt)
    __le__ = _binary(operator.le)
    __gt__ = _binary(operator.gt)
    __ge__ = _binary(operator.ge)
    __add__, __radd__, __iadd__ = _three(operator.add, operator.iadd)
    __sub__, __rsub__, __isub__ = _three(operator.sub, operator.isub)
    __mul__, __rmul__, __imul__ = _three(operator.mul, operator.imul)
    __matmul__, __rmatmul__, __imatmul__ = _three(operator.matmul, operator.imatmul)
    __truediv__, __rtruediv__, __itruediv__ = _three(operator.truediv, operator.itruediv)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _three(operator.floordiv, operator.ifloordiv)
    __mod__, __rmod__, __imod__ = _three(operator.mod, operator.imod)
    __pow__, __rpow__, __ipow__ = _three(operator.pow, operator.ipow)
    __lshift__, __rlshift__, __ilshift__ = _three(operator.lshift, operator.ilshift)
    __rshift__, __rrshift__, __irshift__ = _three(operator.rshift, operator.irshift)
    __and__, __rand__, __iand__ = _three(operator.and_, operator.iand)
    __xor__, __rxor__, __ixor__ = _three(operator.xor, operator.ixor)
    __or__, __ror__, __ior__ = _three(operator.or_, operator.ior)
    __neg__ = _unary(operator.neg)
    __pos__ = _unary(operator.pos)
    __abs__ = _unary(operator.abs)
    __invert__ = _unary(operator.invert)
    __divmod__: _Method = _binary(divmod)

    def __rdivmod__(self, other: Any) -> Any:
        return divmod(other, self.numpy())

    def __bytes__(self) -> bytes:
        """Without this, `bytes` would take each element for one byte."""
        array = self.numpy()
        if not array.ndim and array.dtype.kind in "iu":
            # NumPy gives bytes() that many zeros, but int.from_bytes() the memory.
            raise UnsupportedType(
                "the bytes of one integer are ambiguous; use x.numpy().tobytes() for its memory, "
                "or bytes(x.item()) for that many zeros"
            )
        return array.tobytes()

    def __round__(self, digits: int | None = None) -> Any:
        values: Any = self.numpy()[()]  # a scalar, if it is 0-d
        return round(values, digits)

    def item(self) -> Any:
        """A copy of the only element, as a Python number.

        Raises:
            InvalidInput: The tensor does not have exactly one element.
        """
        array = self.numpy()
        if array.size != 1:
            raise InvalidInput(f"item() needs exactly one element, not the shape {array.shape}")
        return array.item()

    def __contains__(self, value: object) -> bool:
        return value in self.numpy()

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        return operator.index(self.numpy())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec or not self.numpy().ndim else str(self)
