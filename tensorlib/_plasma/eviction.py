"""The eviction that a client asks for. A store that is full evicts by itself."""

from collections import OrderedDict, deque
from contextlib import suppress

import tensorlib as tl

from .names import is_held, oldest_first, sizes_of


class Evictor:
    """Evicts by age. It keeps its list between calls, as later objects can only be younger."""

    def __init__(self) -> None:
        self._by_age = deque[tl.Info]()

    def evict(self, store: tl.Store, wanted: int) -> int:
        evicted = self._evict_listed(store, wanted)
        if evicted < wanted:
            self._by_age = deque(oldest_first(store))
            evicted += self._evict_listed(store, wanted - evicted)
        return evicted

    def _evict_listed(self, store: tl.Store, wanted: int) -> int:
        evicted, held = 0, []
        with suppress(IndexError):  # none is left
            while evicted < wanted:
                info = self._by_age.popleft()
                if is_held(store, info.name):
                    held.append(info)
                    continue
                with suppress(tl.NotFound, tl.VersionConflict):
                    store.delete(info.name, if_version=info.version)
                    evicted += sum(sizes_of(info))
        self._by_age.extendleft(reversed(held))
        return evicted


class Quota:
    """A client's limit on the memory of the objects that it has written."""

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
