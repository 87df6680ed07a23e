"""The f16 copies of packed pages that a sequence needs if it is to be picked up in the middle of a span (`KvFormat`).

A copy is four times a page's size. So only those at a few points are named, and none goes to disk. Without them, a
prompt is picked up where the span starts. A *point* is a count of pages, as in `resume.py`.

A sliding run of f16 pages would be a little more accurate than spans, but then no prefix could be picked up from
packed pages alone.
"""

from collections.abc import Iterable, Iterator

from kvfold.cache.names import Names
from kvfold.cache.pool import OPEN, PACKED
from kvfold.cache.table import PageTable
from kvfold.formats.catalog import PAGE


class SpanCopies:
    def __init__(self, table: PageTable, names: Names) -> None:
        self._table, self._pool, self._names = table, table.pool, names

    def __contains__(self, point: int) -> bool:
        return all(self._pool.find(name) is not None for *_, name in self._needed(point))

    def restore(self, point: int) -> None:
        """Give the copies to a table that starts at a point that has them."""
        for group, page, name in self._needed(point):
            slot = self._pool.find(name)
            assert slot is not None
            self._pool.share(self._table.arenas[group][OPEN], slot)
            self._table.adopt(group, page, slot, OPEN)

    def publish(self, points: Iterable[int]) -> None:
        """Name those that the table holds and those points need."""
        for point in points:
            for group, page, name in self._needed(point, self._table.length // PAGE):
                slot = self._table.slots.item(group, OPEN, page)
                if slot >= 0 and self._pool.find(name) is None:
                    self._pool.name(self._table.arenas[group][OPEN], slot, name)

    def discard_others(self, points: Iterable[int], end: int) -> None:
        """Free the idle copies before `end` that those points don't need, whichever sequence left them."""
        needed = {name for point in points for *_, name in self._needed(point, end)}
        for group, index in enumerate(self._table.group_ids):
            idle = self._table.arenas[group][OPEN].idle
            for name in {self._names.open_copy(page, index) for page in range(end)} - needed:
                if self._pool.find(name) in idle:
                    self._pool.discard(name)

    def _needed(self, point: int, end: int | None = None) -> Iterator[tuple[int, int, bytes]]:
        """The group, the page and the name of each, or only of those before `end`."""
        table, start = self._table, self._pool.format.span_start(point)
        for group, shape in enumerate(table.groups):
            for page in range(max(start, shape.first_visible_page(point * PAGE)), point):
                if table.lasting_form(page) == PACKED and (end is None or page < end):
                    yield group, page, self._names.open_copy(page, table.group_ids[group])
