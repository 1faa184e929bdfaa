"""Keeping a few of a stream's items, without keeping the stream."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class TopItems(Generic[T]):
    """Keeps the top `size` items of a stream, as sorted by `arrange`, which must never promote a dropped item."""

    def __init__(self, size: int, arrange: Callable[[list[T]], list[T]]) -> None:
        self._size, self._arrange = size, arrange
        self._items: list[T] = []

    def add(self, item: T) -> None:
        self._items.append(item)
        if len(self._items) > self._size * 5 // 4:  # the slack makes sorting rare
            self._items = self.items()

    def items(self) -> list[T]:
        return self._arrange(self._items)[: self._size]


def round_robin(items: Iterable[T], group: Callable[[T], Hashable], order: Callable[[T], Any]) -> list[T]:
    """The first of every group, then the second of every group, and so on. `order` sorts each group and each turn."""
    taken, turns = Counter[Hashable](), []
    for item in sorted(items, key=order):
        taken[key := group(item)] += 1
        turns.append((taken[key], item))
    return [item for _, item in sorted(turns, key=lambda turn: turn[0])]
