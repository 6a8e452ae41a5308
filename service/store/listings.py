"""Pages of names, queues or channels, in any order and with their totals.

Only the order of names is kept, since a put should not pay for the others. Any other page, and the
totals, take one paced pass over all that match, in the memory of one page.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from sortedcontainers import SortedDict

from tensorlib._core.errors import InvalidInput
from tensorlib._core.inventory import Sort, Totals
from tensorlib._core.text import quoted

from .lifecycle import Record
from .pacing import Pacer

_AT_ONCE = 250


class Listable(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def size(self) -> int: ...
    @property
    def created(self) -> float | None: ...


T = TypeVar("T", bound=Listable)
_Key: TypeAlias = tuple[float, str]


class ListingQuery(NamedTuple):
    prefix: str = ""
    after: str = ""  # the `next` of the page before
    limit: int = 0
    search: str = ""
    sort: Sort = "name"
    reverse: bool = False
    totals: bool = False


class Page(NamedTuple):
    names: list[str]
    next: str | None
    total: Totals | None


def names_after(index: SortedDict, prefix: str, after: str, count: int) -> list[str]:
    start = index.irange(max(prefix, after), inclusive=(prefix > after, True))
    names = list(islice(start, count))
    if names and not names[-1].startswith(prefix):
        return [name for name in names if name.startswith(prefix)]
    return names


def listed_size(record: Record) -> int:
    """What names are sorted by: the data, or for a link all that it keeps."""
    return sum(base.end for base in record.bases) if record.bases else record.nbytes


def _keys(items: Iterable[Any], sort: Sort, size_of: Callable[[Any], int]) -> list[_Key]:
    if sort == "size":
        return [(-size_of(item), item.name) for item in items]
    if sort == "age":
        return [(item.created or math.inf, item.name) for item in items]
    return [(0, item.name) for item in items]


def _cursor(key: _Key, sort: Sort) -> str:
    return key[1] if sort == "name" else f"{key[0]!r}/{key[1]}"


def _key_of(cursor: str, sort: Sort) -> _Key:
    number, _, name = cursor.partition("/")
    try:
        return (0, cursor) if sort == "name" else (float(number), name)
    except ValueError:
        raise InvalidInput(
            f"{quoted(cursor)} is not a place in the order of {sort}; pass the `next` of a page "
            "that had the same sort"
        ) from None


class _Sums:
    def __init__(self) -> None:
        self.count = self.size = self.spilled = 0
        self._bases: set[Record] = set()

    def add(self, items: Sequence[Listable]) -> None:
        self.count += len(items)
        self.size += sum([item.size for item in items])
        for item in items:
            if type(item) is not Record:
                return
            if item.state == "spilled":
                self.spilled += item.nbytes
            for base in item.bases:
                if base.state in ("linked", "shelved") and base not in self._bases:
                    self._bases.add(base)
                    self.size += base.size
                    self.spilled += base.nbytes if base.spilled else 0


async def page(
    query: ListingQuery,
    batch: Callable[[str, str, int], Sequence[T]],
    size_of: Callable[[T], int] = lambda item: item.size,
) -> Page:
    """``batch(prefix, after, count)`` gives the next items in order of name."""
    sort, reverse, limit, wanted = query.sort, query.reverse, query.limit, query.search.casefold()
    start = _key_of(query.after, sort) if query.after else None
    is_in_order = sort == "name" and not reverse and not query.totals
    best, sums, pace, last = list[_Key](), _Sums(), Pacer(), query.after if is_in_order else ""
    while items := batch(query.prefix, last, _AT_ONCE):
        last = items[-1].name
        if wanted:
            items = [item for item in items if wanted in item.name.casefold()]
        if query.totals:
            sums.add(items)
        keys = _keys(items, sort, size_of) if limit else []
        end = best[-1] if len(best) > limit else None
        low, high = (end, start) if reverse else (start, end)
        keys = [key for key in keys if key > low] if low else keys
        if keys := [key for key in keys if key < high] if high else keys:
            best = sorted(best + keys, reverse=reverse)[: limit + 1]
        if is_in_order and len(best) > limit:
            break
        await pace()
    following = _cursor(best[limit - 1], sort) if len(best) > limit else None
    total = Totals(sums.count, sums.size, sums.spilled) if query.totals else None
    return Page([name for _, name in best[:limit]], following, total)
