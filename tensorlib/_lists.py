"""The long lists of a bundle, kept so that `bundle[key][i]` does not build one each time.

Every caller still gets a list of its own. One is handed out again only while nobody else refers
to it, and nobody has changed it.
"""

import sys
from collections.abc import Callable
from typing import Any

from ._core.handle import Path

# Shorter ones stay plain lists, as JAX takes any subclass for a leaf.
_LONG = 1000
_KEPT = 3  # as in a loop, `names = bundle[key]` still holds one list when it asks for the next

_CHANGES = """__delitem__ __iadd__ __imul__ __setitem__ append clear extend insert pop remove
    reverse sort"""


def is_long(items: list[Any]) -> bool:
    """With the lists within it, as they are all built together."""
    level, count = [items], 0
    while level and (count := count + sum(map(len, level))) < _LONG:
        level = [item for each in level for item in each if type(item) is list]
    return count >= _LONG


class _Watched(list[Any]):
    __slots__ = ("__weakref__", "changes", "sample")
    sample: tuple[int, list[int]]
    changes: list[None]  # shared with the lists within it, and not empty once any has changed

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return list, (), None, iter(self)


def _sample(items: list[Any]) -> tuple[int, list[int]]:
    """It tells of the changes that pass by a list's methods, as those of heapq do."""
    return len(items), list(map(id, items[:: len(items) // 16 + 1]))


def _noting(change: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: _Watched, *args: Any, **options: Any) -> Any:
        self.changes[:] = [None]
        return change(self, *args, **options)

    return method


for _name in _CHANGES.split():
    setattr(_Watched, _name, _noting(getattr(list, _name)))


def _watched(items: list[Any], changes: list[None]) -> _Watched:
    watched = _Watched(_watched(item, changes) if type(item) is list else item for item in items)
    watched.changes = changes
    return watched


class Lists(dict[Path, list[_Watched]]):
    def get_or_make(self, path: Path, make: Callable[[], list[Any]]) -> list[Any]:
        kept, unshared = self.pop(path, []), _Watched()  # out of the reach of other threads
        for i in range(len(kept)):
            found = kept[i]
            is_free = sys.getrefcount(found) <= sys.getrefcount(unshared) + 1
            if is_free and not found.changes and _sample(found) == found.sample:
                break
        else:
            found = _watched(make(), [])
            found.sample = _sample(found)
            kept = [found, *kept[: _KEPT - 1]]
        self[path] = kept
        return found
