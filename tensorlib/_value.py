"""Value: the static type of a stored object whose kind the caller did not state.

A plain union of Tensor and Bundle would make type checkers refuse `store.get("x").shape`, as
only one of the two has a shape. They see a class that is both instead, and so report only what
neither has. At run time `Value` is the plain union.
"""

from collections.abc import Iterator
from types import EllipsisType
from typing import TYPE_CHECKING, Any, TypeAlias, overload

from ._bundle import Bundle
from ._core.dtype import Array
from ._tensor import Tensor

if TYPE_CHECKING:

    class TensorOrBundle(Tensor, Bundle):  # type: ignore[misc]
        """Where the two give different results, such as an array or a dict, the result is Any."""

        @overload
        def __getitem__(self, key: slice | EllipsisType | tuple[Any, ...] | None) -> Tensor: ...
        @overload
        def __getitem__(self, key: Any) -> Any: ...
        def __getitem__(self, key: Any) -> Any: ...
        def __setitem__(self, key: Any, value: Any) -> None: ...
        def __eq__(self, other: object) -> Any: ...
        def __hash__(self) -> int: ...
        def __iter__(self) -> Iterator[Any]: ...
        def __array__(self, *args: Any, **options: Any) -> Array: ...
        def latest(self) -> "Value": ...
        def numpy(self, copy: bool | None = None) -> Any: ...
        def torch(self, copy: bool | None = None) -> Any: ...
        def jax(self, copy: bool | None = None) -> Any: ...
        def tensorflow(self, copy: bool | None = None) -> Any: ...
        def arrow(self, copy: bool | None = None) -> Any: ...

    # With Any beside it, both branches of an isinstance test stay reachable, and a variable that
    # holds a Value can be given something else later.
    Value: TypeAlias = TensorOrBundle | Any
    """A `Tensor` or a `Bundle`: what a store gives when the call has no `kind=`.

    Type checkers allow whatever either of them has, and refuse the rest. Methods that give an
    array for one and a dict for the other, such as `torch()`, are typed as `Any`.
    """
else:
    Value = Tensor | Bundle
