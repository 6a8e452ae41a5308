"""What is behind a tensor or a bundle: its memory, and the store that it came from, if any."""

from collections.abc import Callable
from typing import Any

from ._core.dtype import Array
from ._core.errors import InvalidInput
from ._core.handle import Handle, Place
from ._core.nodes import Node
from ._elements import Elements


class Source:
    """The memory behind some tensors. Subclasses know of stores; this one is plain memory.

    Each method that takes a `value` does that job for a Tensor or a Bundle over this memory.
    """

    elements: Elements | None = None

    def __init__(self, memory: Array | None) -> None:
        self.memory = memory  # bytes; None when `load` must supply the value

    @property
    def copy_on_write(self) -> bool:
        """Whether a write that ignores the read-only flag lands in private pages."""
        return False

    @property
    def name(self) -> str | None:
        return None

    @property
    def version(self) -> int | None:
        return None

    @property
    def metadata(self) -> dict[str, Any]:
        return {}

    def handle(self, place: Place) -> Handle:
        raise InvalidInput("this value is in no store, so it has no handle; put or share it first")

    def load(self, place: Place) -> Any:
        """The Tensor or Bundle at a place in a stored object, with its memory."""
        raise NotImplementedError

    def value(self, node: Node) -> Any:
        """What a user gets for a node of each kind."""
        raise NotImplementedError

    # For an object on another machine, these three fetch less than `load` does.

    def outline(self, place: Place, for_rows: bool = False) -> Any:
        """The Bundle at a place, which knows its members but may lack their memory."""
        return self.load(place)

    def reader(self, place: Place) -> Callable[[int], Any]:
        """A function from a row's number to that row of the Tensor or Column at a place."""
        read: Callable[[int], Any] = self.load(place).__getitem__
        return read

    def take(self, place: Place, rows: Array) -> Any:
        """A copy of some rows, whose numbers have been checked."""
        return self.load(place).take(rows)

    def load_again(self, place: Place) -> Any:
        """Likewise, from a new private mapping; None if there can be none."""
        return None

    def latest(self, value: "Sourced") -> Any:
        return value

    def reduce(self, value: "Sourced") -> tuple[Any, ...] | None:
        """How to pickle it by reference; None if its values must be pickled."""
        return None


class Sourced:
    """What tensors and bundles have in common: where they are stored, if anywhere."""

    __slots__ = ("__weakref__", "_source")
    _source: Source

    def __tensorlib_part__(self) -> tuple[Source, Place]:
        """Its source and its place there. The rest of the package sees no more of a view."""
        raise NotImplementedError

    @property
    def name(self) -> str | None:
        """The name that it was stored under, even if that has been replaced or deleted since.

        It is `None` for what came from `Store.share` or a queue, and for a tensor in no store.
        """
        return self._source.name

    @property
    def version(self) -> int | None:
        """The stored version that it shows; `None` for an open draft or a tensor in no store."""
        return self._source.version

    @property
    def metadata(self) -> dict[str, Any]:
        """The metadata that the object was stored with, as a new dict on each access."""
        return self._source.metadata

    @property
    def handle(self) -> Handle:
        """A small value from which another process can attach this very view.

        A handle holds nothing. It works while its version is current or held by some process.

        Raises:
            InvalidInput: The tensor is in no store.
        """
        source, place = self.__tensorlib_part__()
        return source.handle(place)
