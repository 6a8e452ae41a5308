"""A client's limit on the memory of the objects that it has written."""

from collections import OrderedDict
from contextlib import suppress

import tensorlib as tl

from .names import is_held


class Quota:
    def __init__(self, client_name: str, limit: int) -> None:
        self.limit = limit
        self._client_name = client_name
        self._sizes = OrderedDict[str, int]()  # by name, oldest first
        self._used = 0

    def add(self, name: str, size: int) -> None:
        self.discard(name)
        self._sizes[name] = size
        self._used += size

    def discard(self, name: str) -> None:
        self._used -= self._sizes.pop(name, 0)

    def make_room(self, store: tl.Store, size: int) -> None:
        """Evict the oldest objects. One that is held stays in the store, and leaves the quota."""
        with suppress(KeyError):  # none is left
            while self._used + size > self.limit:
                name, freed = self._sizes.popitem(last=False)
                self._used -= freed
                if not is_held(store, name):
                    store.delete(name, missing_ok=True)

    def __str__(self) -> str:
        return f"The client {self._client_name!r} uses {self._used} of its {self.limit} bytes."
