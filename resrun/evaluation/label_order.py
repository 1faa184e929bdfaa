"""Integer labels that stand for a model's class indices, and the other orders that they could be in."""

from collections import Counter
from collections.abc import Collection

from resrun.data.lists.options import LABEL_ORDERS
from resrun.errors import DataError

AS_WRITTEN = LABEL_ORDERS[0]
FEWEST_TO_SHOW_AN_ORDER = 3

_MEANINGS = {
    AS_WRITTEN: "each label is the class's index",
    "minus-1": "they are one too high, as in a count from 1",
    "plus-1": "they are one too low, as for a model whose class 0 is the background",
    "text": "the classes are the labels sorted as text (1, 10, 2), as in torchvision's ImageFolder",
}

Orders = dict[str, dict[str, int]]  # for each order, each label's class index


def orders_of(labels: Collection[str], classes: int) -> Orders:
    """The candidate maps from integer label to class index: as written, shifted by one, or sorted as text."""
    first = int("0" not in labels and str(classes) in labels)
    as_text = sorted(labels if len(labels) == classes else map(str, range(first, first + classes)))
    shifts = {AS_WRITTEN: 0, "minus-1": 1, "plus-1": -1}
    orders = {order: {str(index + shift): index for index in range(classes)} for order, shift in shifts.items()}
    return orders | {"text": {label: index for index, label in enumerate(as_text)}}


def fitting(orders: Orders, labels: Collection[str]) -> Orders:
    """The orders that give every label a class."""
    return {order: indices for order, indices in orders.items() if indices.keys() >= set(labels)}


def advice_on(orders: Orders) -> str:
    return "".join(f"\nIf {_MEANINGS[order]}, give --label-order {order}." for order in orders)


def refuse_a_better_order(orders: Orders, outcomes: Counter[tuple[int, int]]) -> None:
    """Raise if the labels fit the predictions far better in another order. `outcomes` counts (label, prediction)."""
    hits = {
        order: [count for (label, predicted), count in outcomes.items() if indices[str(label)] == predicted]
        for order, indices in orders.items()
    }
    right, images = {order: sum(counts) for order, counts in hits.items()}, outcomes.total()
    best = max(right, key=right.__getitem__)
    # A poor model misses by one in both directions, or gives every image one class.
    others = right[AS_WRITTEN] + sum(right.get(order, 0) for order in {"minus-1", "plus-1"} - {best})
    is_varied = len(hits[best]) >= min(2, len({label for label, _ in outcomes}))
    if best != AS_WRITTEN and is_varied and right[best] >= max(FEWEST_TO_SHOW_AN_ORDER, images / 4, 3 * others):
        lines = (
            f"\n  --label-order {order}: top-1 {right[order] / images:.1%}, if {_MEANINGS[order]}"
            for order in (best, AS_WRITTEN)
        )
        raise DataError(f"the labels fit the model far better in another order. Choose one:{''.join(lines)}")
