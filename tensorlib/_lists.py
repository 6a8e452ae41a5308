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

_CHANGES = """__delitem__ __iadd__ __imul__ __setitem__ append clear extend insert pop remove
    reverse sort"""


def is_long(items: list[Any]) -> bool:
    return len(items) >= _LONG or any(type(item) is list and is_long(item) for item in items)


class _Watched(list[Any]):
    __slots__ = ("changes",)
    changes: list[None]  # shared with the lists within it, and not empty once any has changed

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return list, (), None, iter(self)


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


class Lists(dict[Path, _Watched]):
    def get_or_make(self, path: Path, make: Callable[[], list[Any]]) -> list[Any]:
        found, unshared = self.pop(path, None), _Watched()
        if found is None or found.changes or sys.getrefcount(found) > sys.getrefcount(unshared):
            found = _watched(make(), [])
        self[path] = found
        return found
